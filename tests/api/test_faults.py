"""Races and crashes, staged by stalling or killing the processes of a private instance."""

import json
import os
import signal
from concurrent.futures import wait
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from sandboxes.db.leases import LEASE_S
from tests.api.support import (
    Driver,
    hurried,
    node_client,
    node_holds,
    node_stalled,
    query,
    refusal,
    row,
    snapshot_rows,
    wait_for_state,
)
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
PLACES = 8


@pytest.fixture(scope="module")
def private(start_module_instance):
    return start_module_instance(env={"AENV_MAX_SANDBOXES": str(PLACES)})


@pytest.fixture
def driver(private):
    """Also checks that the test leaves nothing on the node."""
    before = node_holds(private)
    with closing(Driver(private)) as driver:
        yield driver
    with hurried(private, "reconcile", "clean_up"):
        wait_until(lambda: node_holds(private) == before, 60, "the node to hold only what it held before")


def paused_if_needed(driver, state):
    sandbox_id = driver.create()
    if state == "resuming":
        driver.do(sandbox_id, "pause")
    return sandbox_id


@pytest.mark.parametrize(
    ("operation", "state"), [("pause", "pausing"), ("connect", "resuming"), ("snapshots", "capturing")]
)
def test_a_kill_overtakes_an_operation(private, driver, pool, operation, state):
    sandbox_id = paused_if_needed(driver, state)
    with node_stalled(private):
        overtaken = pool.submit(driver.post, sandbox_id, operation)
        wait_for_state(private, sandbox_id, state)
        kill = pool.submit(driver.kill, sandbox_id)
        wait_for_state(private, sandbox_id, "killing")
        refusal(driver.http.get(f"/sandboxes/{sandbox_id}"), 404)
    assert kill.result().status_code == 204
    # A snapshot is good if the node took it before the kill.
    assert overtaken.result().status_code in ((201, 404) if operation == "snapshots" else (404,))
    assert row(private, sandbox_id)["state"] == "ended"
    assert sandbox_id not in node_holds(private)


def test_a_pause_waits_for_a_snapshot_during_which_the_sandbox_counts_as_running(private, driver, pool):
    sandbox_id = driver.create()
    with node_stalled(private):
        snapshot = pool.submit(driver.post, sandbox_id, "snapshots")
        wait_for_state(private, sandbox_id, "capturing")
        pause = pool.submit(driver.post, sandbox_id, "pause")
        assert [each["sandboxID"] for each in driver.get("/v2/sandboxes", state="running")] == [sandbox_id]
        assert driver.post(sandbox_id, "connect").status_code == 200
        assert driver.post(sandbox_id, "timeout", timeout=100).status_code == 204
    assert (snapshot.result().status_code, pause.result().status_code) == (201, 204)


def test_connects_during_a_pause_resume_it_once(private, driver, pool):
    sandbox_id = driver.create()
    with node_stalled(private):
        pause = pool.submit(driver.post, sandbox_id, "pause")
        wait_for_state(private, sandbox_id, "pausing")
        assert [each["sandboxID"] for each in driver.get("/v2/sandboxes", state="paused")] == [sandbox_id]
        connects = [pool.submit(driver.post, sandbox_id, "connect") for _ in range(4)]
    assert pause.result().status_code == 204
    assert sorted(connect.result().status_code for connect in connects) == [200, 200, 200, 201]
    assert driver.run(sandbox_id, "echo here") == "here"


def test_what_was_made_for_a_caller_who_hung_up_is_removed_unless_a_key_can_claim_it(private, driver):
    parent, create = driver.create(), {"templateID": "base", "metadata": {"caller": "gone"}}
    key = {"Idempotency-Key": "claim"}
    calls = [("/v2/sandboxes", create, {}), ("/v2/sandboxes", create, key), (f"/sandboxes/{parent}/fork", {}, {})]
    made = "SELECT id, state, end_reason FROM sandboxes_sandbox WHERE metadata LIKE '%gone%' OR parent_id = ?"
    with node_stalled(private), ExitStack() as connections:
        for path, body, headers in calls:
            caller = connections.enter_context(closing(HTTPConnection("127.0.0.1", private.port)))
            caller.request("POST", path, json.dumps(body), {"X-API-Key": private.api_key, **headers})
        wait_until(lambda: len(query(private, made, parent)) == 2)
        wait_for_state(private, parent, "capturing")
    claimed = driver.http.post("/v2/sandboxes", json=create, headers=key).json()["sandboxID"]

    def outcomes():
        return sorted(
            (each["state"], each["end_reason"], each["id"] == claimed) for each in query(private, made, parent)
        )

    wait_until(lambda: outcomes() == [("ended", "abandoned", False)] * 2 + [("running", "", True)])


def test_parallel_forks_take_turns(driver, pool):
    parent = driver.create()
    results = list(pool.map(lambda _: driver.do(parent, "fork"), range(4)))
    assert len({result["sandbox"]["sandboxID"] for (result,) in results}) == 4


