"""What the CLI prints."""
