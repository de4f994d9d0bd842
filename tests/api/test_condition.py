import os
import signal
from functools import partial
from unittest.mock import ANY

from aenv_common.protocol.messages import Exit
from tests.api.support import hurried, node_client
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

NOT_RUNNING = {
    "endReason": None,
    "endDetail": "",
    "endedByGuest": False,
    "hibernatedSeconds": None,
    "daemonAnswers": False,
    "daemonRestarts": 0,
    "outOfMemoryKills": 0,
    "starvedSeconds": 0,
    "nodeUptimeSeconds": None,
}


def test_a_paused_and_an_ended_sandbox_have_a_condition(driver):
    sandbox_id = driver.create()
    route = f"/sandboxes/{sandbox_id}/condition"
    driver.do(sandbox_id, "pause")
    assert driver.get(route) == NOT_RUNNING | {"state": "paused"}
    driver.kill(sandbox_id)
    assert driver.get(route) == NOT_RUNNING | {"state": "ended", "endReason": "requested"}


def test_an_end_is_the_guests_only_if_its_node_says_so(local, play_node):
    node = play_node()
    by_guest, by_host = node.sandbox().id, node.sandbox().id
    node.heartbeat(exits=(Exit(by_guest, 1, True, "", by_guest=True), Exit(by_host, 1, True, "")))
    ended = NOT_RUNNING | {"state": "ended", "endReason": "out_of_memory"}
    assert local.get(f"/sandboxes/{by_guest}/condition").json() == ended | {"endedByGuest": True}
    assert local.get(f"/sandboxes/{by_host}/condition").json() == ended


def test_a_running_sandbox_has_its_nodes_account(driver, bystander):
    shown = driver.get(f"/sandboxes/{bystander}/condition")
    measured = {name: shown[name] for name in ("starvedSeconds", "nodeUptimeSeconds")}
    assert shown == NOT_RUNNING | measured | {"state": "running", "daemonAnswers": True}
    assert 0 <= measured["starvedSeconds"] < measured["nodeUptimeSeconds"]


def test_a_sandbox_that_its_node_has_just_lost_never_shows_as_running(gvisor, driver):
    crashed, vanished = driver.create(), driver.create()
    os.kill(NodeHost(gvisor).pid_of(crashed), signal.SIGKILL)
    with node_client(gvisor) as node:
        node.delete(f"/sandboxes/{vanished}", params={"version": 1}).raise_for_status()
    for sandbox_id in (crashed, vanished):
        ask = partial(driver.http.get, f"/sandboxes/{sandbox_id}/condition")
        with hurried(gvisor, "reconcile"):
            shown = wait_until(lambda ask=ask: (answer := ask()).status_code != 503 and answer.json(), 60)
        assert shown == NOT_RUNNING | {"state": "ended", "endReason": "crashed", "endDetail": ANY}
