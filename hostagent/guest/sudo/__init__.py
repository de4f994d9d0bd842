"""Makes the image's sudo work on gVisor, which ignores the set-user-id bit.

A stand-in early on the PATH (`client`) hands its arguments and descriptors to a root process (`broker`), which starts
the real sudo with the ids that Linux would have given it. So the image's own sudoers file decides what is allowed.
"""

import resource

STAND_IN = "/.aenv/run/sudo"
SOCKET = "/.aenv/run/sudo.sock"
REAL_SUDO = "/usr/bin/sudo"
LENGTH_BYTES = 4


def limit_open_files() -> None:
    """gVisor refuses PAM's close_range, so PAM closes each possible descriptor in turn: seconds at our usual limit."""
    most_files = min(1024, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
