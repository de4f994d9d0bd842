"""Random sequences of lifecycle calls on real sandboxes, against a model of what each should hold."""

from contextlib import closing

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

from tests.api.support import Driver, node_holds, query
from tests.support.waiting import wait_until


class Lifecycle(RuleBasedStateMachine):
    sandboxes = Bundle("sandboxes")
    snapshots = Bundle("snapshots")

    def __init__(self, instance):
        super().__init__()
        self.driver = Driver(instance)
        self.run = f"machine-{id(self)}"
        self.states, self.notes, self.owners = {}, {}, {}

    def call(self, sandbox, operation, *, running, paused, **body):
        """Checks the status that the model expects, and returns the answer if it is a success."""
        response = self.driver.post(sandbox, operation, **body)
        assert response.status_code == {"running": running, "paused": paused, "ended": 404}[self.states[sandbox]]
        return response if response.is_success else None

    def born(self, sandbox, note):
        self.states[sandbox], self.notes[sandbox] = "running", note
        return sandbox

    def check_and_change_note(self, sandbox):
        files = self.driver.attach(sandbox).files
        assert (files.read("note") if files.exists("note") else "") == self.notes[sandbox]
        self.notes[sandbox] += sandbox[:2]
        files.write("note", self.notes[sandbox])

    @initialize(target=sandboxes)
    def create(self):
        return self.born(self.driver.create(metadata={"run": self.run}), "")

    @rule(target=sandboxes, snapshot=snapshots)
    def create_from(self, snapshot):
        return self.born(self.driver.create(snapshot, metadata={"run": self.run}), self.notes[snapshot])

    @rule(sandbox=sandboxes, memory=st.booleans())
    def pause(self, sandbox, memory):
        if self.call(sandbox, "pause", running=204, paused=409, memory=memory):
            self.states[sandbox] = "paused"

    @rule(sandbox=sandboxes)
    def connect(self, sandbox):
        if self.call(sandbox, "connect", running=200, paused=201):
            self.states[sandbox] = "running"
            self.check_and_change_note(sandbox)

    @rule(target=sandboxes, sandbox=sandboxes)
    def fork(self, sandbox):
        if response := self.call(sandbox, "fork", running=201, paused=201, timeout=300):
            return self.born(response.json()[0]["sandbox"]["sandboxID"], self.notes[sandbox])
        return multiple()

    @rule(target=snapshots, sandbox=sandboxes)
    def snapshot(self, sandbox):
        if response := self.call(sandbox, "snapshots", running=201, paused=201):
            snapshot = response.json()["snapshotID"]
            self.notes[snapshot], self.owners[snapshot] = self.notes[sandbox], sandbox
            if self.states[sandbox] == "running":
                self.check_and_change_note(sandbox)
            return snapshot
        return multiple()

    @rule(snapshot=snapshots)
    def roll_back(self, snapshot):
        sandbox = self.owners[snapshot]
        if self.call(sandbox, "rollback", running=200, paused=200, snapshotID=snapshot):
            self.check_and_change_note(self.born(sandbox, self.notes[snapshot]))

    @rule(sandbox=sandboxes)
    def kill(self, sandbox):
        assert self.driver.kill(sandbox).status_code == (404 if self.states[sandbox] == "ended" else 204)
        self.states[sandbox] = "ended"

    @invariant()
    def the_list_and_the_node_agree_with_the_model(self):
        listed = {
            each["sandboxID"]: each["state"] for each in self.driver.get("/v2/sandboxes", metadata=f"run={self.run}")
        }
        assert listed == {sandbox: state for sandbox, state in self.states.items() if state != "ended"}
        running = {sandbox for sandbox, state in self.states.items() if state == "running"}
        assert node_holds(self.driver.instance) & self.states.keys() == running

    def teardown(self):
        with closing(self.driver):
            for sandbox in [sandbox for sandbox, state in self.states.items() if state == "running"]:
                self.check_and_change_note(sandbox)
        kept = "SELECT sandbox_id FROM sandboxes_snapshot WHERE status != 'deleted'"
        wait_until(lambda: not any(each["sandbox_id"] in self.states for each in query(self.driver.instance, kept)))


@pytest.mark.slow
def test_random_lifecycles_match_the_model(gvisor, soak):
    bounds = settings(
        max_examples=50 if soak else 3,
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Lifecycle(gvisor), settings=bounds)
