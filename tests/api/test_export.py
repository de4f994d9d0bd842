"""A snapshot's archive, made in this process from the changes that a played node sends."""

import hashlib
import io
import json
import tarfile
import tempfile
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import pytest
from django.test import Client
from hypothesis import given
from hypothesis import strategies as st

from aenv_common.api.errors import ApiError
from aenv_common.protocol.messages import FILES_ONLY_ENV, Cause, Refusal
from sandboxes.exports import files, links, making, spool
from sandboxes.models import Sandbox, Snapshot, Team
from templates_app.builder.imaging import tars
from templates_app.builder.imaging.tree import Budget, Tree
from templates_app.builder.services import DESCRIPTION_FILE
from templates_app.builder.workshop import Workshop
from templates_app.errors import BuildError
from templates_app.models import Build, Template
from tests.api.support import refusal
from tests.support.examples import examples
from tests.templates.layers import file, folder, hard_link, member, symlink, tar

CAPABILITY = bytes.fromhex("0100000200200000" + "00" * 12)
ROOT = tar(
    file("bin/sh", b"shell", mode=0o755),
    file("etc/passwd", b"root:x:0:0::/root:\nuser:x:1000:1000::/home/ann:\n"),
    folder("home/ann", uid=1000),
    file("etc/token", b"deleted secret"),
    file("var/cache/old", b"replaced secret"),
    file("srv/kept", b"kept"),
)


@pytest.fixture
def rig(local, play_node, settings, tmp_path):
    settings.AENV_STORE_URL, settings.AENV_DATA_DIR = str(tmp_path / "store"), tmp_path
    workshop, node = Workshop(SimpleNamespace(check=lambda: None), tmp_path), play_node()
    root = workshop.join([workshop.convert_layer(io.BytesIO(ROOT))], None, {})
    build = Build.objects.create(template=Template.objects.create(name="t"), env={"PATH": "/bin", "MODE": "built"})
    env = {"PATH": "/bin", "MODE": "given", "TOKEN": "hunter2"}
    snapshot = node.snapshot(node.sandbox(build_id=build.id, env=env))
    Snapshot.objects.update(
        name="solved", tag="default", manifest=snapshot.manifest | {"root": msgspec.to_builtins(root)}
    )
    node.running.clear()

    def export(changes, **body):
        node.changes = changes
        answer = local.post("/snapshots/solved/export", body, "application/json")
        assert answer.status_code == 201, answer.content
        with tempfile.TemporaryFile() as out:
            left_out = making.export(links.order_in(answer.json()["url"].rpartition("/")[2]), out)
            out.seek(0)
            return Exported(out.read(), answer.json(), left_out)

    yield SimpleNamespace(export=export, node=node, snapshot=snapshot)
    assert not node.running
    assert not Sandbox.objects.filter(hidden=True).exclude(state="ended").exists()


class Exported:
    """Reads the archive both as an OCI layout and as `docker load` does, and checks that the two agree."""

    def __init__(self, raw, link, left_out):
        self.raw, self.link, self.left_out = raw, link, left_out
        with tarfile.open(fileobj=io.BytesIO(raw)) as archive:
            self._parts = {each.name: archive.extractfile(each).read() for each in archive if each.isreg()}
        assert json.loads(self._parts["oci-layout"]) == {"imageLayoutVersion": "1.0.0"}
        (listed,) = json.loads(self._parts["index.json"])["manifests"]
        manifest = json.loads(self._blob(listed))
        config, (layer,) = self._blob(manifest["config"]), map(self._blob, manifest["layers"])
        assert json.loads(config)["rootfs"]["diff_ids"] == [manifest["layers"][0]["digest"]]
        (saved,) = json.loads(self._parts["manifest.json"])
        assert [self._parts[name] for name in (saved["Config"], *saved["Layers"])] == [config, layer]
        assert saved["RepoTags"] == [listed["annotations"]["io.containerd.image.name"]] == [link["image"]]
        self.config = json.loads(config)["config"]
        with tarfile.open(fileobj=io.BytesIO(layer), encoding="utf-8") as tree:
            self.members = {each.name: each for each in tree}
            self.files = {each.name: tree.extractfile(each).read() for each in tree if each.isreg() or each.islnk()}

    def _blob(self, descriptor):
        content = self._parts["blobs/" + descriptor["digest"].replace(":", "/")]
        assert (f"sha256:{hashlib.sha256(content).hexdigest()}", len(content)) == (
            descriptor["digest"],
            descriptor["size"],
        )
        return content


