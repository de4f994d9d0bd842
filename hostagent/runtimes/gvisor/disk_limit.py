"""Limiting a control group's traffic with the disk that holds a folder."""

import os
from functools import cached_property
from pathlib import Path

from aenv_common.protocol.messages import Cause
from aenv_common.settings import ConfigError
from hostagent.config import tightest
from hostagent.errors import Refused
from hostagent.host import linux
from hostagent.host.cgroups import Cgroup

# Others do not tell the kernel whose pages they write back.
_FILE_SYSTEMS = ("ext4", "xfs")


class DiskLimit:
    """For the children of `parent`. It asks nothing of the host until the node or a sandbox has a limit."""

    def __init__(self, parent: Cgroup, folder: Path, node_mib_s: int) -> None:
        self._parent = parent
        self._folder = folder
        self._node_mib_s = node_mib_s
        try:
            self.lift(parent, 0)
        except Refused as error:
            raise ConfigError(str(error)) from None

    def apply(self, group: Cgroup, own_mib_s: int) -> None:
        if mib_s := tightest(self._node_mib_s, own_mib_s):
            self._write(group, mib_s << 20)

    def lift(self, group: Cgroup, own_mib_s: int) -> None:
        if self._node_mib_s or own_mib_s:
            self._write(group, "max")

    @cached_property
    def _device(self) -> str:
        """Also turns the controller on."""
        if not self._parent.is_v2:
            raise _unavailable("its host has cgroup v1, which does not slow buffered writes")
        device = _whole_disk(self._folder)
        self._parent.create_parent()
        # On version 2 all controllers share one folder.
        group = self._parent.folder("memory")
        for each in (group.parent, group):
            linux.write_setting(each / "cgroup.subtree_control", "+io")
        return device

    def _write(self, group: Cgroup, rate: int | str) -> None:
        try:
            group.write("memory", "io.max", f"{self._device} rbps={rate} wbps={rate}")
        except OSError as error:
            raise _unavailable(f"its host lacks the io controller's io.max ({error.strerror})") from None


def _unavailable(why: str) -> Refused:
    remedy = "Change that, or go without AENV_SANDBOX_DISK_MIB_S and the metadata key 'aenv.disk_mib_s'."
    return Refused(Cause.INCOMPATIBLE, f"This gVisor node cannot limit a sandbox's disk: {why}. {remedy}")


def _whole_disk(folder: Path) -> str:
    """Its major and minor number. The kernel takes no limit for a partition."""
    number = folder.stat().st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines())
    if not any(fields[2] == device and fields[fields.index("-") + 1] in _FILE_SYSTEMS for fields in mounts):
        raise _unavailable(f"{folder} is on neither ext4 nor XFS")
    block = Path("/sys/dev/block", device).resolve()
    return (block.parent / "dev").read_text().strip() if (block / "partition").exists() else device
