"""What is behind `aenv up`, `aenv doctor` and `aenv collect`."""
