"""Turns a Compose file into a plan. All of it is checked before anything is sent."""

from aenv.building.compose.project import FILE_NAMES, find_in, read

__all__ = ["FILE_NAMES", "find_in", "read"]
