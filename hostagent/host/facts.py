"""The host's memory, disk and processor, as the kernel reports them."""

import os
import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from aenv_common.protocol.messages import HostKind, RuntimeName
from hostagent.host import linux

BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@dataclass(frozen=True)
class HostMemory:
    total_mib: int
    available_mib: int
    swap_free_mib: int


def host_memory() -> HostMemory:
    kib = linux.Table("/proc/meminfo")
    return HostMemory(kib["MemTotal"] >> 10, kib["MemAvailable"] >> 10, kib["SwapFree"] >> 10)


def busy_and_idle_s() -> tuple[float, float]:
    """Since the host booted, summed over the cores that sandboxes may use. Stolen time counts as neither."""
    ours, busy, idle = {f"cpu{index}" for index in os.sched_getaffinity(0)}, 0, 0
    for line in linux.read_setting("/proc/stat").decode().splitlines():
        name, _, columns = line.partition(" ")
        if name in ours:
            # A guest's time is part of `user`.
            user, nice, system, asleep, iowait, irq, softirq = map(int, columns.split()[:7])
            busy += user + nice + system + irq + softirq
            idle += asleep + iowait
    return busy / os.sysconf("SC_CLK_TCK"), idle / os.sysconf("SC_CLK_TCK")


def cpu_count() -> int:
    return len(os.sched_getaffinity(0))


# Only flags for instructions that a captured process may be using. The rest describe the host, not the guest.
_INSTRUCTION_SETS = ("sse", "ssse", "avx", "amx", "xsave", "bmi", "fma", "aes", "vaes", "sha", "pclmul", "vpclmul")
_INSTRUCTIONS = {"adx", "f16c", "fsgsbase", "gfni", "movbe", "popcnt", "abm", "rdrand", "rdseed", "rdpid", "pku"}
# gVisor refuses a checkpoint if the host lacks any feature that it knows, used or not. These are the further ones that
# servers differ in, without those that Linux hides depending on how it was built or booted.
_COMPARED_BY_GVISOR = (
    "3dnowprefetch acpi arch_capabilities bpext cldemote clflushopt clwb cmp_legacy cqm dca ds_cpl dtes64 dts erms est "
    "extapic flush_l1d fsrm hle ht hypervisor ibs md_clear monitor movdir64b movdiri mpx mwaitx pbe pconfig pdcm "
    "pdpe1gb perfctr_core perfctr_llc perfctr_nb rdt_a rdtscp rtm sdbg serialize skinit smx ss svm tce tm tm2 topoext "
    "tsc_adjust tsxldtrk vmx waitpkg wdt xgetbv1 xtpr"
)


@cache
def cpu_features(runtime: RuntimeName) -> tuple[str, ...]:
    """Those of this CPU's features that a host must have to restore memory that `runtime` saved here."""
    named = _INSTRUCTIONS | set(_COMPARED_BY_GVISOR.split() if runtime is RuntimeName.GVISOR else ())
    flags = _first_cpu().get("flags", "").split()
    used = (flag for flag in flags if flag.startswith(_INSTRUCTION_SETS) or flag in named)
    return tuple(sorted({_first_cpu().get("vendor_id", "unknown"), *used}))


@cache
def host_kind() -> HostKind:
    vendor, family, model = (_first_cpu().get(name, "unknown") for name in ("vendor_id", "cpu family", "model"))
    return HostKind(f"{vendor} family {family} model {model}", kernel_version())


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def cpu_model() -> str:
    return _first_cpu().get("model name", "unknown")


def is_emulated() -> bool:
    return "aenv.emulated" in Path("/proc/cmdline").read_text().split()


def _first_cpu() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
