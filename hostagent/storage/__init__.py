"""Immutable, content-addressed, lazily loaded files. docs/storage.md describes the design and the formats."""
