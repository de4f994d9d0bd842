"""Limiting a control group's traffic with the disk that holds a folder."""

import os
from pathlib import Path

from aenv_common.settings import ConfigError
from hostagent.host import linux
from hostagent.host.cgroups import Cgroup

_REFUSAL = "AENV_SANDBOX_DISK_MIB_S cannot be honoured on gVisor here"
# Others do not tell the kernel whose pages they write back.
_FILE_SYSTEMS = ("ext4", "xfs")


class DiskLimit:
    """For the children of `parent`. With 0 MiB/s it does nothing."""

    def __init__(self, parent: Cgroup, folder: Path, mib_s: int) -> None:
        self._bytes_s = mib_s << 20
        if not mib_s:
            return
        if not parent.is_v2:
            raise ConfigError(f"{_REFUSAL}: cgroup v1 does not slow buffered writes. Boot with cgroup v2, or unset it.")
        self._device = _whole_disk(folder)
        parent.create_parent()
        # On version 2 all controllers share one folder.
        group = parent.folder("memory")
        try:
            for each in (group.parent, group):
                linux.write_setting(each / "cgroup.subtree_control", "+io")
            self._write(parent, "max")
        except OSError as error:
            raise ConfigError(f"{_REFUSAL}: {error}. Enable the io controller with its io.max, or unset it.") from None

    def apply(self, group: Cgroup) -> None:
        if self._bytes_s:
            self._write(group, self._bytes_s)

    def lift(self, group: Cgroup) -> None:
        if self._bytes_s:
            self._write(group, "max")

    def _write(self, group: Cgroup, rate: int | str) -> None:
        group.write("memory", "io.max", f"{self._device} rbps={rate} wbps={rate}")


def _whole_disk(folder: Path) -> str:
    """Its major and minor number. The kernel takes no limit for a partition."""
    number = folder.stat().st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines())
    if not any(fields[2] == device and fields[fields.index("-") + 1] in _FILE_SYSTEMS for fields in mounts):
        raise ConfigError(f"{_REFUSAL}: {folder} is on neither ext4 nor XFS. Move it, or unset the setting.")
    block = Path("/sys/dev/block", device).resolve()
    return (block.parent / "dev").read_text().strip() if (block / "partition").exists() else device
