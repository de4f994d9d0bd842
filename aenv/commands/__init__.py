"""The commands of `aenv`, by subject. They import what is slow to load only when they run."""
