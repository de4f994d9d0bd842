"""Snapshots' archives, which are too large to pass through Django."""
