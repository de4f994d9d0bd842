"""What a backup holds and what a restore refuses, on an installation of a few rows and small layers."""

import hashlib
import json
import os
import random
import shutil
import sqlite3
import subprocess
from contextlib import closing

import msgspec
import pytest
import zstandard

from aenv_common.store.collect import collect
from aenv_common.store.joining import Run, StoredFile, publish_joined
from aenv_common.store.objects import open_store
from aenv_common.store.publish import publish_file
from tests.backup.support import index_of, stored
from tests.cluster.services import Postgres, query
from tests.launcher.forked import aenv, in_django
from tests.storage.support import MIB, data_bytes, fetch, noise, publish, publish_version_1
from tests.support.instance import AENV, empty_database, plain_environment

pytestmark = pytest.mark.slow

ROWS = """
from datetime import date, timedelta
from django.contrib.auth.models import User
from django.utils import timezone
from sandboxes.teams.bootstrap import ensure_first_key
from django.conf import settings
from sandboxes.models import *
from sandboxes.models.usage import Sample, StoredPriceList

ensure_first_key(settings.AENV_DATA_DIR / "api_key", print)
User.objects.create(username="ada")
Sample.objects.create(node_id="n", body=bytes(range(256)))
StoredPriceList.objects.create(date=date(2026, 1, 2), document={"a": [1, 2.5, None, "é\\n"], "b": "text"})
node = Node.objects.create(name="far", url="http://127.0.0.1:9", heard_at=timezone.now() - timedelta(hours=1))
Sandbox.objects.create(
    id="ended", team=Team.objects.get(), node=node, state="ended", end_at=timezone.now(), cpu_count=1, memory_mib=128,
    disk_mib=1, paused_retention=timedelta(days=3, microseconds=7), start_ms=1 / 3, last_logs=["a\\0b"],
)
"""
UNSTORED_PAUSE = """
import msgspec
from aenv_common.protocol.messages import *
from sandboxes.models import *

ended = Sandbox.objects.get()
capture = Capture(
    id="pause", runtime="gvisor", machine=ended.machine, root=Stack(1, ("0" * 32,)), has_memory=False, files={},
    parts={}, cpu_features=(), added_bytes=1,
)
pause = Snapshot.objects.create(
    kind="pause", status="ready", sandbox=ended, node=ended.node, manifest=msgspec.to_builtins(capture), **ended.shape()
)
Sandbox.objects.update(state="paused", pause_snapshot=pause)
"""


class Site:
    def __init__(self, path):
        self.path = path
        self.store = open_store(str(path / "store"))

    def sql(self, statement, *parameters):
        with closing(sqlite3.connect(self.path / "db.sqlite3")) as database, database:
            return database.execute(statement, parameters).fetchall()

    def upload(self, name):
        """A layer that the database refers to."""
        (self.path.parent / name).write_bytes(random.Random(name).randbytes(500_000))
        return self.refer_to(publish_file(self.store, self.path.parent / name), name)

    def refer_to(self, stack, name):
        self.sql(
            "INSERT INTO templates_app_upload (team_id, hash, content, used_at)"
            " SELECT id, ?, ?, '2026-01-01 00:00:00' FROM sandboxes_team",
            name,
            msgspec.json.encode(stack).decode(),
        )
        return stack.layers[0]

    def forget(self, name):
        self.sql("DELETE FROM templates_app_upload WHERE hash = ?", name)

    def back_up(self, into, **options):
        return aenv("backup", into, "--data-dir", self.path, **options)


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    path = tmp_path_factory.mktemp("migrated")
    shutil.copy(empty_database(), path)
    in_django(path, ROWS)
    return path


@pytest.fixture
def site(migrated, tmp_path):
    return Site(shutil.copytree(migrated, tmp_path / "data"))


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


def tables_of(backup):
    tables = {}
    with zstandard.open(next(backup.glob("database-*")), "rt") as file:
        for entry in map(json.loads, file):
            if isinstance(entry, dict):
                columns, rows = entry["columns"], tables.setdefault(entry["table"], [])
            else:
                rows.append(dict(zip(columns, entry, strict=True)))
    return {table: sorted(rows, key=lambda row: str(next(iter(row.values())))) for table, rows in tables.items()}


def seal(backup, index):
    body = json.dumps(index)
    (backup / "backup.json").write_text(f'{{"sha256":"{hashlib.sha256(body.encode()).hexdigest()}","index":{body}}}')


def test_a_later_backup_adds_what_is_new_and_drops_what_nothing_refers_to(site, backup):
    kept, _ = site.upload("kept"), site.upload("dropped")
    site.back_up(backup)
    inodes = {path: path.stat().st_ino for path in (backup / "store").glob("*/*")}
    site.forget("dropped")
    added = site.upload("added")

    site.back_up(backup)

    collect(site.store, lambda: {kept, added}, grace_s=0)
    assert stored(backup, "layers") == {kept, added}
    assert stored(backup, "packs") == stored(site.path, "packs")
    assert {inode == path.stat().st_ino for path, inode in inodes.items() if path.exists()} == {True}
    assert len(list(backup.glob("database*"))) == 1
    assert {path.stat().st_mode & 0o077 for path in (backup, *backup.glob("*.json*"))} == {0}


