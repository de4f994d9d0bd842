"""A snapshot goes by its name and its tag, on every page and in every error."""

import pytest

from sandboxes import snapshots
from sandboxes.models import AuditEntry, Snapshot, Team
from tests.api.support import refusal
from tests.console.reading import HOME, link, words


@pytest.fixture
def member(signed_in):
    return signed_in("member")


@pytest.fixture
def sandbox(play_node):
    return play_node().sandbox()


@pytest.fixture
def take(local, sandbox):
    def take_by_api(name, of=sandbox.id):
        local.post(f"/sandboxes/{of}/snapshots", {"name": name}, "application/json")
        return snapshots.access(Team.objects.get(), name)

    return take_by_api


def test_a_name_in_use_moves_only_when_told_to(member, sandbox, take):
    first, path = take("ckpt:v1"), f"{HOME}sandboxes/{sandbox.id}/snapshot"
    assert f"Snapshot {first.id} is called ckpt:v1" in words(member.post(path, {"name": "CKPT:v1"}))
    assert "cannot be a snapshot's name" in words(member.post(path, {"name": "a/b"}))
    assert Snapshot.objects.count() == 1
    assert member.post(path, {"name": "ckpt:v2"}).status_code == 303
    moved = member.post(path, {"name": "ckpt:v1", "move": "on"}, follow=True)
    assert f"ckpt:v1 now means this snapshot, and no longer {first.id}" in words(moved)


def test_the_trail_says_when_the_api_moves_a_name(take):
    first, second = take("ckpt"), take("ckpt")
    entry = AuditEntry.objects.get(action="snapshot.move_name")
    assert (entry.team.name, entry.target, entry.detail) == ("local", second.id, f"took ckpt:default from {first.id}")


def test_the_tag_is_in_the_lineage_the_search_and_the_deletion(local, member, take):
    first, _ = take("ckpt:v1"), take("ckpt:v2")
    child = local.post("/v2/sandboxes", {"templateID": "ckpt:v1"}, "application/json").json()["sandboxID"]
    take("later", of=child)
    shown = member.get(f"{HOME}snapshots/{first.id}")
    assert "ckpt:v1 snapshot" in words(shown) and "ckpt:v2 snapshot" in words(shown)
    found = words(member.get(f"{HOME}snapshots", {"q": "CKPT:v2"}))
    assert "ckpt:v2" in found and "ckpt:v1" not in found
    assert f"later:default {child} ckpt:v1" in words(member.get(f"{HOME}snapshots", {"q": "ckpt:v1"}))
    assert "Delete ckpt:v1" in words(member.get(link(shown, "Delete")))
    assert "Deleted the snapshot ckpt:v1" in words(member.post(link(shown, "Delete"), follow=True))
    assert AuditEntry.objects.get(action="snapshot.delete").detail == "ckpt:v1"


def test_errors_speak_of_snapshots(local, member, take):
    gone, _ = take("ckpt:v1"), take("ckpt:v2")
    snapshots.delete(gone)
    for reference, told in (
        (gone.id, f"Snapshot {gone.id!r} not found: it has been deleted."),
        ("ckpt", "Snapshot 'ckpt:default' not found. That name has the tags: v2."),
    ):
        assert told in words(member.get(f"{HOME}snapshots/{reference}"))
        assert told in words(member.post(f"{HOME}new-sandbox", {"template": reference, "timeout_s": 300}))
        assert refusal(local.post("/v2/sandboxes", {"templateID": reference}, "application/json"), 404) == told
    assert "GET /" not in words(member.get(f"{HOME}snapshots/never"))
