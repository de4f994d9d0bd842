"""How the CLI reaches an instance: its credentials, its API and its guests."""
