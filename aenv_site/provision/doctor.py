"""What this host can run, and the remedy for each thing that it cannot. Nothing is installed or left changed."""

import os
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

from aenv_common.protocol.messages import RuntimeName
from aenv_common.settings import ConfigError
from aenv_site.provision import ProvisionError, host, settings
from aenv_site.provision.commands import run
from aenv_site.provision.recipes import firecracker, runsc
from hostagent.host import facts
from hostagent.network import forwarding
from hostagent.runtimes.gvisor.releases import KNOWN_VERSIONS

OLDEST_KERNEL = (5, 10)
CGROUP_ROOT = Path("/sys/fs/cgroup")
CONTROLLERS = ("cpu", "memory", "pids")
DEVICES = {"fuse": Path("/dev/fuse"), "loop": Path("/dev/loop-control"), "tun": Path("/dev/net/tun")}
NEEDED_DEVICES = {RuntimeName.GVISOR: ("fuse", "loop"), RuntimeName.FIRECRACKER: ("fuse", "tun")}
LEGACY_TABLES = Path("/proc/net/ip_tables_names")
NEEDED_CACHE_GIB = 4
# One of each kind of rule that a node uses.
FIREWALL_PROBE = """
table inet probe {
    chain forward {
        type filter hook forward priority filter
        ct state new limit rate 1/second log group 0
        reject
    }
    chain postrouting {
        type nat hook postrouting priority srcnat
        masquerade
    }
}
"""


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    # Shown only if it is not ok.
    remedy: str = ""
    # False if `aenv up` starts even when this fails.
    required: bool = True


def checks(runtime: RuntimeName, node_dir: Path) -> list[Check]:
    """A start is refused if a required one fails, and warns of each other one that does."""
    privilege, installation = _privilege(), _settings(runtime)
    found = [_kernel(), privilege, _packages(), installation, _cache_space(), _folder(runtime, node_dir), _cgroups()]
    found += [_device(module, DEVICES[module]) for module in NEEDED_DEVICES[runtime]]
    if runtime is RuntimeName.GVISOR:
        found.append(_erofs())
    if installation.ok:
        found.append(_runsc() if runtime is RuntimeName.GVISOR else _firecracker())
    # Without root or the programs, these would fail for a reason that is already on the list.
    if privilege.ok and not host.missing_packages(host.NODE_NEEDS):
        found += [_network(), _forwarding()]
    return found


def _kernel() -> Check:
    remedy = f"Upgrade to Linux {'.'.join(map(str, OLDEST_KERNEL))} or later."
    return Check("System", facts.kernel_version() >= OLDEST_KERNEL, f"Linux {platform.release()} on x86_64", remedy)


def _privilege() -> Check:
    if os.geteuid():
        return Check("Privileges", False, "not root", "Run aenv with sudo.")
    try:
        run(["unshare", "--mount", "--net", "true"], purpose="make namespaces")
    except ProvisionError as error:
        return Check("Privileges", False, str(error), "In a container, use --privileged.")
    return Check("Privileges", True, "root, and can make namespaces")


def _packages() -> Check:
    missing = " ".join(host.missing_packages(host.BUILD_NEEDS | host.NODE_NEEDS))
    if not missing:
        return Check("Packages", True, "all are installed")
    if host.is_like_debian():
        return Check("Packages", False, f"missing: {missing}", "`aenv up` installs them.", required=False)
    return Check(
        "Packages", False, f"missing: {missing}", "Install this system's equivalents of those Debian packages."
    )


def _settings(runtime: RuntimeName) -> Check:
    try:
        settings.mirrors()
        if runtime is RuntimeName.GVISOR:
            runsc.own_binary()
        else:
            firecracker.version()
            settings.own_kernel()
    except (ConfigError, ProvisionError) as error:
        return Check("Installation settings", False, "one is not usable", str(error))
    return Check("Installation settings", True, "mirrors and binaries are well named")


def _firecracker() -> Check:
    version = firecracker.version()
    shown = ".".join(map(str, version))
    if not firecracker.crashes_restored_guests(version):
        return Check("Firecracker's release", True, shown)
    remedy = f"Use {firecracker.NEW_RELEASE} or later: unset AENV_FIRECRACKER_VERSION, or replace your own binaries."
    return Check("Firecracker's release", False, f"on this Linux, guests that {shown} restores crash", remedy)


