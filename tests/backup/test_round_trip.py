"""Real sandboxes come back from a backup with their processes."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from e2b import Sandbox

import hostagent
from tests.backup.support import index_of
from tests.cluster.services import Postgres
from tests.launcher.forked import aenv
from tests.storage import seaweed
from tests.support.counter import add, output, start_counter
from tests.templates.images import Build
from tests.templates.layers import file, tar

pytestmark = pytest.mark.slow

NEW_TOOL = "/.aenv/lib/python3/dist-packages/guest/of_a_later_release.py"
TOOLS_OF_PAUSES = """
from sandboxes.models import Snapshot
for snapshot in Snapshot.objects.filter(kind="pause", status="ready"):
    print(*snapshot.capture.parts["tools.erofs"].layers)
"""


def counting(count, **options):
    sandbox = Sandbox.create(**options)
    pid = start_counter(sandbox)
    add(sandbox, count)
    return sandbox, pid


@pytest.fixture(scope="module")
def original(start_module_instance):
    """A stopped installation, with a backup taken while it ran and another after Ctrl-C."""
    instance = start_module_instance()
    with instance.client() as api:
        layer = Build(api)
        layer.start(fromFiles=layer.upload(tar(file("tool", b"mounted")))).succeed()
        running, running_pid = counting(10, metadata={"aenv.mounts": f"/opt/kit={layer.name}"})
        # Now only the captures lead the backup to it.
        api.delete(f"/templates/{layer.name}").raise_for_status()
    running.create_snapshot(name="ten")
    add(running, 5)
    checked, checked_pid = counting(30, metadata={"aenv.checkpoint_every_s": "3600"})
    # A pause stays on as its checkpoint.
    checked.pause()
    checked.connect()
    paused, paused_pid = counting(20, metadata={"run": "né 1"})
    # So lately that it cannot have reached the store by itself.
    paused.pause()
    live, stopped = instance.home / "live", instance.home / "stopped"
    said = aenv("backup", live, "--data-dir", instance.data_dir)
    assert "1 paused sandbox and 1 snapshot" in said
    assert "run with no checkpoint: 1" in said
    assert add(running, 0) == (running_pid, 15)
    checked.kill()

    assert instance.stop() == 0
    shutil.copytree(live, stopped, copy_function=lambda source, target: Path(target).hardlink_to(source))
    assert "2 paused sandboxes and 1 snapshot" in aenv("backup", stopped, "--data-dir", instance.data_dir)
    return SimpleNamespace(**locals())


def restored(start_instance, backup, env):
    instance = start_instance(env=env, wait=False)
    instance.said = aenv("restore", backup, "--data-dir", instance.data_dir, env=instance.env)
    instance.start().point_sdk_here()
    return instance


def test_a_stopped_machine_moves_to_a_release_with_other_tools(original, start_instance, tmp_path):
    release = tmp_path / "hostagent"
    shutil.copytree(Path(hostagent.__file__).parent, release)
    (release / "guest" / Path(NEW_TOOL).name).write_text("")
    search_path = f"{tmp_path}:{Path(hostagent.__file__).parents[1]}"

    moved = restored(start_instance, original.stopped, {"PYTHONPATH": search_path})

    assert moved.api_key == original.instance.api_key
    assert "Resumed 1 sandbox" in moved.output
    (old_tools,) = moved.python(TOOLS_OF_PAUSES).split()
    assert Sandbox.connect(original.running.sandbox_id).files.read("/opt/kit/tool") == "mounted"
    for sandbox, expected in (
        (Sandbox.connect(original.running.sandbox_id), (original.running_pid, 16)),
        (Sandbox.connect(original.paused.sandbox_id), (original.paused_pid, 21)),
        (Sandbox.create("ten"), (original.running_pid, 11)),
    ):
        assert add(sandbox, 1) == expected
        assert output(sandbox, f"test -e {NEW_TOOL} || echo old") == "old"
        sandbox.kill()
    fresh = Sandbox.create()
    assert output(fresh, f"test -e {NEW_TOOL} && echo new") == "new"
    fresh.pause()
    (new_tools,) = moved.python(TOOLS_OF_PAUSES).split()
    assert new_tools != old_tools


@pytest.mark.soak
def test_a_running_machine_moves_to_postgresql_and_s3_and_is_backed_up_there(original, start_instance, tmp_path):
    s3 = seaweed.Seaweed(tmp_path)
    s3.start()
    try:
        with Postgres() as postgres:
            env = {**seaweed.ENVIRONMENT, "AENV_DATABASE_URL": postgres.new_database(), "AENV_STORE_URL": s3.url("a")}
            moved = restored(start_instance, original.live, env)

            states = {each.sandbox_id: each.state for each in Sandbox.list().next_items()}
            assert states == dict.fromkeys([original.paused.sandbox_id, original.checked.sandbox_id], "paused")
            with Sandbox.connect(original.checked.sandbox_id) as recovered:
                assert add(recovered, 1) == (original.checked_pid, 31)
            with moved.client() as api:
                assert "It was running" in api.get(f"/sandboxes/{original.running.sandbox_id}").json()["message"]
            paused = Sandbox.connect(original.paused.sandbox_id)
            assert paused.get_info().metadata == {"run": "né 1"}
            assert add(paused, 1) == (original.paused_pid, 21)
            paused.pause()
            with Sandbox.create("ten") as child:
                assert add(child, 1) == (original.running_pid, 11)

            before = set(index_of(original.live)["layers"])
            said = aenv("backup", original.live, "--data-dir", moved.data_dir, env=moved.env)
            assert "1 paused sandbox and 1 snapshot" in said
            after = set(index_of(original.live)["layers"])
            assert after - before and before - after and before & after
            aenv("restore", "--check", original.live)
            assert moved.stop() == 0
    finally:
        s3.stop()
