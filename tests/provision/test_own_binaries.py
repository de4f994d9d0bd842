import pytest

from aenv_common.protocol.messages import RuntimeName
from aenv_common.settings import ConfigError
from aenv_site.provision import ProvisionError, doctor, parts
from aenv_site.provision.recipes import firecracker, runsc, tools
from hostagent.host import facts


@pytest.fixture
def supply(tmp_path, monkeypatch, empty_cache):
    """Takes `empty_cache`, so that no stand-in gets into the machine's own."""

    def supply(setting, says):
        path = tmp_path / setting
        path.write_text(f"#!/bin/sh\necho '{says}'\n")
        path.chmod(0o755)
        monkeypatch.setenv(setting, str(path))
        return path

    return supply


@pytest.mark.parametrize("version", ["1.12.1", "1.14.2", "1.16.0-dev"])
def test_good_versions_are_accepted(supply, version):
    expected = {
        "firecracker": supply("AENV_FIRECRACKER_BINARY", f"Firecracker v{version}"),
        "jailer": supply("AENV_JAILER_BINARY", f"Jailer v{version}"),
    }
    assert firecracker.own_binaries() == expected


@pytest.mark.parametrize(
    ("firecracker_says", "jailer_says", "complaint"),
    [
        ("Firecracker v1.14.0", "Jailer v1.14.0", "1.14.0 corrupts snapshots"),
        ("Firecracker v1.14.1", "Jailer v1.14.1", "1.14.1 corrupts snapshots"),
        ("Firecracker v1.9.0", "Jailer v1.9.0", "too old"),
        ("Firecracker v1.13.0", "Jailer v1.12.1", "AENV_JAILER_BINARY is not from the release"),
        ("Jailer v1.12.1", "Firecracker v1.12.1", "does not say that it is firecracker"),
    ],
)
def test_bad_binaries_are_refused(supply, firecracker_says, jailer_says, complaint):
    supply("AENV_FIRECRACKER_BINARY", firecracker_says)
    supply("AENV_JAILER_BINARY", jailer_says)
    with pytest.raises(ProvisionError, match=complaint):
        firecracker.own_binaries()


def test_firecracker_needs_its_jailer(supply, monkeypatch):
    supply("AENV_FIRECRACKER_BINARY", "Firecracker v1.12.1")
    monkeypatch.delenv("AENV_JAILER_BINARY", raising=False)
    with pytest.raises(ProvisionError, match="Set both"):
        firecracker.own_binaries()


def test_a_named_file_must_exist_and_be_executable(supply):
    path = supply("AENV_RUNSC_BINARY", "")
    path.chmod(0o644)
    with pytest.raises(ConfigError, match=r"AENV_RUNSC_BINARY.*not executable"):
        parts.ensure_parts("gvisor", print)
    path.unlink()
    with pytest.raises(ConfigError, match=r"AENV_RUNSC_BINARY.*not a file"):
        parts.ensure_parts("gvisor", print)


def test_replacing_a_named_file_does_not_change_the_parts_in_use(supply, empty_cache, tmp_path, monkeypatch):
    (tmp_path / "tools.erofs").touch()
    monkeypatch.setattr(tools, "ensure_tools", lambda report: tmp_path / "tools.erofs")
    supply("AENV_RUNSC_BINARY", "runsc version release-20240729.0")
    first = parts.ensure_parts("gvisor", print)
    supply("AENV_RUNSC_BINARY", "runsc version release-20250106.0")
    second = parts.ensure_parts("gvisor", print)
    assert "20240729" in (first / "runsc").read_text()
    assert "20250106" in (second / "runsc").read_text()
    assert first.parent == second.parent == empty_cache


@pytest.mark.parametrize(
    ("version", "complaint"),
    [
        ("0.0~20230807.0", "too old"),
        ("release-20260615.0", "forks share open TCP connections"),
        ("release-20260914.0-12-gabcdef", "too new"),
        ("VERSION_MISSING", "does not say which release"),
    ],
)
def test_a_runsc_that_cannot_work_is_refused(supply, version, complaint):
    supply("AENV_RUNSC_BINARY", f"runsc version {version}")
    with pytest.raises(ProvisionError, match=f"{complaint}.*AENV_RUNSC_BINARY"):
        runsc.ensure_binary(print)


def faults(runtime, folder):
    return {check.name: check for check in doctor.checks(runtime, folder) if not check.ok}


def test_a_runsc_without_the_guard_for_event_loops_is_pointed_out(supply, tmp_path):
    supply("AENV_RUNSC_BINARY", "runsc version release-20240729.0")
    assert "gVisor's release" not in faults(RuntimeName.GVISOR, tmp_path)
    supply("AENV_RUNSC_BINARY", "runsc version release-20260608.0")
    warning = faults(RuntimeName.GVISOR, tmp_path)["gVisor's release"]
    assert "may stop getting events" in warning.detail
    assert not warning.required


@pytest.mark.parametrize(
    ("kernel", "version", "refused"), [((6, 17), "1.12.1", False), ((6, 18), "1.16.0", True), ((7, 0), "1.16.1", False)]
)
def test_a_kernel_with_cet_needs_a_firecracker_that_saves_it(supply, tmp_path, monkeypatch, kernel, version, refused):
    monkeypatch.setattr(facts, "kernel_version", lambda: kernel)
    supply("AENV_FIRECRACKER_BINARY", f"Firecracker v{version}")
    supply("AENV_JAILER_BINARY", f"Jailer v{version}")
    found = faults(RuntimeName.FIRECRACKER, tmp_path).get("Firecracker's release")
    assert bool(found and found.required) == refused


def test_a_release_cannot_be_chosen_beside_your_own_binaries(supply, monkeypatch):
    supply("AENV_FIRECRACKER_BINARY", "Firecracker v1.12.1")
    monkeypatch.setenv("AENV_FIRECRACKER_VERSION", "1.16.1")
    with pytest.raises(ProvisionError, match="AENV_FIRECRACKER_VERSION chooses a download"):
        firecracker.own_binaries()