def _runsc() -> Check:
    if not (own := runsc.own_binary()) or runsc.version_line(own) in KNOWN_VERSIONS:
        return Check("gVisor's release", True, "the one that aenv is tested with")
    detail = "untested: a program that has connections to the outside may stop getting events after a pause or a fork"
    return Check("gVisor's release", False, detail, runsc.REMEDY, required=False)


def _folder(runtime: RuntimeName, node_dir: Path) -> Check:
    """Both runtimes' programs are run from there, and the jailer makes its /dev/kvm there."""
    flags = os.statvfs(_nearest_existing(node_dir)).f_flag
    harmful = {"noexec": os.ST_NOEXEC} | ({"nodev": os.ST_NODEV} if runtime is RuntimeName.FIRECRACKER else {})
    options = " and ".join(name for name, flag in harmful.items() if flags & flag)
    detail = f"{node_dir} is mounted with {options}" if options else str(node_dir)
    return Check("Node's folder", not options, detail, f"Mount it without {options}, or choose another --data-dir.")


def _nearest_existing(location: Path) -> Path:
    return next(path for path in (location, *location.parents) if os.path.exists(path))


def _cache_space() -> Check:
    location = settings.cache_dir()
    free_gib = shutil.disk_usage(_nearest_existing(location)).free / 2**30
    remedy = f"Free {NEEDED_CACHE_GIB} GiB there, or set AENV_CACHE_DIR."
    detail = f"{free_gib:.0f} GiB free for {location}"
    return Check("Disk space", free_gib >= NEEDED_CACHE_GIB, detail, remedy, required=False)


def _cgroups() -> Check:
    if (unified := CGROUP_ROOT / "cgroup.controllers").exists():
        version, missing = "v2", [name for name in CONTROLLERS if name not in unified.read_text().split()]
    else:
        version, missing = "v1", [name for name in (*CONTROLLERS, "cpuacct") if not (CGROUP_ROOT / name).is_dir()]
    detail = f"{version} without {', '.join(missing)}" if missing else version
    return Check("Control groups", not missing, detail, f"Enable those controllers under {CGROUP_ROOT}.")


def _erofs() -> Check:
    ok = "erofs" in Path("/proc/filesystems").read_text().split() or _has_module("erofs")
    remedy = "Use a kernel with CONFIG_EROFS_FS. On Ubuntu, install linux-modules-extra-$(uname -r)."
    return Check("EROFS", ok, "available" if ok else "not in this kernel", remedy)


def _has_module(name: str) -> bool:
    try:
        run(["modprobe", "--dry-run", name], purpose=f"find the module {name}")
    except ProvisionError:
        return False
    return True


def _device(module: str, path: Path) -> Check:
    remedy = f"Run `modprobe {module}`. In a container, use --privileged."
    return Check(f"Device {module}", path.exists(), str(path) if path.exists() else f"{path} is missing", remedy)


def _network() -> Check:
    script = 'ip link add type veth && printf %s "$0" | nft -f -'
    try:
        run(["unshare", "--net", "sh", "-c", script, FIREWALL_PROBE], purpose="set up a trial network")
    except ProvisionError as error:
        remedy = "Use a kernel with veth, and nf_tables with NAT, conntrack, reject, log and limit."
        return Check("Networking", False, str(error), remedy)
    return Check("Networking", True, "veth and nftables work")


def _forwarding() -> Check:
    """Every firewall must accept a packet. The node makes its own exception in iptables' chain, and in no other."""
    try:
        listing = run(["nft", "--json", "list", "chains"], purpose="read the firewall")
        dropping = [chain for chain in forwarding.dropping_chains(listing) if chain != forwarding.IPTABLES_CHAIN]
        if LEGACY_TABLES.exists() and "filter" in LEGACY_TABLES.read_text().split():
            rules = run(["iptables-legacy", "--wait", "--list-rules", "FORWARD"], purpose="read the firewall")
            if "-P FORWARD DROP" in rules and "-i aenv+" not in rules:
                dropping.append("iptables-legacy FORWARD")
    except ProvisionError as error:
        return Check("Forwarding", False, str(error), "Check that it lets sandboxes' packets through.", required=False)
    detail = f"dropped by default in: {', '.join(dropping)}" if dropping else "no other firewall is in the way"
    remedy = (
        "Unless it has exceptions, sandboxes will not reach the internet. Add them: "
        "`iifname aenv* accept; oifname aenv* accept`, or `-i aenv+ -j ACCEPT` and `-o aenv+ -j ACCEPT` for iptables."
    )
    return Check("Forwarding", not dropping, detail, remedy, required=False)
