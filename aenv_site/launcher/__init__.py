"""What is behind `aenv up` and `aenv doctor`."""
