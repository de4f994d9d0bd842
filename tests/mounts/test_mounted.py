"""Mounts in real sandboxes."""

import os
import secrets
import tarfile

import pytest
from e2b import Sandbox

from tests.cli.support import Cli
from tests.support.counter import output
from tests.support.node import NodeHost
from tests.support.waiting import wait_until
from tests.templates.images import Build, Image
from tests.templates.layers import file, tar
from tests.templates.registries import run_registry

CHANGE = """
cd /data && echo changed >> notes && rm gone && rm -r old && mkdir old && echo new > old/new && ln old/new twin
ln -s old/new pointer && chmod 700 old
"""
LOOK = "cd /data; cat notes twin pointer /opt/kit/notes; echo * old/*; stat -c '%a %U' old ."
CHANGED = "first changed new new first link notes old pointer run twin old/new 700 user 750 user"
TRY_TO_WRITE = """
box=/.aenv/bin/busybox
$box mount -o remount,rw /opt/kit 2>&-
$box mount -o remount,bind,rw /opt/kit 2>&-
cd /opt/kit; (echo x >> notes; echo x > new; rm gone; chmod 0 run) 2>&1 | grep -c 'Read-only file system'
"""


@pytest.fixture(scope="module")
def aenv(instance, tmp_path_factory):
    return Cli(tmp_path_factory.mktemp("home"), instance.connection.environment())


@pytest.fixture
def layer(aenv):
    name = f"layer-{secrets.token_hex(4)}"
    (folder := aenv.home / name).mkdir(0o750)
    (folder / "old").mkdir()
    for path, text in {"notes": "first\n", "gone": "", "old/inner": "", "run": "#!/bin/sh\necho ran\n"}.items():
        (folder / path).write_text(text)
    (folder / "run").chmod(0o755)
    (folder / "link").symlink_to("notes")
    os.utime(folder / "run", (1_000_000, 1_000_000))
    aenv("layer", "create", name, folder)
    return name


def create(instance, template="base", mounts=None):
    metadata = {"aenv.mounts": mounts} if mounts else None
    return Sandbox.create(template, metadata=metadata, timeout=300 * instance.scale, **instance.sdk_options)


def words(sandbox, command, **options):
    return " ".join(output(sandbox, command, **options).split())


def snapshot_of(api, sandbox, **options):
    return api.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json=options).raise_for_status().json()["snapshotID"]


@pytest.mark.also_on_firecracker
def test_mounts_and_their_private_writes_follow_a_fork_and_a_boot_from_disk(instance, api, layer):
    with create(instance, mounts=f"/opt/kit={layer},/data={layer}:rw,/mnt/a={layer}:ro,/mnt/b=base") as parent:
        first_look = "/opt/kit/run; cat /mnt/a/link; stat -c %Y /data/run; ls -d /mnt/b/usr"
        assert words(parent, first_look + CHANGE) == "ran first 1000000 /mnt/b/usr"
        api.delete(f"/templates/{layer}").raise_for_status()
        with parent.fork(timeout=300 * instance.scale)[0] as child:
            assert words(child, f"{LOOK}; echo mine > mine\n{TRY_TO_WRITE}", user="root") == f"{CHANGED} 4"
        api.post(f"/sandboxes/{parent.sandbox_id}/pause", json={"memory": False}).raise_for_status()
        parent.connect(timeout=300 * instance.scale)
        assert words(parent, LOOK) == CHANGED


def test_mounts_follow_a_snapshot_a_rollback_and_a_pause_and_can_be_committed(instance, api, aenv, layer):
    sandbox_id = aenv("start", "-d", "--mount", f"/opt/kit={layer}", "--mount", f"/data={layer}:rw").strip()
    with Sandbox.connect(sandbox_id, **instance.sdk_options) as sandbox:
        sandbox.commands.run(CHANGE)
        # A restore must find these open files again.
        sandbox.commands.run("exec 3</opt/kit/notes 4</data/run; sleep 600", background=True).disconnect()
        snapshot = snapshot_of(api, sandbox)
        sandbox.commands.run("rm -r /data/*")
        aenv("rollback", sandbox_id)
        sandbox.pause()
        sandbox.connect()
        assert words(sandbox, LOOK) == CHANGED
        shown = [(each["path"], each["writable"]) for each in aenv.json("inspect", sandbox_id)["mounts"]]
        assert shown == [("/opt/kit", False), ("/data", True)]
        aenv("layer", "commit", sandbox_id, "/data", f"{layer}:v2")
        for path, complaint in {"/none": "does not exist", "/data/notes": "not a folder", "/": "system folder"}.items():
            assert complaint in aenv.error("layer", "commit", sandbox_id, path, "unmade")
    with create(instance, mounts=f"/data={layer}:v2,/opt/kit={layer}") as committed:
        assert words(committed, f"{LOOK}; stat -c %h twin") == f"{CHANGED} 2"
    with create(instance, snapshot) as copy:
        # So many zeros make the node take the files without the daemon.
        copy.commands.run("truncate -s 64M /data/.sparse")
        api.post(f"/sandboxes/{copy.sandbox_id}/pause", json={"memory": False}).raise_for_status()
        copy.connect()
        assert words(copy, f"{LOOK}; stat -c %s .sparse") == f"{CHANGED} {64 << 20}"
    api.delete(f"/templates/{snapshot}").raise_for_status()


