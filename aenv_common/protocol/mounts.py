"""Where layers may be mounted. The API checks a path as it is written, and the guest as its image's links lead."""

# Each costs every Firecracker guest a drive.
MAX_MOUNTS = 4
# No mount may be at, below or above one of these.
SYSTEM_TREES = (
    *("/.aenv", "/boot", "/dev", "/etc", "/proc", "/run", "/sys", "/var/run"),
    *(f"{prefix}/{name}" for prefix in ("", "/usr") for name in ("bin", "sbin", "lib", "lib32", "lib64", "libx32")),
)
# A mount may be below one of these, but not at or above it.
SYSTEM_FOLDERS = ("/home", "/root", "/tmp", "/var/lib/docker")
