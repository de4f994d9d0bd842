"""What the server tells a disk server."""

from msgspec import Struct

from hostagent.storage.daemon.layers.local import Stamp


class Description(Struct, frozen=True):
    size: int
    # Lowest first: each layer's ID, and how its local copy looks, if it has one.
    layers: list[tuple[str, Stamp | None]]
    # The ID of a disk's top, or None for a read-only file.
    top: str | None
    is_recorded: bool


class News(Struct, frozen=True):
    """Each is a list of inodes."""

    closed: list[int]
    # Their data is gone, so the kernel should drop their pages.
    deleted: list[int]
    recorded: list[int]
