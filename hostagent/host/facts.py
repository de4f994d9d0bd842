"""The host's memory and processor, as the kernel reports them."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class HostMemory:
    total_mib: int
    available_mib: int
    swap_free_mib: int


def host_memory() -> HostMemory:
    kib = {line.split(":")[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()}
    return HostMemory(kib["MemTotal"] >> 10, kib["MemAvailable"] >> 10, kib["SwapFree"] >> 10)


def cpu_count() -> int:
    return len(os.sched_getaffinity(0))


# Only flags for instructions that a captured process may be using. The rest describe the host, not the guest.
_INSTRUCTION_SETS = ("sse", "ssse", "avx", "amx", "xsave", "bmi", "fma", "aes", "vaes", "sha", "pclmul", "vpclmul")
_INSTRUCTIONS = {"adx", "f16c", "fsgsbase", "gfni", "movbe", "popcnt", "abm", "rdrand", "rdseed", "rdpid", "pku"}


@cache
def cpu_features() -> tuple[str, ...]:
    flags = _first_cpu().get("flags", "").split()
    used = (flag for flag in flags if flag.startswith(_INSTRUCTION_SETS) or flag in _INSTRUCTIONS)
    return tuple(sorted({_first_cpu().get("vendor_id", "unknown"), *used}))


def cpu_model() -> str:
    return _first_cpu().get("model name", "unknown")


def is_emulated() -> bool:
    return "aenv.emulated" in Path("/proc/cmdline").read_text().split()


def _first_cpu() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
