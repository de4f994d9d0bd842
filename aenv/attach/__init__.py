"""Joins a process in a sandbox to this one: its pipes, its terminal or a port."""
