"""Recording, with real sandboxes and the real server."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import pytest

from aenv.rollouts import Keep, Run, prepare, run_group
from aenv.rollouts.recording import recorder
from tests.rollouts.repository import FIX, WITHOUT_PYTEST
from tests.rollouts.support import ANSWER, leftovers, recorded
from tests.support.proxy import Proxy

pytestmark = pytest.mark.slow


@pytest.mark.soak
def test_a_record_says_why_and_a_kept_state_outlives_the_run(gvisor):
    async def policy(episode):
        await episode.run([FIX, "echo mine > /mark", "echo raised > /mark"][episode.index])
        if episode.index == 2:
            raise KeyError("a bug in the policy")

    async def main():
        async with Run(keep=Keep()) as run:
            return run.id, await run_group(run, WITHOUT_PYTEST, policy, 3)

    async def marks(snapshot_ids):
        async def mark(run, snapshot_id):
            async with run.episode(snapshot_id) as copy:
                return (await copy.run("cat /mark")).stdout

        async with Run() as run:
            return await asyncio.gather(*(mark(run, each) for each in snapshot_ids))

    run_id, group = asyncio.run(main())
    right, wrong, raised = sorted(recorded(gvisor, run_id), key=lambda record: record["index"])
    assert (right["reward"], right["kept"], right["notes"]) == (1, None, ["Required tests that passed: 1 of 1."])
    assert "+    return a + b" in right["patch"] and all(right["timings"][name] for name in ("startS", "commandsS"))
    assert wrong["notes"] == group.rollouts[1].notes
    assert wrong["notes"][1:] == [
        "The patch is empty: the agent changed nothing that counts in /testbed.",
        "Tests that did not pass: add",
    ]
    assert raised["failure"]["owner"] == "policy" and leftovers(gvisor) == []
    assert asyncio.run(marks([each["kept"]["snapshotID"] for each in (wrong, raised)])) == ["mine\n", "raised\n"]
    with gvisor.client() as api:
        api.delete(f"/runs/{run_id}").raise_for_status()


def test_a_server_that_refuses_hangs_or_drops_records_changes_no_reward(gvisor, monkeypatch, caplog):
    def drop():
        raise EOFError

    # The second promises a body that never comes.
    faults = [lambda: (500, {}), lambda: (200, {"Content-Length": 100}), drop]
    task = replace(ANSWER, grade_with_processes=True)
    monkeypatch.setattr(recorder, "FLUSH_S", 1)

    async def behind(proxy, start):
        connection = replace(gvisor.connection, url=f"http://{proxy.address}", sandbox_url=gvisor.url)
        async with Run(connection=connection, keep=Keep(), concurrency=1) as run:
            group = await run_group(run, task, lambda each: each.run(f"echo {42 + each.index} >answer"), 2, start=start)
        return group.rewards, [rollout.notes for rollout in group.rollouts]

    async def main(proxies):
        async with Run() as run:
            start = await prepare(run, task)
            return await asyncio.gather(*(behind(proxy, start) for proxy in proxies))

    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(gvisor.port)) for _ in faults]
        for proxy, fault in zip(proxies, faults, strict=True):
            proxy.rules.append(lambda exchange, fault=fault: exchange.matches("POST", "^/runs/") and fault())
        notes = [["The tests exited with code 0."], ["The tests exited with code 1."]]
        assert asyncio.run(main(proxies)) == [([1, 0], notes)] * 3
    assert all(proxy.count("POST", "^/runs/") for proxy in proxies)
    assert sum("not recorded" in message for message in caplog.messages) == 3