def test_parts_of_packs_and_chunks_of_version_1_are_backed_up_and_restored(site, backup, tmp_path):
    packed = StoredFile(site.store, publish(site.store, tmp_path, noise(6 * MIB)))
    loose = StoredFile(site.store, publish_version_1(site.store, tmp_path, noise(MIB, 1)))
    site.refer_to(first := publish_joined(site.store, [Run(packed, 4 * MIB, 5 * MIB), Run(loose, 0, MIB)]), "first")
    site.back_up(backup)
    assert data_bytes(open_store(str(backup / "store"))) < 3 * MIB
    # The next backup needs other chunks of the same pack, and goes into a folder that an earlier release marked.
    site.refer_to(second := publish_joined(site.store, [Run(packed, MIB, 2 * MIB)]), "second")
    collect(site.store, lambda: {*first.layers, *second.layers}, grace_s=0)
    (backup / "aenv-backup").write_text("1\n")
    site.back_up(backup)
    assert (backup / "aenv-backup").read_text() == "2\n"

    aenv("restore", backup, "--data-dir", tmp_path / "new")

    restored = Site(tmp_path / "new").store
    collect(restored, lambda: {*first.layers, *second.layers}, grace_s=0)
    assert fetch(restored, tmp_path, first) == noise(6 * MIB)[4 * MIB : 5 * MIB] + noise(MIB, 1)
    assert fetch(restored, tmp_path, second) == noise(6 * MIB)[MIB : 2 * MIB]
    before = data_bytes(restored)
    publish(restored, tmp_path, noise(MIB, 1) + b"more")
    assert data_bytes(restored) < before + MIB / 2


def test_it_holds_up_no_writer_and_starts_over_if_collection_takes_what_it_wanted(site, backup):
    kept, doomed = site.upload("kept"), site.upload("doomed")
    manifest = site.path / "store" / "layers" / doomed
    content = manifest.read_bytes()
    manifest.unlink()
    os.mkfifo(manifest)
    argv = [*AENV, "backup", backup, "--data-dir", site.path]
    # Opening returns once the backup, which has dumped the database by then, asks for this manifest.
    with subprocess.Popen(argv, env=plain_environment()) as running, manifest.open("wb") as stalled:
        assert "Another backup or restore" in site.back_up(backup, status=1)
        site.forget("doomed")
        manifest.unlink()
        assert collect(site.store, lambda: {kept}, grace_s=0).deleted_chunks
        stalled.write(content)

    assert running.returncode == 0
    assert index_of(backup)["layers"] == [kept]
    assert [row["hash"] for row in tables_of(backup)["templates_app_upload"]] == ["kept"]


def test_what_it_could_not_get_is_named_and_the_rest_is_restored(site, backup, tmp_path):
    site.upload("spoilt")
    chunk = min(stored(site.path, "packs"))
    (site.path / "store" / "packs" / chunk).write_bytes(b"rot")
    sound = site.upload("sound")
    in_django(site.path, UNSTORED_PAUSE)

    said = site.back_up(backup, status=1)

    assert chunk in said
    assert "Sandbox ended: It has not reached the object store from node 'far'" in said
    assert stored(backup, "layers") == {sound}
    assert "have ended: 1" in aenv("restore", backup, "--data-dir", tmp_path / "new")
    ((state, detail),) = Site(tmp_path / "new").sql("SELECT state, end_detail FROM sandboxes_sandbox")
    assert state == "ended" and "saved state was missing" in detail


def test_every_value_survives_postgresql_but_what_would_reach_the_old_nodes(site, backup, tmp_path):
    site.upload("files")
    site.back_up(backup)
    with Postgres() as postgres:
        env = {**plain_environment(), "AENV_DATABASE_URL": postgres.new_database()}
        aenv("restore", backup, "--data-dir", tmp_path / "new", env=env)
        aenv("backup", tmp_path / "again", "--data-dir", tmp_path / "new", env=env)
        insert = "INSERT INTO sandboxes_sample (node_id, body) VALUES ('n', '') RETURNING id"
        assert query(env["AENV_DATABASE_URL"], insert) == [{"id": 2}]
        assert "database is not empty" in aenv("restore", backup, "--data-dir", tmp_path / "other", env=env, status=1)

    before, after = tables_of(backup), tables_of(tmp_path / "again")
    (old_node,), (node,) = before.pop("sandboxes_node"), after.pop("sandboxes_node")
    assert (node["id"], node["url"]) == (old_node["id"], "")
    assert not {node["node_token"], node["control_token"]} & set(map(str, old_node.values()))
    before["sandboxes_sandbox"][0]["last_logs"] = ["a\ufffdb"]
    assert after == before
    assert index_of(tmp_path / "again")["secrets"] == index_of(backup)["secrets"]
    assert index_of(backup)["secrets"].keys() == {"api_key", "join_token", "secret_key"}


