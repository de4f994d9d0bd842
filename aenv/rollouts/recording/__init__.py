"""What a rollout leaves behind, and how that reaches the server's record of its run."""
