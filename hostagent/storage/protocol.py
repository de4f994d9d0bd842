"""What the client and the daemon share: the folder's layout, and the calls on the daemon's socket.

A frame is a 4-byte length and MessagePack. A call is `[name, arguments]`; its answer is `[error class, message]`
or `[None, result]`. Every call may be repeated, so a client retries it after a restart of the server.
"""

import struct

import msgspec
from msgspec import Struct

# Also raised when the object store gets a format that an older server cannot read.
VERSION = 3
LENGTH = struct.Struct("<I")
RECONNECT_TIMEOUT_S = 120
RECONNECT_EVERY_S = 0.02
MAX_IDLE_CONNECTIONS = 16

SOCKET_NAME = "control.sock"
CONFIG_NAME = "config.json"
LOG_NAME = "daemon.log"


class Config(Struct, frozen=True):
    store_url: str
    token: str | None
    cache_limit_bytes: int
    disk_servers: int = 1


class Stats(Struct, frozen=True):
    cache_limit_bytes: int
    # What could be dropped: fetched objects, and local layers that the store has too. Never above the limit.
    cache_bytes: int
    # Local layers that cannot be dropped, because the store lacks them or they are in use as plain files.
    pinned_bytes: int
    # The rest count from the start of the server.
    cache_peak_bytes: int
    evicted_bytes: int
    # By layer, uncompressed, for the layers fetched from most recently. Includes what was prefetched.
    fetched_bytes: dict[str, int]
    prefetched_bytes: int


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def socket_address(folder_fd: int) -> str:
    """Through a descriptor, because a socket's path is limited to 107 bytes and the folder's is not."""
    return f"/proc/self/fd/{folder_fd}/{SOCKET_NAME}"