def test_a_full_node_refuses_each_extra_sandbox_and_says_what_to_do(private, driver):
    parent, paused = driver.create(), paused_if_needed(driver, "resuming")
    results = driver.do(parent, "fork", count=PLACES + 1, timeout=300)
    errors = [result["error"] for result in results if "error" in result]
    assert [(error["code"], error["error_code"]) for error in errors] == [(503, "sandbox_capacity_unavailable")] * 2

    def create():
        return driver.http.post("/v2/sandboxes", json={"templateID": "base"}, headers={"Idempotency-Key": "again"})

    for response in (create(), driver.post(paused, "connect")):
        assert f"maximum of {PLACES} sandboxes" in refusal(response, 503)
        assert "add a node" in response.text
        assert response.headers["Retry-After"] == "1"
    assert driver.detail(paused)["state"] == "paused"
    assert f"maximum of {PLACES}" in driver.get(f"/v2/sandboxes/{paused}/logs", level="error")["logs"][0]["message"]
    failed = query(
        private, "SELECT state FROM sandboxes_sandbox WHERE end_reason = 'start_failed' AND parent_id = ?", parent
    )
    assert failed == [{"state": "ended"}] * 2

    driver.kill(parent)
    assert create().status_code == 201


def test_a_restart_of_the_agent_is_waited_out(private, driver):
    sandbox_id = driver.create()
    os.kill(private.pid_of("node"), signal.SIGKILL)
    driver.do(sandbox_id, "pause")
    driver.do(sandbox_id, "connect")
    assert driver.run(sandbox_id, "echo here") == "here"


def test_what_a_killed_web_process_left_half_done_is_settled(private, driver, pool, soak):
    operations = {"pausing": "pause", "resuming": "connect", "capturing": "fork"}
    ids = {state: paused_if_needed(driver, state) for state in (*operations, "killing", "configuring")}
    starting = "SELECT id FROM sandboxes_sandbox WHERE state = 'starting'"
    with node_stalled(private):
        calls = [pool.submit(driver.post, ids[state], operation) for state, operation in operations.items()]
        calls += [
            pool.submit(driver.kill, ids["killing"]),
            pool.submit(driver.http.put, f"/sandboxes/{ids['configuring']}/network", json={"denyOut": ["bad.test"]}),
            pool.submit(driver.http.post, "/v2/sandboxes", json={"templateID": "base"}),
        ]
        for state, sandbox_id in ids.items():
            wait_for_state(private, sandbox_id, state)
        ids["starting"] = wait_until(lambda: query(private, starting))[0]["id"]
        os.kill(private.pid_of("web"), signal.SIGKILL)
    wait(calls)

    if not soak:
        # Instead of waiting for the dead process's leases to run out.
        for table in ("sandboxes_sandbox", "sandboxes_snapshot"):
            query(private, f"UPDATE {table} SET settle_by = datetime(settle_by, '-{LEASE_S} seconds')")
    with hurried(private, "reconcile"):
        wait_until(lambda: not query(private, "SELECT id FROM sandboxes_sandbox WHERE settle_by IS NOT NULL"), 90)
    settled = {state: row(private, sandbox_id)["state"] for state, sandbox_id in ids.items()}
    # It depends on whether the order had left the web process.
    assert settled.pop("resuming") in ("running", "paused")
    assert settled == {
        "pausing": "paused",
        "capturing": "running",
        "configuring": "running",
        "killing": "ended",
        "starting": "ended",
    }
    assert row(private, ids["starting"])["end_reason"] == "start_failed"
    for state in ("pausing", "resuming", "capturing", "configuring"):
        driver.do(ids[state], "connect")
        assert driver.run(ids[state], "echo here") == "here"


def test_the_node_and_the_database_are_brought_back_into_agreement(private, driver):
    vanished, bereft, healthy = driver.create(), driver.create(), driver.create()
    (warm_up,) = query(private, "SELECT manifest FROM sandboxes_snapshot WHERE kind = 'warm_up'")
    source = {"type": "Restore", "capture": json.loads(warm_up["manifest"])}
    start = {"version": 1, "source": source, "identity": {"template_id": "base", "user": "user"}}
    with node_client(private) as node:
        node.put("/sandboxes/stray", json=start).raise_for_status()
        order = {"version": row(private, healthy)["version"], "capture_id": "straycapture", "upload": False}
        node.post(f"/sandboxes/{healthy}/capture", json=order).raise_for_status()
        node.delete(f"/sandboxes/{vanished}", params={"version": 1}).raise_for_status()
        driver.do(bereft, "pause")
        (saved,) = snapshot_rows(private, bereft)
        node.delete(f"/captures/{saved['id']}").raise_for_status()
    # In case its upload was quicker than we were.
    query(private, "UPDATE sandboxes_snapshot SET stored = false WHERE id = ?", saved["id"])

    with hurried(private, "reconcile"):
        wait_until(lambda: not {"stray", "straycapture"} & node_holds(private), 60)
        wait_for_state(private, vanished, "ended")
        wait_until(lambda: snapshot_rows(private, bereft)[0]["status"] == "lost", 60)
    assert "crashed: Node 'local' no longer runs it" in refusal(driver.http.get(f"/sandboxes/{vanished}"), 404)
    assert "saved state was lost" in refusal(driver.post(bereft, "connect"), 500)
    assert driver.detail(bereft)["state"] == "paused"
    assert driver.kill(bereft).status_code == 204
    assert driver.run(healthy, "echo here") == "here"


def test_a_crash_ends_the_sandbox_with_that_reason(private, driver):
    sandbox_id = driver.create()
    os.kill(NodeHost(private).pid_of(sandbox_id), signal.SIGKILL)
    wait_for_state(private, sandbox_id, "ended")
    assert "it has ended (crashed" in refusal(driver.http.get(f"/sandboxes/{sandbox_id}"), 404)
