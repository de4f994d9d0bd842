"""Making the kernel hand over the writes that it holds for a disk.

The client does this, because a server that was killed while it waited for its own mount could never end.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from hostagent.host import linux


def flush(disk: Path) -> bool:
    """Returns whether all writes since the last flush have arrived. Blocks for as long as the node's disk is full."""
    # Setting the times waits for the writes too, and needs no descriptor. Closing one waits as well, so a child that
    # inherited it from us would hold up whoever started it.
    with suppress(OSError):
        os.utime(disk, ns=(0, 0))
    with linux.opened(disk) as fd:
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.ENOSPC):
                raise
            return False
    return True
