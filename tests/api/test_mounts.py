"""The metadata key `aenv.mounts`: what it accepts, what a node is told, and what keeps the layers."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_common.protocol.messages import Boot, Mount, Restore, Stack
from sandboxes import snapshots
from sandboxes.lifecycle import mounting, warmup
from sandboxes.models import Kind, Sandbox, Snapshot, Team
from templates_app import builds, catalogue, images, queues
from templates_app.models import Build, Status, Template
from tests.api.support import refusal
from tests.support.examples import examples


def build(name, layer=None, team="local", tag="default", public=False, **fields):
    team = Team.objects.get_or_create(name=team)[0]
    template, _ = Template.objects.get_or_create(team=team, name=name, public=public)
    root = {"size": 1, "layers": [layer or name]}
    made = Build.objects.create(template=template, status=Status.READY, root=root, **fields)
    catalogue.assign_tags(made, [tag])
    return made


@pytest.fixture
def node(play_node):
    build("app")
    build("kit")
    return play_node()


def create(local, mounts, template="app"):
    body = {"templateID": template, "metadata": {} if mounts is None else {"aenv.mounts": mounts}}
    return local.post("/v2/sandboxes", body, "application/json")


def started(answer):
    assert answer.status_code == 201, answer.content
    return answer.json()["sandboxID"]


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (" //opt/./kit/ = kit ,\r\n", ("/opt/kit", "kit", False)),
        ("/a=b=kit:v2:RW", ("/a=b", "kit:v2", True)),
        ("/usr/local/kit=kit:rw:ro", ("/usr/local/kit", "kit:rw", False)),
        ("/etcetera=rw", ("/etcetera", "rw", False)),
        ("/tmp/x=docker://host:5000/app:rw", ("/tmp/x", "docker://host:5000/app", True)),
        ("/x=docker://app:1-rw@sha256:00", ("/x", "docker://app:1-rw@sha256:00", False)),
    ],
)
def test_only_a_last_ro_or_rw_is_a_mode(text, meant):
    assert mounting.parse(text) == (mounting.Wanted(*meant),)


@examples(1000)
@given(
    st.lists(st.sampled_from([*"/=:,. \0é", "..", "rw", "etc", "opt", "/a=b", "/opt/c=d"]), max_size=12).map("".join)
)
def test_whatever_is_accepted_is_a_plain_path_outside_the_system(text):
    try:
        mounts = mounting.parse(text)
    except ValueError:
        return
    for mount in mounts:
        top, *names = mount.path.split("/")
        assert not top and names[0] != "etc" and not {"", ".", ".."} & set(names) and "\0" not in mount.path


def test_bad_mounts_are_refused_by_name_and_nothing_starts(local, node):
    foreign = build("secret", team="other")
    build("stack", services=["main", "db"])
    snapshot = node.snapshot(node.sandbox())
    for mounts, status, words in [
        *((f"{path}=kit", 400, f"'{path}' is a system path") for path in ("/", "/usr", "/etc/x", "/.aenv", "/tmp")),
        ("//proc//1/=kit", 400, "'/proc/1' is a system path"),
        ("data=kit", 400, "'data' must be an absolute path"),
        ("/opt/../etc=kit", 400, "without '..'"),
        (f"/{'é' * 128}=kit", 400, "longer than 255 bytes"),
        *((text, 400, "is not PATH=SOURCE") for text in ("kit:/data", "/data=", "/data=:rw", "/a\nb=kit")),
        ("/a=kit,/a/=app", 400, "'/a' is given twice"),
        ("/a/b=kit,/a-b=kit,/a=app", 400, "'/a/b' is inside the mount at '/a'"),
        (",".join(f"/{name}=kit" for name in "abcde"), 400, "at most 4 mounts"),
        ("/a=docker://python,/b=kit:rx", 404, "'kit:rx' cannot be mounted at '/b'"),
        ("/a=secret", 404, "'secret' cannot be mounted"),
        (f"/a={foreign.template_id}", 404, f"'{foreign.template_id}' cannot be mounted"),
        (f"/a=kit:{foreign.id}", 404, "has no tag or build"),
        (f"/a={snapshot.id}", 400, "It is a snapshot"),
        ("/a=stack", 400, "'stack' is a Compose stack"),
    ]:
        assert words in refusal(create(local, mounts), status), mounts
    assert (node.starts, Sandbox.objects.count(), queues.under_way().count()) == ({}, 1, 0)


def test_one_warm_up_serves_every_combination_and_each_is_pinned_to_its_build(local, node, monkeypatch):
    monkeypatch.setattr(warmup, "COLD_STARTS", 1)
    shared = build("shared", team="other", public=True)
    cold = started(create(local, f"/a=kit,/b={shared.template_id}:rw"))
    newer = build("kit", "newer")
    warm, plain = started(create(local, "/a=kit")), started(create(local, ""))
    assert [(type(node.starts[each].source), node.starts[each].mounts) for each in (cold, warm, plain)] == [
        (Boot, (Mount("/a", Stack(1, ("kit",))), Mount("/b", Stack(1, ("shared",)), writable=True))),
        (Restore, (Mount("/a", Stack(1, ("newer",))),)),
        (Restore, ()),
    ]
    assert Snapshot.objects.get(kind=Kind.WARM_UP).mounts == []
    shown = {"path": "/a", "source": "kit", "writable": False, "templateID": newer.template_id}
    assert local.get(f"/sandboxes/{warm}").json()["mounts"] == [shown | {"buildID": str(newer.id)}]
    assert local.get(f"/sandboxes/{cold}").json()["mounts"][0]["buildID"] != str(newer.id)


def test_a_snapshot_brings_its_own_mounts_and_takes_no_others(local, node):
    parent = started(create(local, "/a=kit:rw,/b=kit"))
    snapshot = local.post(f"/sandboxes/{parent}/snapshots", {}, "application/json").json()["snapshotID"]
    local.delete("/templates/kit")
    for same in (None, "/b/=kit:ro,/a=kit:rw"):
        copy = started(create(local, same, snapshot))
        assert node.starts[copy].mounts == ()
        assert [each["path"] for each in local.get(f"/sandboxes/{copy}").json()["mounts"]] == ["/a", "/b"]
    for other in ("", "/a=kit,/b=kit", "/a=kit:rw,/b=kit,/c=app"):
        assert "the snapshot's mounts ('/a=kit:rw,/b=kit')" in refusal(create(local, other, snapshot), 400)


def test_a_capture_keeps_its_mounts_layers_from_collection(node):
    capture = node.snapshot(node.sandbox()).capture
    with_mount = msgspec.structs.replace(capture, mounts=(Mount("/a", Stack(1, ("mounted",))),))
    Snapshot.objects.update(manifest=msgspec.to_builtins(with_mount))
    assert snapshots.referenced_layers() == {"mounted"}


def test_a_mounted_image_is_converted_first_and_counts_as_used(local, node, monkeypatch):
    monkeypatch.setattr(images, "WAIT_S", 0)
    monkeypatch.setattr(queues, "wake_workers", lambda: None)
    answer = create(local, "/a=docker://python:rw,/b=docker://python")
    assert "python:latest is still being converted" in refusal(answer, 503)
    converting = queues.under_way().get()
    builds.end(queues.under_way(), Status.READY, root={"size": 1, "layers": ["python"]})
    catalogue.assign_tags(converting, ["default"])
    sandbox_id = started(create(local, "/a=docker://python:rw"))
    assert node.starts[sandbox_id].mounts == (Mount("/a", Stack(1, ("python",)), writable=True),)
    assert Template.objects.get(id=converting.template_id).last_spawned_at


def test_a_node_that_passes_over_mounts_keeps_no_sandbox(local, node):
    node.knows_mounts = False
    assert "a release without mounts" in refusal(create(local, "/a=kit"), 503)
    assert node.starts and not node.running
