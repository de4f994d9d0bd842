"""Keeping bulk writes from taking the last of a disk, which the database, the logs and small records need."""

import errno
import os
import shutil
from pathlib import Path

_KEPT_BYTES = 64 << 20


def require_free_space(folder: Path, size_bytes: int) -> None:
    """Raises what a write to a full disk would, unless `size_bytes` fit beside what is kept free."""
    disk = shutil.disk_usage(folder)
    if disk.free < size_bytes + min(_KEPT_BYTES, disk.total // 32):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
