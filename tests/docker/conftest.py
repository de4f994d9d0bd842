import tarfile
from pathlib import Path

import pytest

from aenv_site.provision import cache, debian

PACKAGES = ("docker.io", "docker-cli")
UNUSED = ("ctr", "containerd-shim", "containerd-shim-runc-v1")
# What the packages' scripts would have made.
LINKS = {"usr/sbin/iptables": "iptables-nft", "usr/sbin/ip6tables": "ip6tables-nft"}


@pytest.fixture(scope="session")
def docker_layer():
    """Debian's Docker and what it needs. It is put together on the host, so that no emulated time goes to that."""

    def build(output, tree):
        debian.unpack(PACKAGES, tree, print)
        for name in UNUSED:
            (tree / "usr/bin" / name).unlink()
        for name, target in LINKS.items():
            (tree / name).symlink_to(target)
        with tarfile.open(output / "layer.tar", "w") as archive:
            for name in ("bin", "lib", "lib64", "sbin", "usr"):
                archive.add(tree / name, name)

    entry = cache.ensure("test-docker", [debian.SUITE, Path(__file__)], build)
    return (entry / "layer.tar").read_bytes()