def test_the_image_has_the_files_as_the_guest_left_them_and_nothing_that_it_deleted(rig):
    made = rig.export(
        tar(
            file(
                "bin/ping", b"p", mode=0o4755, uid=3_000_000, gid=7, mtime=5, xattrs={"security.capability": CAPABILITY}
            ),
            hard_link("bin/pong", "bin/ping"),
            symlink("bin/bash", "/.aenv/bin/bash"),
            file("etc/.wh.token"),
            file("var/cache/.wh..wh..opq"),
            file("var/cache/caf\udce9", bytes(300_000) + b"end" + bytes(300_000), mtime=5),
            symlink("var/link", "../nowhere"),
            member("var/pipe", tarfile.FIFOTYPE),
        )
    )
    assert made.files.keys() == {"bin/sh", "bin/ping", "bin/pong", "etc/passwd", "srv/kept", "var/cache/caf\udce9"}
    assert made.files["var/cache/caf\udce9"] == bytes(300_000) + b"end" + bytes(300_000)
    assert b"secret" not in made.raw
    ping, pong, link, pipe = (made.members[name] for name in ("bin/ping", "bin/pong", "var/link", "var/pipe"))
    assert (ping.mode, ping.uid, ping.gid, ping.mtime, made.members["home/ann"].uid) == (0o4755, 3_000_000, 7, 5, 1000)
    assert ping.pax_headers["SCHILY.xattr.security.capability"].encode(errors="surrogateescape") == CAPABILITY
    assert (pong.islnk(), link.linkname, pipe.isfifo(), "bin/bash" in made.members) == (True, "../nowhere", True, False)
    assert [made.config[key] for key in ("User", "WorkingDir", "Cmd")] == ["user", "/home/ann", ["/bin/sh"]]
    assert (made.link["image"], made.left_out) == ("localhost/solved:latest", (0, False))


def test_the_hidden_sandbox_boots_afresh_with_no_network_and_none_of_its_variables(rig):
    rig.export(tar())
    (start,) = rig.node.starts.values()
    assert (start.source.memory, start.network.deny_cidrs) == (False, ("0.0.0.0/0",))
    assert start.identity.env == FILES_ONLY_ENV


def test_a_sandboxs_own_variables_are_included_only_on_request(rig, local):
    made = rig.export(tar())
    assert (sorted(made.config["Env"]), made.link["leftOutEnv"]) == (["MODE=built", "PATH=/bin"], ["MODE", "TOKEN"])
    assert b"hunter2" not in made.raw
    made = rig.export(tar(), keepEnv=["MODE"])
    assert (sorted(made.config["Env"]), made.link["leftOutEnv"]) == (["MODE=given", "PATH=/bin"], ["TOKEN"])
    assert "'TYPO'" in refusal(local.post("/snapshots/solved/export", {"keepEnv": ["TYPO"]}, "application/json"), 400)
    Template.objects.all().delete()
    assert rig.export(tar()).config["Env"] == ["PATH=/bin"]


def test_a_file_that_is_named_like_a_deletion_is_left_out_and_deletes_nothing(rig):
    lookalikes = [file(f"srv/{name}", b"x", mtime=5) for name in (".wh.kept", ".wh..wh..opq", ".wh.folder/inside")]
    made = rig.export(tar(*lookalikes, hard_link("srv/twin", "srv/.wh.kept")))
    assert {name: content for name, content in made.files.items() if "srv" in name} == {
        "srv/kept": b"kept",
        "srv/twin": b"x",
    }
    assert made.left_out.for_names == 3


def test_writes_to_mounts_are_left_out_and_so_is_dockers_data_with_a_word(rig):
    written = file(".aenv/disk/mounts/0/upper/mine", b"mounted secret", mtime=5)
    made = rig.export(tar(symlink(".aenv", "/srv"), written, file(making.DOCKER_NOTICE, b"gone", mtime=5)))
    assert b"mounted secret" not in made.raw
    assert made.left_out == (0, True)


