"""What users and operators are told when a node or the database runs short, and that a kill always goes through."""

import asyncio
import sqlite3
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import OperationalError
from django.utils import timezone

from aenv_common.protocol.messages import Cause, Exit, Refusal
from sandboxes import tasks
from sandboxes.db import disk, threads
from sandboxes.lifecycle import placement
from sandboxes.models import Sandbox, Snapshot
from sandboxes.nodes import client, guest
from sandboxes.upkeep import health, reconciler, shutdown
from tests.api.support import refusal

FULL = "Its disk is full. Add space."


def post(local, path, **body):
    return local.post(path, body, "application/json")


def test_an_evicted_sandbox_blames_its_node_and_says_why(local, play_node):
    node = play_node()
    sandbox, why = node.sandbox(), "The node ran short of memory, and this sandbox was furthest over its share."
    node.heartbeat(exits=(Exit(sandbox.id, 1, True, why, by_guest=True, evicted_for=Cause.SHORT_OF_MEMORY),))
    assert f"(evicted: {why})" in refusal(local.get(f"/sandboxes/{sandbox.id}"), 404)
    condition = local.get(f"/sandboxes/{sandbox.id}/condition").json()
    assert (condition["endReason"], condition["endDetail"], condition["endedByGuest"]) == ("evicted", why, False)
    assert why in local.get(f"/v2/sandboxes/{sandbox.id}/logs?level=error").json()["logs"][0]["message"]


def test_a_nodes_trouble_shows_without_taking_the_replica_out_of_service(local, play_node):
    node = play_node()
    assert local.get("/readyz").status_code == 204
    node.heartbeat(troubles=(FULL,))
    assert local.get("/nodes").json()[0]["troubles"] == [FULL]
    assert refusal(local.get("/health"), 503) == f"Node 'a': {FULL}"
    ready = local.get("/readyz")
    assert (ready.status_code, ready.json()) == (200, {"troubles": [f"Node 'a': {FULL}"]})
    play_node("b").heartbeat(memory_available_mib=0)
    assert FULL not in local.get("/health").json()["message"]
    assert [each.name for each in placement.live_nodes()] == ["b", "a"]
    node.heartbeat()
    assert local.get("/readyz").status_code == 204


def test_a_periodic_task_that_no_longer_ends_shows_in_health(local, monkeypatch):
    monkeypatch.setattr(health, "_watching_since", timezone.now() - timedelta(minutes=2))
    monkeypatch.setattr(health, "_noted_at_s", {})
    assert "reconcile, settle_lost" in refusal(local.get("/health"), 503)
    tasks.reconcile.apply()
    (trouble,) = local.get("/readyz").json()["troubles"]
    assert "failing: settle_lost" in trouble


def test_a_loop_that_fails_shows_in_health_until_a_round_succeeds(local):
    threads.run_round("expiry", lambda: 1 / 0)
    assert "'expiry' is failing" in refusal(local.get("/health"), 503)
    threads.run_round("expiry", lambda: None)
    assert local.get("/readyz").status_code == 204


def test_a_sandbox_that_cannot_be_resumed_at_a_start_is_left_to_its_owner(local, play_node):
    node = play_node()
    sandbox = node.sandbox("paused", lifetime_left=timedelta(minutes=5))
    node.staged["PUT /sandboxes"] = Refusal(Cause.DAMAGED, "Damaged.")
    assert list(shutdown.resume_all().failed) == [sandbox.id]
    node.staged.clear()
    assert shutdown.resume_all().done == []
    assert Sandbox.objects.values_list("state", "lifetime_left").get() == ("paused", None)


@pytest.mark.parametrize("cause", client.LACK_OF_ROOM)
def test_a_start_without_room_is_told_to_come_back(local, play_node, cause):
    node = play_node()
    paused = node.sandbox("paused")
    node.staged["PUT /sandboxes"] = Refusal(cause, "No room.")
    create = post(local, "/v2/sandboxes", templateID=node.snapshot(paused).id)
    for answer in (create, post(local, f"/sandboxes/{paused.id}/connect")):
        assert "No room." in refusal(answer, 503)
        assert answer.headers["Retry-After"]


def test_a_node_with_no_memory_left_is_still_asked(local, play_node):
    node = play_node()
    node.heartbeat(memory_available_mib=0, memory_floor_mib=512)
    assert post(local, f"/sandboxes/{node.sandbox('paused').id}/connect").status_code == 201


def test_a_full_database_names_its_disk(local, monkeypatch):
    small = sqlite3.connect(":memory:")
    small.execute("PRAGMA max_page_count = 1")
    with pytest.raises(sqlite3.OperationalError) as full:
        small.execute("CREATE TABLE more (a)")
    error = OperationalError()
    assert "disk" not in threads.database_unavailable(error).message
    error.__cause__ = full.value
    assert "disk is full" in threads.database_unavailable(error).message
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert "disk is full" in refusal(local.get("/health"), 503)


@pytest.mark.parametrize("state", ["running", "paused"])
def test_a_kill_does_not_wait_for_a_node_that_hangs(local, play_node, monkeypatch, state):
    monkeypatch.setattr(client, "REMOVAL_TIMEOUT_S", 0.05)
    node = play_node()
    sandbox = node.sandbox(state)
    node.staged["DELETE"] = node.unstalled.wait
    assert local.delete(f"/sandboxes/{sandbox.id}").status_code == 204
    assert Sandbox.objects.get().state == "ended"
    assert not Snapshot.objects.filter(status="ready")


def test_a_kill_on_a_silent_node_ends_and_is_carried_out_when_the_node_is_back(local, play_node):
    node = play_node()
    sandbox, interrupted = node.sandbox(), node.sandbox("killing", settle_by=timezone.now(), end_reason="expired")
    node.row.heard_at -= timedelta(minutes=1)
    node.row.save()
    assert local.delete(f"/sandboxes/{sandbox.id}").status_code == 204
    reconciler.reconcile()
    assert dict(Sandbox.objects.values_list("id", "state")) == {sandbox.id: "ended", interrupted.id: "ended"}
    assert node.running == {sandbox.id}
    node.heartbeat()
    reconciler.reconcile()
    assert node.running == set()


def test_a_terminal_gives_up_on_a_guest_that_never_answers(play_node, monkeypatch):
    monkeypatch.setattr(guest, "QUESTION_TIMEOUT_S", 0.05)
    node = play_node()
    node.staged["POST /proxy"] = node.unstalled.wait
    terminal = guest.PtyClient(node.sandbox(), "tag")
    for call in (terminal.exists, terminal.attach):
        with pytest.raises(client.Unreachable, match="was silent"):
            asyncio.run(call())
