"""What a node does when its sandboxes together want more than it has. docs/tuning.md has the order of the steps."""
