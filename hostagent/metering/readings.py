"""What the kernel says of the host, and of the memory that no control group accounts for fairly."""

import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from hostagent.host import linux
from hostagent.host.cgroups import Cgroup
from hostagent.host.facts import busy_and_idle_s


class HostCounters(Struct, frozen=True):
    """Counters that only grow, until the host reboots."""

    cpu_us: int
    received_bytes: int
    sent_bytes: int


def uptime_ms() -> int:
    """A clock that nobody can set, and that continues across restarts of the host agent."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1_000_000


def network_cards() -> list[Path]:
    """Physical cards only: a sandbox's traffic also crosses its own virtual link, and would count twice."""
    return [device.parent / "statistics" for device in Path("/sys/class/net").glob("*/device")]


def host_counters(cards: list[Path]) -> HostCounters:
    received = sent = 0
    for card in cards:
        with suppress(OSError):
            received += int((card / "rx_bytes").read_bytes())
            sent += int((card / "tx_bytes").read_bytes())
    return HostCounters(round(busy_and_idle_s()[0] * 1e6), received, sent)


def mapped_file_bytes(cgroup: Cgroup) -> int:
    """The group's share of the file pages that it maps. It blocks while the kernel walks the page tables.

    Forked guests map one memory file. Its pages are charged to whichever group read them first, which may be the
    storage daemon's or a dead one. The proportional set size divides each page among those who map it instead.
    """
    pids, spaces = cgroup.pids(), {}
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            # Several of gVisor's processes share each address space, and every one of them reports all of it.
            space = Path(f"/proc/{pid}/maps").read_bytes() if len(pids) > 1 else b""
            if space not in spaces:
                spaces[space] = linux.Table(f"/proc/{pid}/smaps_rollup").get("Pss_File") << 10
    return sum(spaces.values())


def memory_per_swapped_byte(*, zswap_is_charged: bool, root: Path = Path("/")) -> float:
    """The memory that swap still takes up, compressed in zram or zswap, for each byte swapped out."""
    kib = linux.Table(root / "proc/meminfo")
    swapped_bytes = (kib["SwapTotal"] - kib["SwapFree"]) << 10
    if not swapped_bytes:
        return 0
    held_bytes = 0 if zswap_is_charged else kib.get("Zswap") << 10
    for line in (root / "proc/swaps").read_text().splitlines()[1:]:
        if (device := Path(line.split()[0]).name).startswith("zram"):
            held_bytes += int((root / "sys/block" / device / "mm_stat").read_text().split()[2])
    return held_bytes / swapped_bytes
