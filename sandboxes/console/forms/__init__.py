"""What the console's forms accept."""