def test_a_compose_stack_is_refused_before_anything_boots(rig, tmp_path):
    workshop = Workshop(SimpleNamespace(check=lambda: None), tmp_path)
    root = workshop.join([workshop.convert_layer(io.BytesIO(tar(file(DESCRIPTION_FILE, b"{}"))))], None, {})
    Snapshot.objects.update(manifest=rig.snapshot.manifest | {"root": msgspec.to_builtins(root)})
    with pytest.raises(ApiError, match="Compose stack"):
        rig.export(tar())
    assert not rig.node.starts


def test_a_hostile_tar_gives_an_image_whose_paths_lead_through_no_link(rig):
    made = rig.export(
        tar(
            symlink("out", "../../../srv"),
            file("out/planted", b"x", xattrs={"trusted.overlay.redirect": b"/etc"}),
            file("/absolute", b"x"),
            file("etc/passwd", b"user:x:1:1::/\xff\0/../..:\n"),
        )
    )
    assert made.files.keys() >= {"srv/planted", "absolute"} and "out/planted" not in made.members
    assert (made.members["srv/planted"].pax_headers, made.config["WorkingDir"]) == ({}, "/")


def header_of(name, size):
    header = tarfile.TarInfo(name)
    header.size = size
    return header.tobuf(tarfile.PAX_FORMAT)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (b"", "damaged"),
        (tar(file("a", b"x"), file("b", b"y"))[:1024], "no end"),
        (tar(file("a", b"x" * 9000))[:5000], "damaged"),
        (tar(file("a", b"x"))[:1024] + b"junk" * 1000, "damaged"),
        (tar(file("n" * (3 << 20))), "too long"),
        (header_of("var/holes", 1 << 40), "'var/holes'"),
        (tar(file("../above")), "outside its root"),
        (tar(hard_link("shadow", "/etc/shadow")), "not a file in the archive"),
        (tar(file("d/" * 300 + "f")), "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_changes_that_are_cut_short_or_that_no_image_can_hold_are_refused(rig, changes, said):
    with pytest.raises(ApiError, match=said) as raised:
        rig.export(changes)
    assert raised.value.status == 422


def test_a_nodes_refusal_is_passed_on(rig):
    rig.node.staged["PUT /sandboxes"] = Refusal(Cause.SHORT_OF_MEMORY, "No room.")
    with pytest.raises(ApiError, match="No room") as raised:
        rig.export(tar())
    assert raised.value.status == 503


def test_a_link_is_for_the_snapshots_team_and_cannot_be_altered_or_kept(rig, monkeypatch):
    stranger = Client(headers={"X-API-Key": Team.objects.create(name="other").issue_key("test")})
    refusal(stranger.post(f"/snapshots/{rig.snapshot.id}/export", {}, "application/json"), 404)
    token = rig.export(tar()).link["url"].rpartition("/")[2]
    with pytest.raises(ApiError, match="not valid"):
        links.order_in(token[1:])
    monkeypatch.setattr(links, "LIFETIME", -links.LIFETIME)
    with pytest.raises(ApiError, match="minutes old"):
        links.order_in(token)


SAMPLE = tar(folder("a"), file("a/" + "n" * 150, b"x" * 600), hard_link("b", "a/" + "n" * 150), symlink("c", "a"))[
    :7680
]


@examples(500)
@given(st.lists(st.tuples(st.integers(0, len(SAMPLE) - 1), st.integers(0, 255)), max_size=3), st.integers(1, 9000))
def test_a_damaged_tar_is_read_or_refused_in_pieces_of_any_size(damage, piece_bytes):
    changed = bytearray(SAMPLE)
    for place, value in damage:
        changed[place] = value
    pieces = (bytes(changed[start : start + piece_bytes]) for start in range(0, len(changed), piece_bytes))
    with tempfile.TemporaryFile() as copy, suppress(*([BuildError] if damage else [])):
        spool.receive_layer(pieces, copy, 1 << 20)
        assert spool.path_of(copy).read_bytes() == changed
        files.apply_changes(Tree(Budget()), tars.read_entries(spool.path_of(copy), Budget()))
