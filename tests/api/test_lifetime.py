from datetime import UTC, datetime, timedelta

import pytest

from tests.api.support import hurried, node_holds, refusal, row, snapshot_rows, wait_for_state
from tests.support.waiting import wait_until


def end_of(driver, sandbox_id):
    return datetime.fromisoformat(driver.detail(sandbox_id)["endAt"])


@pytest.mark.slow
def test_an_expired_sandbox_is_killed_and_never_early(gvisor, driver):
    sandbox_id = driver.create(timeout=1)
    wait_for_state(gvisor, sandbox_id, "ended")
    ended = row(gvisor, sandbox_id)
    assert ended["end_reason"] == "expired"
    assert ended["ended_at"] >= ended["end_at"]
    assert sandbox_id not in node_holds(gvisor)


def test_only_timeout_can_shorten_a_life(driver):
    sandbox_id = driver.create(timeout=1000)
    end = end_of(driver, sandbox_id)
    assert driver.post(sandbox_id, "connect", timeout=100).status_code == 200
    driver.do(sandbox_id, "refreshes", duration=100)
    assert end_of(driver, sandbox_id) == end
    for operation, option, seconds in [
        ("connect", "timeout", 2000),
        ("refreshes", "duration", 3000),
        ("timeout", "timeout", 100),
    ]:
        before = datetime.now(UTC)
        driver.do(sandbox_id, operation, **{option: seconds})
        assert before <= end_of(driver, sandbox_id) - timedelta(seconds=seconds) <= datetime.now(UTC)


@pytest.mark.slow
def test_auto_pause_then_traffic_resumes_it(gvisor, driver):
    sandbox_id = driver.create(autoPause=True, autoResume={"enabled": True})
    sandbox = driver.attach(sandbox_id)
    pid = sandbox.commands.run("sleep 600", background=True).pid
    driver.do(sandbox_id, "timeout", timeout=0)
    wait_for_state(gvisor, sandbox_id, "paused")
    assert driver.detail(sandbox_id)["pauseMode"] == "full"
    assert [process.pid for process in sandbox.commands.list()] == [pid]
    assert end_of(driver, sandbox_id) > datetime.now(UTC) + timedelta(seconds=200)


@pytest.mark.parametrize(("options", "memory"), [({}, True), ({"autoResume": {"enabled": True}}, False)])
def test_traffic_resumes_only_what_allows_it_and_has_memory(driver, options, memory):
    sandbox_id = driver.create(**options)
    sandbox = driver.attach(sandbox_id)
    driver.do(sandbox_id, "pause", memory=memory)
    assert not sandbox.is_running()
    assert driver.detail(sandbox_id)["state"] == "paused"


def test_the_answers_of_a_paused_sandbox(gvisor, driver):
    sandbox_id = driver.create()
    running = driver.detail(sandbox_id)
    assert "already running" in refusal(driver.post(sandbox_id, "resume"), 409)
    driver.do(sandbox_id, "pause")
    (saved,) = snapshot_rows(gvisor, sandbox_id)
    assert "already paused" in refusal(driver.post(sandbox_id, "pause"), 409)
    assert "paused" in refusal(driver.post(sandbox_id, "timeout", timeout=5), 404)

    resumed = driver.post(sandbox_id, "resume", timeout=100, autoPause=True)
    assert resumed.status_code == 201
    assert running.items() >= resumed.json().items()
    assert driver.detail(sandbox_id)["lifecycle"]["onTimeout"] == "pause"
    wait_until(lambda: saved["id"] not in node_holds(gvisor) and not snapshot_rows(gvisor, sandbox_id))


@pytest.mark.slow
def test_only_a_boot_from_disk_can_resize(driver):
    sandbox_id = driver.create()
    driver.run(sandbox_id, "echo kept > note")
    driver.do(sandbox_id, "pause")
    assert "memory: false" in refusal(driver.post(sandbox_id, "connect", memoryMB=256), 400)
    assert driver.post(sandbox_id, "connect", memoryMB=256, memory=False).status_code == 201
    assert driver.detail(sandbox_id)["memoryMB"] == 256
    assert driver.run(sandbox_id, "cat note") == "kept"


@pytest.mark.slow
def test_a_paused_sandbox_is_deleted_when_its_retention_is_over(gvisor, driver):
    kept, dropped = driver.create(pausedRetentionSeconds=1), driver.create(pausedRetentionSeconds=3600)
    assert driver.detail(dropped)["expiresAt"] is None
    driver.http.put(f"/sandboxes/{kept}/paused-retention", json={"pausedRetentionSeconds": None}).raise_for_status()
    for sandbox_id in (kept, dropped):
        driver.do(sandbox_id, "pause")
    assert datetime.fromisoformat(driver.detail(dropped)["expiresAt"]) > datetime.now(UTC) + timedelta(minutes=50)
    (saved,) = snapshot_rows(gvisor, dropped)

    driver.http.put(f"/sandboxes/{dropped}/paused-retention", json={"pausedRetentionSeconds": 1}).raise_for_status()
    with hurried(gvisor, "clean_up"):
        wait_for_state(gvisor, dropped, "ended")
    assert row(gvisor, dropped)["end_reason"] == "retention_over"
    assert saved["id"] not in node_holds(gvisor)
    assert (driver.detail(kept)["state"], driver.detail(kept)["expiresAt"]) == ("paused", None)


def test_a_fork_and_a_resume_last_as_long_as_a_create_by_default(driver):
    parent = driver.create(timeout=1000)
    before = datetime.now(UTC)
    child = driver.do(parent, "fork")[0]["sandbox"]["sandboxID"]
    driver.do(parent, "pause")
    driver.do(parent, "resume")
    for sandbox_id in (child, parent):
        assert before <= end_of(driver, sandbox_id) - timedelta(seconds=300) <= datetime.now(UTC)