def test_damage_is_named_before_anything_is_restored_and_a_new_backup_mends_it(site, backup, tmp_path):
    site.upload("files")
    site.back_up(backup)
    damaged = [next(backup.glob("database-*")), next(backup.glob("store/packs/*"))]
    for path in damaged:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)

    said = aenv("restore", backup, "--data-dir", tmp_path / "new", status=1)

    assert all(str(path) in said for path in damaged)
    assert not stored(tmp_path / "new", "packs")
    for path in damaged:
        path.unlink()
    site.back_up(backup)
    aenv("restore", "--check", backup)
    (backup / "backup.json").write_text((backup / "backup.json").read_text().replace("e2b_", "e2c_"))
    assert "backup.json is damaged" in aenv("restore", "--check", backup, status=1)


def test_an_unfinished_restore_cannot_be_started_and_can_be_run_again(site, backup, tmp_path):
    layer = site.upload("files")
    site.back_up(backup)
    new = tmp_path / "new"
    # The last thing that it writes, with all the tables loaded.
    (new / "api_key").mkdir(parents=True)
    (new / "aenv-format").write_text("1")
    assert "run the same command again" in aenv("restore", backup, "--data-dir", new, status=1)
    assert "restore.unfinished" in aenv("init", "--data-dir", new, status=1)

    (new / "api_key").rmdir()
    aenv("restore", backup, "--data-dir", new)

    assert stored(new, "layers") == {layer}
    assert Site(new).sql("SELECT username FROM auth_user") == [("ada",)]


def test_nothing_that_exists_is_overwritten(site, backup, tmp_path):
    site.upload("files")
    site.back_up(backup)
    index = index_of(backup)
    shared = {**plain_environment(), "AENV_STORE_URL": str(site.path / "store")}
    assert "database is not empty" in aenv("restore", backup, "--data-dir", site.path, status=1)
    assert "store is not empty" in aenv("restore", backup, "--data-dir", tmp_path / "new", env=shared, status=1)
    assert "is not a backup" in site.back_up(site.path, status=1)
    assert "is not a backup" in aenv("restore", site.path, "--data-dir", tmp_path / "new", status=1)
    assert "A backup is a folder" in site.back_up("s3://bucket/backup", status=1)
    assert "has no database" in aenv("backup", backup, "--data-dir", tmp_path / "typo", status=1)
    assert "holds nothing" in site.back_up(backup, env={**shared, "AENV_STORE_URL": str(tmp_path / "typo")}, status=1)
    site.sql("UPDATE sandboxes_team SET id = ?", "1" * 32)
    assert "another installation's backup" in site.back_up(backup, status=1)
    assert index_of(backup) == index


def test_a_backup_of_an_earlier_release_is_migrated_and_one_of_a_later_is_refused(backup, tmp_path):
    """Written out here, so that it also holds format 1 still. Keys gained `operator` two migrations later."""
    team, key = "7b0c1d52-0000-4000-8000-000000000001", "7b0c1d52-0000-4000-8000-000000000002"
    lines = [
        {"table": "sandboxes_apikey", "columns": ["id", "name", "digest", "hint", "created_at", "team_id"]},
        [key, "first key", "0" * 64, "e2b_00...0000", "2026-01-02T03:04:05.000006+00:00", team],
        {"table": "sandboxes_team", "columns": ["id", "name", "created_at"]},
        [team, "default", "2026-01-02T03:04:05+00:00"],
    ]
    database = zstandard.compress("".join(json.dumps(line) + "\n" for line in lines).encode())
    digest = hashlib.sha256(database).hexdigest()
    backup.mkdir()
    (backup / f"database-{digest}.jsonl.zst").write_bytes(database)
    index = {
        "taken_at": "2026-01-03T00:00:00Z",
        "release": "0.1.0",
        "migrations": [["sandboxes", "0001_initial"]],
        "database_sha256": digest,
        "teams": [team],
        "layers": [],
        "secrets": {"secret_key": "s" * 64},
    }
    restore = ("restore", backup, "--data-dir", tmp_path / "new")
    (backup / "aenv-backup").write_text("3\n")
    assert "backup format '3'" in aenv(*restore, status=1)
    (backup / "aenv-backup").write_text("1\n")
    seal(backup, index | {"migrations": [*index["migrations"], ["sandboxes", "9999_later"]]})
    assert "sandboxes.9999_later" in aenv(*restore, status=1)

    seal(backup, index)
    aenv(*restore)

    rows = Site(tmp_path / "new").sql("SELECT name, created_at, operator IS NOT NULL FROM sandboxes_apikey")
    assert rows == [("first key", "2026-01-02 03:04:05.000006", True)]
    assert (tmp_path / "new" / "secret_key").read_text().strip() == "s" * 64