def test_a_path_that_the_image_makes_unfit_is_refused_and_leaves_nothing(instance, api):
    label = secrets.token_hex(4)
    metadata = {"aenv.mounts": "/var/lock/kit=base", "test": label}
    answer = api.post("/v2/sandboxes", json={"templateID": "base", "metadata": metadata})
    assert answer.status_code == 400
    assert "'/var/lock/kit': it leads to '/run/lock/kit', which overlaps the system path" in answer.json()["message"]
    assert api.get("/v2/sandboxes", params={"metadata": f"test={label}"}).json() == []


@pytest.mark.soak
def test_mounts_outlast_the_host_agent_a_hibernation_and_a_blocked_path(start_instance):
    instance = start_instance(env={"AENV_POOL_IDLE_S": "2"})
    node = NodeHost(instance)
    create(instance).kill()
    before = node.resources()
    metadata = {"aenv.mounts": "/opt/kit=base,/data=base:rw", "aenv.hibernate_after_s": "3"}
    with instance.client() as api, Sandbox.create(metadata=metadata, **instance.sdk_options) as sandbox:
        path = f"/sandboxes/{sandbox.sandbox_id}"
        sandbox.commands.run("echo mine > /data/tmp/mine")
        node.kill_agent()
        wait_until(lambda: api.get(f"{path}/condition").json().get("hibernatedSeconds") is not None, 60, "hibernation")
        assert words(sandbox, "cat /data/tmp/mine; ls -d /opt/kit/usr") == "mine /opt/kit/usr"
        sandbox.commands.run("umount /opt/kit && rmdir /opt/kit && ln -s /etc /opt/kit", user="root")
        api.post(f"{path}/pause", json={"memory": False}).raise_for_status()
        sandbox.connect()
        assert words(sandbox, "cat /data/tmp/mine; ls /etc/passwd") == "mine /etc/passwd"
        wait_until(lambda: "Could not mount at '/opt/kit' again" in api.get(f"/v2{path}/logs").text, 60, "the log")
    node.wait_until_back_to(before)


@pytest.mark.soak
def test_an_export_has_nothing_of_a_mount_and_the_bare_runtime_restores_one(instance, api, aenv, layer):
    with create(instance, mounts=f"/data={layer}:rw") as sandbox:
        sandbox.commands.run(f"{CHANGE}\necho mine > ~/mine")
        snapshot = snapshot_of(api, sandbox)
    with NodeHost(instance).agent() as agent:
        capture = agent.get(f"/captures/{snapshot.partition(':')[0]}").json()["capture"]
        assert agent.post("/floor", json={"capture": capture}).raise_for_status().json()["times_ms"]["start"]
    aenv("snapshot", "export", snapshot, "image.tar", "--force")
    with tarfile.open(aenv.home / "image.tar") as archive:
        largest = max(archive, key=lambda member: member.size)
        with tarfile.open(fileobj=archive.extractfile(largest)) as image:
            names = [name for name in image.getnames() if name.startswith(("data", ".aenv", "home/user/mine"))]
    assert names == ["data", "home/user/mine"]
    api.delete(f"/templates/{snapshot}").raise_for_status()


@pytest.mark.soak
def test_a_first_boot_mounts_an_image_whose_writes_count_against_the_disk(instance, api, tmp_path):
    name = Build(api).start(fromTemplate="base").succeed().name
    with run_registry(tmp_path) as registry:
        registry.push("kit:v1", Image(tar(file("hello", b"from an image"))))
        sandbox = create(instance, name, f"/data=docker://{registry.address}/kit:v1:rw")
    with sandbox:
        used_kib = "df --output=used / | tail -1"
        before_kib = int(output(sandbox, used_kib))
        assert (
            output(sandbox, "cat /data/hello; head -c 8M /dev/zero > /data/new; sync", user="root") == "from an image"
        )
        assert int(output(sandbox, used_kib)) >= before_kib + 8000
