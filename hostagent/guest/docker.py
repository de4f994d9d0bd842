"""Starts the image's own Docker daemon."""


async def start_once() -> None:
    """Called at each introduction, when the guest's files are in place."""
