import platform
from pathlib import Path

import pytest

from aenv.errors import CommandError
from aenv_common.protocol.messages import RuntimeName
from aenv_site.launcher import preflight
from aenv_site.provision import ProvisionError, advice, doctor, host, parts
from hostagent.host import facts
from tests.network.rig import on_own_host, sh

GVISOR, FIRECRACKER = RuntimeName.GVISOR, RuntimeName.FIRECRACKER


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(*, flags, kvm, pvm=False):
        for name in ("CPU_INFO", "KVM_DEVICE", "PVM_MODULE"):
            monkeypatch.setattr(host, name, tmp_path / name)
        host.CPU_INFO.write_text(f"processor\t: 0\nflags\t\t: fpu {flags} sse2\n")
        if kvm:
            host.KVM_DEVICE.touch()
        if pvm:
            host.PVM_MODULE.mkdir()

    monkeypatch.delenv("AENV_KERNEL", raising=False)
    return machine


@pytest.mark.parametrize("flag", ["vmx", "svm"])
def test_auto_picks_firecracker_on_hardware_virtualisation(machine, flag):
    machine(flags=flag, kvm=True)
    assert host.choose_runtime("auto", emulate=False) == ("firecracker", "this host has hardware virtualisation")
    assert host.choose_runtime("gvisor", emulate=False)[0] == "gvisor"


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        ({"flags": "svm_lock", "kvm": True}, "no hardware virtualisation"),
        ({"flags": "vmx", "kvm": False}, "cannot be opened"),
        ({"flags": "", "kvm": True, "pvm": True}, "PVM"),
    ],
)
def test_without_it_auto_picks_gvisor_but_a_choice_never_falls_back(machine, facts, why):
    machine(**facts)
    runtime, reason = host.choose_runtime("auto", emulate=False)
    assert runtime == "gvisor"
    assert why in reason
    with pytest.raises(ProvisionError, match=f"{why}.*--emulate"):
        host.choose_runtime("firecracker", emulate=False)
    assert host.choose_runtime("auto", emulate=True)[0] == "firecracker"


def test_pvm_counts_once_its_kernel_and_firecracker_are_supplied(machine, monkeypatch):
    machine(flags="", kvm=True, pvm=True)
    monkeypatch.setenv("AENV_KERNEL", "vmlinux-pvm")
    monkeypatch.setenv("AENV_FIRECRACKER_BINARY", "firecracker-pvm")
    assert host.choose_runtime("auto", emulate=False)[0] == "firecracker"


def test_an_unknown_runtime_is_refused():
    with pytest.raises(ProvisionError, match="no runtime 'docker'"):
        host.choose_runtime("docker", emulate=False)


def test_other_systems_are_told_only_what_they_lack(empty_cache, monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "fedora"})
    with pytest.raises(ProvisionError, match=r"try again: its-package$"):
        host.install({"sh": "dash", "no-such-program": "its-package"}, print)


def failed(runtime, folder):
    return {check.name: check for check in doctor.checks(runtime, folder) if not check.ok}


def test_doctor_passes_the_host_that_runs_these_tests(tmp_path):
    host.ensure_packages(False, print)
    checks = {check.name: check for check in doctor.checks(GVISOR, tmp_path)}
    assert checks["Networking"].ok
    assert [check for check in checks.values() if check.required and not check.ok] == []


def test_doctor_gives_a_remedy_for_each_fault(tmp_path, monkeypatch):
    (tmp_path / "cgroup.controllers").write_text("cpu pids\n")
    monkeypatch.setattr(doctor, "CGROUP_ROOT", tmp_path)
    monkeypatch.setitem(doctor.DEVICES, "fuse", tmp_path / "fuse")
    monkeypatch.setenv("AENV_KERNEL", str(tmp_path / "vmlinux"))
    found = failed(FIRECRACKER, tmp_path)
    assert found["Control groups"].detail == "v2 without memory"
    assert "modprobe fuse" in found["Device fuse"].remedy
    assert "AENV_KERNEL" in found["Installation settings"].remedy


def test_each_runtime_is_asked_only_for_what_it_uses(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "_erofs", lambda: doctor.Check("EROFS", False, "not in this kernel"))
    for module in ("loop", "tun"):
        monkeypatch.setitem(doctor.DEVICES, module, tmp_path / module)
    names = {"EROFS", "Device loop", "Device tun"}
    assert names & failed(GVISOR, tmp_path).keys() == {"EROFS", "Device loop"}
    assert names & failed(FIRECRACKER, tmp_path).keys() == {"Device tun"}


@pytest.fixture
def start(monkeypatch):
    """What `aenv up` does before it fetches the parts. Returns what it said."""

    def start(runtime, folder):
        said = []
        preflight.provision_node(runtime, False, folder, said.append)
        return "\n".join(said)

    host.ensure_packages(False, print)
    monkeypatch.setattr(parts, "ensure_parts", lambda *arguments, **options: None)
    return start


@on_own_host
async def test_a_start_is_refused_on_a_folder_where_the_runtime_cannot_work(rig, start):
    folder = Path("/run/aenv/data/node")
    sh("mount -o remount,nodev /run/aenv")
    start(GVISOR, folder)
    with pytest.raises(CommandError, match="is mounted with nodev"):
        start(FIRECRACKER, folder)
    sh("mount -o remount,noexec /run/aenv")
    with pytest.raises(CommandError, match="is mounted with noexec"):
        start(GVISOR, folder)


@on_own_host
async def test_a_start_warns_of_a_firewall_in_which_the_node_makes_no_exception(rig, start, tmp_path):
    drops = "{ type filter hook forward priority 0; policy drop; }"
    sh(f"nft 'add table ip filter; add chain ip filter FORWARD {drops}'")
    assert "Forwarding" not in start(GVISOR, tmp_path)
    sh(f"nft 'add table inet own; add chain inet own forward {drops}'")
    assert "Warning. Forwarding: dropped by default in: inet own forward." in start(GVISOR, tmp_path)


def test_the_makers_advice_is_given_where_it_applies(tmp_path, monkeypatch):
    def notes(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        return {check.name for check in advice.advice(FIRECRACKER) if not check.ok} & {"Swap", "SMT", "Starts"}

    monkeypatch.setattr(advice, "ROOT", tmp_path)
    monkeypatch.setattr(facts, "kernel_version", lambda: (6, 1))
    smt, nx = "sys/devices/system/cpu/smt/active", "sys/module/kvm/parameters/nx_huge_pages"
    assert notes({"proc/swaps": "Filename\n/swapfile file\n", smt: "1\n", nx: "N\n"}) == {"Swap", "SMT", "Starts"}
    assert notes({"proc/swaps": "Filename\n/dev/zram0 partition\n", smt: "0\n", nx: "never\n"}) == set()
    assert notes({nx: "N\n", "proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0\n"}) == set()
