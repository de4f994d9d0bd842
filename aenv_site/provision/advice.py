"""What would make this host faster or safer, though aenv runs without it. Most is from Firecracker's makers."""

from pathlib import Path

from aenv_common.protocol.messages import RuntimeName
from aenv_site.provision import host
from aenv_site.provision.doctor import Check
from aenv_site.provision.recipes import firecracker
from hostagent.host import facts

ROOT = Path("/")


def advice(runtime: RuntimeName) -> list[Check]:
    found = [_virtualisation(), _swap(), _smt()]
    if runtime is RuntimeName.FIRECRACKER:
        found += [_start_time(), _support()]
    return found


def _virtualisation() -> Check:
    usable, finding = host.virtualisation()
    remedy = (
        "Sandboxes will run on gVisor. Firecracker needs bare metal or nested virtualisation, or --emulate to try it."
    )
    return Check("Firecracker", usable, finding, remedy, required=False)


def _swap() -> Check:
    devices = [line.split()[0] for line in _read("proc/swaps").splitlines()[1:]]
    on_disk = [device for device in devices if not device.startswith("/dev/zram")]
    detail = f"sandboxes' memory can stay behind in {', '.join(on_disk)}" if on_disk else "none on a disk"
    return Check("Swap", not on_disk, detail, "Unless that is encrypted, use zram or no swap.", required=False)


def _smt() -> Check:
    active = _read("sys/devices/system/cpu/smt/active") == "1"
    detail = "on, so sandboxes that share a core can spy on each other" if active else "off"
    return Check("SMT", not active, detail, "If tenants distrust each other, boot with `nosmt`.", required=False)


def _start_time() -> Check:
    """From Linux 6.0, making a VM waits for a lock of the control groups that favours its readers."""
    mitigated = (
        facts.kernel_version() < (6, 0)
        or _read("sys/module/kvm/parameters/nx_huge_pages") == "never"
        or "favordynmods" in _read("proc/mounts")
    )
    remedy = (
        "Load the module kvm with nx_huge_pages=never if the CPU is free of iTLB multihit, "
        "or run `mount -o remount,favordynmods /sys/fs/cgroup`."
    )
    detail = "not held up by control groups" if mitigated else "each may wait for a lock of the control groups"
    return Check("Starts", mitigated, detail, remedy, required=False)


def _support() -> Check:
    is_new = firecracker.version() >= firecracker.numbers(firecracker.NEW_RELEASE)
    detail = "has its makers' fixes" if is_new else "lacks later fixes, such as for a guest that stalls its own VM"
    remedy = f"AENV_FIRECRACKER_VERSION={firecracker.NEW_RELEASE} has them, but aenv's tests have not run on it."
    return Check("Firecracker's age", is_new, detail, remedy, required=False)


def _read(name: str) -> str:
    """Empty if this kernel has no such file."""
    return (ROOT / name).read_text().strip() if (ROOT / name).exists() else ""
