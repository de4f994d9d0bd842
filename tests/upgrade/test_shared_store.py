"""During a rolling upgrade, a release's own code and today's write and collect in one store."""

import os
import subprocess
import sys

import pytest

from aenv_common.protocol.messages import Stack
from aenv_common.store.collect import collect
from aenv_common.store.joining import Run, StoredFile, publish_joined
from aenv_common.store.objects import open_store
from hostagent.host.paging import drop_cache
from tests.storage.support import MIB, Node, fetch, held_chunks, names, needed_chunks, noise, publish

pytestmark = pytest.mark.slow

# Release 0.1.0 had these in its host agent's package.
PRELUDE = """
from pathlib import Path
from hostagent.storage.collect import collect
from hostagent.storage.publish import publish_file
from hostagent.storage.objects import open_store
store = open_store(str(Path("store").resolve()))
"""


@pytest.fixture
def earlier(release, tmp_path):
    """Runs the release's code on the store, and returns the finished process."""

    def run(code):
        argv, env = [sys.executable, "-c", PRELUDE + code], os.environ | {"PYTHONPATH": str(release)}
        return subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_neither_collector_harms_what_the_other_release_wrote(earlier, tmp_path):
    def publish_earlier(content):
        (tmp_path / "file").write_bytes(content)
        done = earlier("print(*publish_file(store, Path('file')).layers)")
        assert done.returncode == 0, done.stderr
        return Stack(len(content), (done.stdout.strip(),))

    store = open_store(str(tmp_path / "store"))
    old = publish_earlier(noise(2 * MIB))
    new = publish(store, tmp_path, noise(MIB, 1))
    joined = publish_joined(store, [Run(StoredFile(store, old), 0, MIB), Run(StoredFile(store, new), 0, MIB)])
    collect(store, lambda: {*old.layers, *new.layers, *joined.layers}, 0)
    later = publish_earlier(noise(2 * MIB)[MIB:])
    roots = {*joined.layers, *later.layers}

    # It takes the ended claims, so today's collector never hears of `later`, and then stops.
    assert "format version 2" in earlier(f"collect(store, lambda: {roots!r}, 0)").stderr
    assert (names(store, "claims"), len(names(store, "layers"))) == (set(), 4)
    assert collect(store, lambda: roots, 0).deleted_layers == 2

    assert held_chunks(store) == needed_chunks(store)
    assert fetch(store, tmp_path, joined) == noise(2 * MIB)[:MIB] + noise(MIB, 1)
    assert fetch(store, tmp_path, later) == noise(2 * MIB)[MIB:]


def test_a_storage_daemon_that_outlives_the_upgrade_learns_to_read_packs(release, tmp_path, pytestconfig):
    installed = tmp_path / "installed"
    installed.symlink_to(release)
    node = Node(tmp_path / "node", str(tmp_path / "store"), 64 * MIB)
    code = (
        "import asyncio, pathlib; from hostagent.storage.client import Storage; "
        f"asyncio.run(Storage.attach(pathlib.Path('node'), {str(tmp_path / 'store')!r}, None, 2**26))"
    )
    try:
        env = os.environ | {"PYTHONPATH": str(installed)}
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)
        keeper = node.pid_of("keeper")
        with node.create_disk(Stack(MIB), "sandbox").open("r+b", buffering=0) as disk:
            disk.write(b"before")
            os.fsync(disk.fileno())
            installed.unlink()
            installed.symlink_to(pytestconfig.rootpath)

            node.attach(disk_servers=2)

            drop_cache(disk.name)
            assert os.pread(disk.fileno(), 6, 0) == b"before"
            disk.write(b"after")
            assert node.open(node.seal_disk("sandbox"), "sealed").read_bytes()[:11] == b"beforeafter"
        stack = publish(open_store(str(tmp_path / "store")), tmp_path, noise(MIB))
        assert (node.open(stack, "reader").read_bytes(), node.pid_of("keeper")) == (noise(MIB), keeper)
    finally:
        node.close()
