"""Forks and snapshots that need no capture: of a paused sandbox, and those that no node could take."""

import pytest

from aenv_common.protocol.messages import Cause, Refusal
from sandboxes import lifecycle
from sandboxes.lifecycle import capturing
from sandboxes.models import Node, Sandbox, Snapshot
from tests.api.support import refusal


def post(local, path, **body):
    return local.post(path, body, "application/json")


def test_a_paused_sandbox_is_forked_and_snapshotted_without_a_resume(driver):
    parent = driver.create()
    driver.run(parent, "echo kept > note; setsid sleep 777 > /dev/null 2>&1 &")
    driver.do(parent, "pause")
    snapshot = driver.do(parent, "snapshots", memory=False)["snapshotID"]
    (forked,) = driver.do(parent, "fork")
    assert driver.detail(parent)["state"] == "paused"
    driver.kill(parent)
    look = "echo $(cat note) $(cat /proc/[0-9]*/comm | grep -c sleep)"
    assert driver.run(forked["sandbox"]["sandboxID"], look) == "kept 1"
    assert driver.run(driver.create(snapshot), look) == "kept 0"
    assert driver.get(f"/snapshots/{snapshot}", waitStored=60)["stored"]


def test_a_stored_pause_is_copied_without_its_node(local, play_node):
    old, new = play_node("old"), play_node("new")
    paused = old.sandbox("paused")
    Snapshot.objects.update(stored=True)
    Node.objects.filter(name="old").update(heard_at=None)
    assert post(local, f"/sandboxes/{paused.id}/snapshots").json()["stored"]
    (result,) = post(local, f"/sandboxes/{paused.id}/fork").json()
    assert new.starts[result["sandbox"]["sandboxID"]].source.memory
    assert old.calls == []
    assert list(paused.events.values_list("new_state", "reason")) == [("paused", "snapshot"), ("paused", "fork")]


def test_a_resume_that_overtakes_the_copy_makes_it_a_capture(local, play_node, monkeypatch):
    node = play_node()
    paused = node.sandbox("paused")
    node.staged["POST /captures"] = Refusal(Cause.NOT_FOUND, "No such capture.")
    check_live = capturing.check_live

    def resume_first(row):
        lifecycle.resume(Sandbox.objects.get(), 60)
        check_live(row)

    monkeypatch.setattr(capturing, "check_live", resume_first)
    made = post(local, f"/sandboxes/{paused.id}/snapshots").json()
    assert node.calls[-1] == f"POST /sandboxes/{paused.id}/capture"
    assert f"{Snapshot.objects.get(status='ready').id}:default" == made["snapshotID"]


def test_a_lost_pause_cannot_be_copied(local, play_node):
    paused = play_node().sandbox("paused")
    Snapshot.objects.update(status="lost")
    assert "saved state was lost" in refusal(post(local, f"/sandboxes/{paused.id}/snapshots"), 500)


@pytest.mark.parametrize("other_runtime", [None, "firecracker"])
def test_a_fork_that_no_node_could_take_spares_its_parent_the_capture(local, play_node, other_runtime):
    node = play_node()
    parent = node.sandbox()
    Node.objects.update(draining=True)
    if other_runtime:
        play_node("b").heartbeat(runtime=other_runtime)
    answer = post(local, f"/sandboxes/{parent.id}/fork")
    assert "draining" in refusal(answer, 503)
    assert answer.headers["Retry-After"]
    assert node.calls == []


def test_a_fork_on_full_nodes_is_refused_first_unless_the_heartbeat_is_out_of_date(local, play_node):
    node = play_node()
    parent, *others = (node.sandbox() for _ in range(node.row.max_sandboxes))
    node.heartbeat()
    assert "maximum of sandboxes" in refusal(post(local, f"/sandboxes/{parent.id}/fork"), 503)
    assert node.calls == ["GET /report"]

    node.running.remove(others[0].id)
    assert "sandbox" in post(local, f"/sandboxes/{parent.id}/fork").json()[0]
