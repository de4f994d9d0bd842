import hashlib
import io
import tarfile

import pytest

from aenv_common.settings import ConfigError
from aenv_site.provision import ProvisionError, debian
from aenv_site.provision.recipes import firecracker
from hostagent.host import facts


def test_a_mirror_without_debians_signature_is_refused(empty_cache, web_folder, monkeypatch):
    folder, url = web_folder
    (folder / "dists/trixie").mkdir(parents=True)
    (folder / "dists/trixie/Release").write_text("Suite: trixie\nComponents: main\nArchitectures: amd64\n")
    monkeypatch.setenv("AENV_DEBIAN_MIRROR", url)
    monkeypatch.setenv("AENV_DEBIAN_SECURITY_MIRROR", "")
    with pytest.raises(ProvisionError, match=r"(?s)AENV_DEBIAN_MIRROR.*is not signed"):
        debian.fetch(["runsc"], print)


@pytest.mark.parametrize("mirror", ["127.0.0.1/debian", "http://127.0.0.1/a b", "http://127.0.0.1\ndeb [trusted=yes]"])
def test_a_mirror_must_be_one_url(mirror, monkeypatch):
    monkeypatch.setenv("AENV_DEBIAN_MIRROR", mirror)
    with pytest.raises(ConfigError, match=r"AENV_DEBIAN_MIRROR=.* Set it to an http or https URL"):
        debian.sources()


@pytest.fixture
def releases(empty_cache, web_folder, monkeypatch):
    """A stand-in for the makers' downloads, in which each binary holds its own name and release."""
    folder, url = web_folder
    monkeypatch.setattr(firecracker, "RELEASES_URL", url)
    for setting in (*firecracker.SETTINGS.values(), "AENV_FIRECRACKER_VERSION"):
        monkeypatch.delenv(setting, raising=False)
    paths = {}
    for release in firecracker.ARCHIVE_SHA256:
        path = paths[release] = folder / f"v{release}/firecracker-v{release}-x86_64.tgz"
        path.parent.mkdir()
        with tarfile.open(path, "w:gz") as archive:
            for name in ("firecracker", "jailer", "seccompiler-bin"):
                member = tarfile.TarInfo(f"release-v{release}-x86_64/{name}-v{release}-x86_64")
                member.size = len(content := f"{name} {release}".encode())
                archive.addfile(member, io.BytesIO(content))
        monkeypatch.setitem(firecracker.ARCHIVE_SHA256, release, hashlib.sha256(path.read_bytes()).hexdigest())
    return paths


def test_a_release_gives_its_two_binaries_and_is_downloaded_once(releases):
    binaries = firecracker.ensure_release("1.12.1", print)
    assert {name: path.read_text() for name, path in binaries.items()} == {
        "firecracker": "firecracker 1.12.1",
        "jailer": "jailer 1.12.1",
    }
    releases["1.12.1"].unlink()
    assert firecracker.ensure_release("1.12.1", print) == binaries


@pytest.mark.parametrize(
    ("kernel", "emulate", "setting", "expected"),
    [
        ((6, 17), False, "", "1.12.1"),
        ((6, 18), False, "", "1.16.1"),
        ((6, 18), True, "", "1.12.1"),
        ((5, 10), False, "1.16.1", "1.16.1"),
    ],
)
def test_the_release_suits_the_kernel_unless_one_is_chosen(releases, monkeypatch, kernel, emulate, setting, expected):
    monkeypatch.setattr(facts, "kernel_version", lambda: kernel)
    monkeypatch.setenv("AENV_FIRECRACKER_VERSION", setting)
    assert firecracker.ensure_binaries(print, emulate=emulate)["jailer"].read_text() == f"jailer {expected}"


def test_a_release_without_a_pinned_hash_is_refused(releases, monkeypatch):
    monkeypatch.setenv("AENV_FIRECRACKER_VERSION", "1.15.0")
    with pytest.raises(ConfigError, match=r"AENV_FIRECRACKER_VERSION.*1\.12\.1 or 1\.16\.1"):
        firecracker.ensure_binaries(print)


def test_a_release_with_another_hash_is_not_used(empty_cache, releases):
    releases["1.12.1"].write_bytes(b"other")
    with pytest.raises(ProvisionError, match=f"has SHA-256 {hashlib.sha256(b'other').hexdigest()}"):
        firecracker.ensure_release("1.12.1", print)
    assert not list(empty_cache.glob("*firecracker*"))


def test_a_failed_download_points_to_the_settings(releases):
    releases["1.12.1"].unlink()
    with pytest.raises(ProvisionError, match=r"404.*AENV_FIRECRACKER_BINARY and AENV_JAILER_BINARY"):
        firecracker.ensure_release("1.12.1", print)
