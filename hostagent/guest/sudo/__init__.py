"""Makes the image's sudo work on gVisor, which ignores the set-user-id bit.

A stand-in early on the PATH (`client`) hands its arguments and descriptors to a root process (`broker`), which starts
the real sudo with the ids that Linux would have given it. So the image's own sudoers file decides what is allowed.
"""

# The stand-in imports this at every call, so it imports nothing.
STAND_IN = "/.aenv/run/sudo"
SOCKET = "/.aenv/run/sudo.sock"
REAL_SUDO = "/usr/bin/sudo"
LENGTH_BYTES = 4
