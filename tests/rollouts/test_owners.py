"""Who owns a timeout or a refusal, with a scripted server and a scripted clock."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest
from e2b.exceptions import SandboxUnreachableException
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv.connection import Connection
from aenv.rollouts import BrokenSandboxError, InfrastructureError, commands, control, witness
from aenv.rollouts.steps import Output
from aenv.rollouts.witness import GuestTimeout, Witness

HEALTHY = {
    "state": "running",
    "endReason": None,
    "endedByGuest": False,
    "daemonAnswers": True,
    "daemonRestarts": 0,
    "starvedSeconds": 0,
    "nodeUptimeSeconds": 10**6,
}


class World:
    """A sandbox that loses a fixed share of its time to others, on a clock that only waiting moves."""

    def __init__(self, monkeypatch):
        self.now_s, self.starved_share, self.work_s, self.changes, self.readings = 0.0, 0.0, float("inf"), {}, 0
        for module in (witness, commands):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now_s))
        monkeypatch.setattr(witness, "asyncio", SimpleNamespace(sleep=self.sleep, wait=self.wait))
        self.witness = Witness(self, "id")

    async def call(self, *_):
        self.readings += 1
        return HEALTHY | {"starvedSeconds": self.now_s * self.starved_share} | self.changes

    async def sleep(self, time_s):
        self.now_s += time_s

    async def wait(self, _, timeout):
        self.now_s = min(self.now_s + timeout, self.work_s / (1 - self.starved_share) + 1e-9)

    def done(self):
        return self.now_s * (1 - self.starved_share) >= self.work_s

    def finishes(self, work_s, timeout_s):
        self.work_s = work_s
        return asyncio.run(GuestTimeout(self.witness, timeout_s).wait_for(self))


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.floats(0, 0.99), st.floats(0, 3), st.sampled_from([1, 60, 600]))
def test_a_timeout_is_the_agent_s_only_if_the_work_had_its_time(starved_share, work_share, timeout_s):
    with pytest.MonkeyPatch.context() as monkeypatch:
        world = World(monkeypatch)
        world.starved_share = starved_share
        try:
            finished = world.finishes(work_share * timeout_s, timeout_s)
        except InfrastructureError as error:
            assert starved_share > 1 - 1 / witness.MAX_STRETCH and "starved" in str(error)
        else:
            assert finished == (work_share <= 1) or 0.97 < work_share < 1.01


def test_a_request_waits_for_room_to_wake_its_sandbox_and_then_blames_the_platform(world, monkeypatch):
    monkeypatch.setattr(control, "FIRST_WAIT_S", 0)
    monkeypatch.setattr(witness, "asyncio", asyncio)
    world.changes = {"hibernatedSeconds": 60}

    def ask(refusals, patience_s):
        errors, world.patience_s = [SandboxUnreachableException("No room.")] * refusals, patience_s

        async def request():
            if errors:
                raise errors.pop()
            return "answer"

        return asyncio.run(commands.retry_request(world.witness, request))

    assert ask(2 * commands.TRIES, 300) == "answer"
    with pytest.raises(InfrastructureError, match="could not wake it: No room"):
        ask(1, 0)
    assert world.witness.broken == []


def test_a_request_that_may_have_arrived_before_the_sandbox_was_displaced_is_not_sent_again(world, monkeypatch):
    monkeypatch.setattr(witness, "asyncio", asyncio)
    world.changes, world.patience_s = {"hibernatedSeconds": 1}, 0

    async def request():
        world.now_s += 2
        raise SandboxUnreachableException("It broke.")

    with pytest.raises(SandboxUnreachableException):
        asyncio.run(commands._await_answer(world.witness, request, 60))


def test_an_eviction_is_the_platform_s_and_says_why(world):
    world.changes = {"state": "ended", "endReason": "evicted", "endDetail": "The node's disk was full."}
    with pytest.raises(InfrastructureError, match="disk was full"):
        asyncio.run(world.witness.read())
    assert world.witness.broken == []


def test_a_quick_command_costs_no_call_to_the_node(world):
    assert world.finishes(5, 60) and world.readings == 0


def test_a_silent_daemon_is_the_guest_s_doing_and_is_waited_for_only_once(world):
    world.changes = {"daemonAnswers": False}
    for _ in range(3):
        with pytest.raises(BrokenSandboxError):
            asyncio.run(world.witness.wait_for_daemon())
    assert (world.now_s, world.witness.broken) == (witness.DAEMON_GRACE_S, ["The sandbox's daemon no longer answers."])


@pytest.mark.parametrize(
    ("changes", "starved_share", "owner"),
    [
        ({"daemonAnswers": False}, 0.95, InfrastructureError),
        ({"state": "ended", "endReason": "node_lost"}, 0, InfrastructureError),
        ({"state": "paused"}, 0, InfrastructureError),
        ({"state": "ended", "endReason": "out_of_memory", "endedByGuest": True}, 0, BrokenSandboxError),
    ],
)
def test_the_node_s_evidence_names_the_owner(world, changes, starved_share, owner):
    world.changes, world.starved_share = changes, starved_share
    with pytest.raises(InfrastructureError) as raised:
        asyncio.run(world.witness.wait_for_daemon())
    assert type(raised.value) is owner


@pytest.mark.parametrize(
    ("answers", "outcome"),
    [
        ([httpx.ConnectError("refused"), (500, None), (503, "x"), (429, None), (409, None), (201, None)], dict),
        ([(504, None), (503, "guest_unresponsive")], BrokenSandboxError),
        ([(404, None)], control.RefusedError),
        ([(500, "damaged")], control.RefusedError),
    ],
)
def test_only_the_platform_s_troubles_are_asked_about_again(monkeypatch, answers, outcome):
    def serve(_):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return httpx.Response(answer[0], json={"message": "why", "error_code": answer[1]})

    async def main():
        client = control.Control(Connection("http://127.0.0.1:1", "", "key"), patience_s=60)
        try:
            return await client.call("start", "POST", "/")
        except InfrastructureError as error:
            return error

    monkeypatch.setattr(control, "FIRST_WAIT_S", 0)
    monkeypatch.setattr(httpx.AsyncClient, "_init_transport", lambda *_, **__: httpx.MockTransport(serve))
    assert (type(asyncio.run(main())), answers) == (outcome, [])


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.text(max_size=12)))
def test_an_output_keeps_both_ends_however_it_arrives(pieces):
    output, whole = Output(10), "".join(pieces)
    for piece in pieces:
        output.add(piece)
    cut = f"{whole[:5]}\n[{len(whole) - 10} characters left out]\n{whole[-5:]}"
    assert str(output) == (whole if len(whole) <= 10 else cut)
