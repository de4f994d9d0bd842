"""How a node's work is shared among its workers, and how they and the host agent call each other."""

import asyncio
import copy
import socket
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_common.protocol.messages import Cause
from aenv_common.store.errors import Damaged
from hostagent.errors import Refused
from hostagent.network.slots import slots_on_host
from hostagent.ownership import Share, owner_of
from hostagent.sandboxes.admission import Admission, Urgency, admitted
from hostagent.workers.channel import SocketChannel
from sandboxes.models.identifiers import new_id
from tests.network.rig import on_own_host
from tests.node.test_pressure_rules import MACHINE, Readings, admission_for, load_config


class Diary:
    def __init__(self):
        self.entries = []

    def note(self, entry):
        self.entries.append(entry)

    async def note_and_count(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    async def fail(self):
        raise Damaged("a layer is missing")


async def connect(*offered):
    """The near end of a channel whose far end offers these."""
    near, far = SocketChannel(), SocketChannel()
    far.offer(*offered)
    for channel, end in zip((near, far), socket.socketpair(), strict=True):
        await channel.open(end)
    return near


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 10, 300_000])), max_size=12))
def test_calls_and_notices_of_any_size_begin_in_the_order_in_which_they_were_made(messages):
    async def main():
        far = (await connect(diary := Diary())).reach(Diary)
        entries, calls = [(number, bytes(size)) for number, (_, size) in enumerate(messages)], {}
        for entry, (is_call, _) in zip(entries, messages, strict=True):
            if is_call:
                calls[entry[0] + 1] = asyncio.create_task(far.note_and_count(entry))
                await asyncio.sleep(0)
            else:
                far.note(entry)
        await far.note_and_count("last")
        assert diary.entries == [*entries, "last"]
        assert [await call for call in calls.values()] == list(calls)

    asyncio.run(main())


def test_a_failure_keeps_its_cause_across_the_channel():
    async def main():
        await (await connect(Diary())).reach(Diary).fail()

    with pytest.raises(Refused, match="a layer is missing") as refused:
        asyncio.run(main())
    assert refused.value.cause is Cause.DAMAGED


def test_workers_share_one_room_and_a_start_that_is_killed_in_the_queue_leaves_it():
    async def main():
        admission = admission_for(Readings(memory_mib=150))
        first, second = [(await connect(admission)).reach(Admission) for _ in range(2)]

        async def start(worker, need_mib, urgency):
            async with admitted(worker, MACHINE, need_mib, asyncio.get_running_loop().time(), urgency):
                return "started"

        async with admitted(first, MACHINE, 100, asyncio.get_running_loop().time(), Urgency.NEW):
            with pytest.raises(Refused, match="short of memory"):
                await start(second, 100, Urgency.NEW)
            wake = asyncio.create_task(start(second, 100, Urgency.EXISTING))
            await asyncio.sleep(0)
            wake.cancel()
            await asyncio.wait([wake])
            assert await start(second, 50, Urgency.NEW) == "started"
        assert admission.oldest_claim() is None

    asyncio.run(main())


@on_own_host
async def test_workers_take_different_network_slots_and_none_that_an_earlier_agent_left(rig):
    network = await rig.network()
    fresh = [copy.deepcopy(network) for _ in range(2)]
    for _ in range(2):
        await rig.guest(network)
    for index, each in enumerate(fresh):
        each.share = Share(index, 2)
        assert await rig.reaches(await rig.guest(each))
    assert slots_on_host(rig.config.folders) == {0, 1, 2, 3}


def test_each_worker_gets_about_the_same_share_of_sandboxes():
    counts = Counter(owner_of(new_id(), 16) for _ in range(16_000))
    assert sorted(counts) == list(range(16))
    assert max(counts.values()) < 1.5 * min(counts.values())


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 64), st.integers(0, 1000))
def test_the_workers_pools_add_up_to_the_setting(workers, total):
    parts = [Share(index, workers).part_of(total) for index in range(workers)]
    assert sum(parts) == total
    assert max(parts) - min(parts) <= 1


@pytest.mark.parametrize(("cores", "workers"), [(2, 1), (15, 1), (16, 2), (128, 16)])
def test_the_workers_and_their_pools_follow_the_cores(monkeypatch, cores, workers):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(cores)))
    assert (load_config().workers, load_config().pool_size) == (workers, 8 * workers)
    assert load_config(AENV_NODE_WORKERS="3").workers == 3
