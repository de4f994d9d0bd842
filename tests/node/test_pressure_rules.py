"""Who waits, who hibernates and who is evicted, on a node whose readings the test sets."""

import asyncio
import secrets
import shutil
import subprocess
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_common.protocol.messages import Cause, Identity, Machine, NetworkPolicy
from aenv_common.store.errors import DiskFull
from aenv_common.store.objects import open_store
from hostagent import config
from hostagent.errors import Refused
from hostagent.host.facts import host_memory
from hostagent.host.room import Caps, Room
from hostagent.host.starvation import state_of
from hostagent.pressure.displacing import Displacer
from hostagent.pressure.relief import Kind, Relief, Reliefs
from hostagent.pressure.shares import Use, furthest_over_share
from hostagent.pressure.watch import Watch
from hostagent.runtimes.holding import Hold
from hostagent.sandboxes.admission import Admission, Urgency, admitted
from hostagent.sandboxes.sandbox import Sandbox, SandboxRecord
from tests.support.waiting import wait_until

MACHINE = Machine(1, 512, 1024)
# Every wait in the product is multiplied by this.
SCALE = 0.005


def load_config(**settings):
    needed = {"AENV_NODE_DIR": "/", "AENV_CONTROL_URL": "http://127.0.0.1", "AENV_PARTS_DIR": "/"}
    return config.load({**needed, "AENV_RUNTIME": "gvisor", **settings})


class Readings:
    """Stands in for `Caps`. Each figure is what is left beyond the margin."""

    memory_cap_mib, memory_margin_mib, task_cap = 4096, 400, 1000

    def __init__(self, memory_mib=2000, tasks=500, disk_mib=500):
        self.memory_mib, self.task_count, self.disk_mib = memory_mib, tasks, disk_mib

    def memory(self):
        return Room(self.memory_mib + 400, 400, 6400)

    def tasks(self):
        return Room(self.task_count + 400, 400, 6400)

    def disk(self):
        return Room(self.disk_mib + 400, 400, 6400)


def admission_for(readings, floor_mib=0):
    settings = SimpleNamespace(timeout_scale=SCALE, memory_reserve_mib=floor_mib)
    return Admission(settings, readings)


async def start(admission, need_mib=100, urgency=Urgency.NEW, machine=MACHINE):
    async with admitted(admission, machine, need_mib, time.monotonic(), urgency):
        return urgency


def test_the_caps_are_below_the_host_and_settings_only_lower_them():
    default = Caps(load_config(), None)
    assert default.memory_cap_mib <= host_memory().total_mib * 15 / 16
    assert default.task_cap <= int(subprocess.check_output(["cat", "/proc/sys/kernel/pid_max"])) * 15 / 16

    raised = Caps(load_config(AENV_MEMORY_CAP_MIB="999999999", AENV_TASK_CAP="999999999"), None)
    assert (raised.memory_cap_mib, raised.task_cap) == (default.memory_cap_mib, default.task_cap)

    lowered = Caps(load_config(AENV_MEMORY_CAP_MIB="400", AENV_TASK_CAP="300", AENV_DISK_CAP_MIB="256"), None)
    lowered.written_mib = 200
    assert (lowered.memory_cap_mib, lowered.memory_margin_mib, lowered.task_cap) == (400, 100, 300)
    assert lowered.disk() == Room(56, 64, 256)


@pytest.mark.parametrize(
    ("readings", "options", "cause", "words"),
    [
        (Readings(memory_mib=99), {}, Cause.SHORT_OF_MEMORY, "short of memory"),
        (Readings(), {"floor_mib": host_memory().total_mib}, Cause.SHORT_OF_MEMORY, "short of memory"),
        (Readings(tasks=10), {}, Cause.NODE_FULL, "short of processes and threads"),
        (Readings(disk_mib=-1), {}, Cause.DISK_FULL, "disk is full"),
    ],
)
def test_a_start_without_room_is_refused_with_the_cause(readings, options, cause, words):
    with pytest.raises(Refused, match=words) as refused:
        asyncio.run(start(admission_for(readings, **options)))
    assert refused.value.cause is cause


def test_a_crowded_node_refuses_new_sandboxes_but_wakes_its_own_despite_the_floor_and_the_disk():
    crowded = admission_for(Readings())
    crowded.is_crowded = True
    with pytest.raises(Refused, match="overloaded"):
        asyncio.run(start(crowded))
    for admission in (crowded, admission_for(Readings(disk_mib=-1), floor_mib=host_memory().total_mib)):
        assert asyncio.run(start(admission, urgency=Urgency.EXISTING)) is Urgency.EXISTING


def test_a_trial_may_borrow_half_of_the_margin_even_on_a_crowded_node():
    admission = admission_for(Readings(memory_mib=-100))
    admission.is_crowded = True
    assert asyncio.run(start(admission, 100, Urgency.TRIAL)) is Urgency.TRIAL
    with pytest.raises(Refused, match="short of memory"):
        asyncio.run(start(admission, 101, Urgency.TRIAL))


def test_a_sandbox_larger_than_the_cap_is_refused_and_one_that_filled_the_node_can_wake():
    admission = admission_for(Readings(memory_mib=4096 - 400 - 10))
    with pytest.raises(Refused, match="only 4096 MiB"):
        asyncio.run(start(admission, machine=Machine(1, 4097, 1024)))
    assert asyncio.run(start(admission, 4096, Urgency.EXISTING)) is Urgency.EXISTING


def test_a_queued_wake_gets_the_room_that_a_new_sandbox_would_have_taken():
    async def main():
        admission = admission_for(readings := Readings(memory_mib=150))
        wake = asyncio.create_task(start(admission, 300, Urgency.EXISTING))
        await asyncio.sleep(0)
        with pytest.raises(Refused, match="short of memory"):
            await start(admission)
        assert not wake.done()
        readings.memory_mib = 300
        assert await wake is Urgency.EXISTING
        assert admission.oldest_claim() is None

    asyncio.run(main())


def test_starts_under_way_count_against_the_room_and_a_cancelled_one_leaves_the_queue():
    async def main():
        admission = admission_for(Readings(memory_mib=150))
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(admitted(admission, MACHINE, 100, time.monotonic(), Urgency.NEW))
            wake = asyncio.create_task(start(admission, 100, Urgency.EXISTING))
            await asyncio.sleep(0)
            assert admission.oldest_claim().need_mib == 100
            wake.cancel()
            await asyncio.wait([wake])
        assert await start(admission, 150) is Urgency.NEW

    asyncio.run(main())


@settings(derandomize=True, deadline=None)
@given(st.lists(st.builds(Use, st.integers(0, 1000), st.integers(1, 64)), max_size=8), st.integers(-100, 4000))
def test_the_victim_is_over_its_share_and_there_is_one_whenever_all_together_are(uses, capacity):
    victim = furthest_over_share(dict(enumerate(uses)), capacity)
    sizes = sum(use.size for use in uses)
    excesses = [use.amount * sizes - capacity * use.size for use in uses]
    if victim:
        assert capacity > 0
        assert excesses[victim.user] == max(excesses) > 0
    else:
        assert capacity <= 0 or sum(use.amount for use in uses) <= capacity


class PlayedCell:
    def __init__(self, used, pid=0):
        self.used, self.hold, self.dozer = used, Hold(), None
        self.name, self.shape, self.record = (
            secrets.token_hex(6),
            SimpleNamespace(machine=MACHINE),
            SimpleNamespace(pid=pid),
        )
        self.cgroup = SimpleNamespace(held_bytes=lambda: self.used << 20)
        self.guest = SimpleNamespace(can_park_all=True)


class PlayedNode:
    def __init__(self):
        self.sandboxes, self.happened = {}, []
        self.spawn = asyncio.create_task

    def add(self, name, cell, *, rested_s=0, requests=0):
        record = SandboxRecord(name, 1, Identity("base", "user"), NetworkPolicy(), 0, displaced=cell is None)
        journal, then_s = SimpleNamespace(note=lambda *_: None), time.monotonic() - rested_s
        self.sandboxes[name] = Sandbox(None, record, journal, cell, requests, active_at_s=then_s, worked_at_s=then_s)
        return self.sandboxes[name]

    def find(self, name):
        return self.sandboxes[name]

    def reliefs(self):
        async def written_bytes(cells):
            return {cell: cell.used << 20 for cell in cells}

        return Reliefs([Relief(self, SimpleNamespace(written_bytes=written_bytes))])

    async def evict(self, sandbox, cell, cause, detail):
        self.happened.append(("evict", self.sandboxes.pop(sandbox.id).id))

    async def hibernate(self, sandbox, *, displaced):
        self.happened.append(("hibernate", self.sandboxes.pop(sandbox.id).id))

    async def wake(self, name):
        self.happened.append(("wake", self.sandboxes.pop(name).id))

    def memory_to_wake_mib(self, sandbox):
        return 300


class PlayedDisk:
    cause, kind, unit, remedy, fastest_per_s = Cause.DISK_FULL, Kind.DISK, "MiB", "Add space.", 1000

    def __init__(self, node, size):
        self.node, self.size, self.can_ease = node, size, False

    async def room(self):
        return Room(self.size - sum(sandbox.cell.used for sandbox in self.node.sandboxes.values()), 400, self.size)

    async def ease(self, room):
        return self.can_ease


@pytest.fixture
def pids():
    processes = [subprocess.Popen(["sleep", "60"]) for _ in range(2)]
    yield [process.pid for process in processes]
    for process in processes:
        process.kill()
        process.wait()


async def watch_for_a_while(watch):
    for _ in range(3):
        await watch.step()
        await asyncio.sleep(3 * SCALE)


def test_a_grower_is_held_and_only_then_is_the_one_over_its_share_evicted(pids):
    async def main():
        disk = PlayedDisk(node := PlayedNode(), 1000)
        large, grower = PlayedCell(600, pids[0]), PlayedCell(110, pids[1])
        node.add("large", large), node.add("grower", grower)
        watch = Watch(node.reliefs(), disk, SCALE)
        await watch_for_a_while(watch)
        assert (node.happened, grower.hold.causes) == ([], set())

        grower.used, disk.can_ease = 150, True
        await watch_for_a_while(watch)
        wait_until(lambda: state_of(pids[1]) == "T")
        assert (node.happened, large.hold.causes) == ([], set())
        assert "short of disk space" in watch.troubles()[0]

        disk.can_ease = False
        await watch_for_a_while(watch)
        assert node.happened == [("evict", "large")]
        wait_until(lambda: state_of(pids[1]) == "S")
        assert node.sandboxes["grower"].lost_s() > 0

    asyncio.run(main())


def test_one_that_took_nearly_all_at_once_is_evicted_though_it_grows_no_more():
    node = PlayedNode()
    node.add("large", PlayedCell(900)), node.add("small", PlayedCell(10))
    asyncio.run(watch_for_a_while(Watch(node.reliefs(), PlayedDisk(node, 1000), SCALE)))
    assert node.happened == [("evict", "large")]


def test_nobody_is_evicted_when_something_else_has_taken_the_room(pids):
    async def main():
        disk, grower = PlayedDisk(node := PlayedNode(), 100), PlayedCell(90, pids[0])
        node.add("grower", grower)
        watch = Watch(node.reliefs(), disk, SCALE)
        await watch.step()
        grower.used = 100
        await watch_for_a_while(watch)
        assert (node.happened, grower.hold.causes) == ([], {Cause.DISK_FULL})
        with pytest.raises(Refused, match="short of disk space"):
            await grower.hold.wait_out(SCALE / 10)

        disk.size = 1000
        await watch.step()
        await grower.hold.wait_out(SCALE)

    asyncio.run(main())


def displace(node, spare_mib, *, refusing=False):
    async def main():
        admission = admission_for(readings := Readings(spare_mib))
        if refusing:
            with pytest.raises(Refused):
                await start(admission, spare_mib + 1, Urgency.NEW)
        displacer = Displacer(node.reliefs(), admission, readings, 1)
        for _ in range(20):
            await displacer.step(readings.memory())
            await asyncio.sleep(0)
        return node.happened

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("spare_mib", "refusing", "leaving"),
    [
        (10, False, []),
        (10, True, ["idle"]),
        (-10, False, ["idle", "resting", "attached"]),
        (-101, False, ["idle", "resting", "attached", "busy"]),
    ],
)
def test_the_greater_the_need_the_busier_the_sandboxes_that_hibernate(spare_mib, refusing, leaving):
    node = PlayedNode()
    node.add("busy", PlayedCell(1), requests=1)
    node.add("attached", PlayedCell(1), rested_s=100, requests=1)
    node.add("resting", PlayedCell(1), rested_s=5)
    node.add("idle", PlayedCell(1), rested_s=60)
    node.add("too large to wake again", PlayedCell(4000), rested_s=100)
    assert displace(node, spare_mib, refusing=refusing) == [("hibernate", name) for name in leaving]


@pytest.mark.parametrize(
    ("spare_mib", "woken"), [(299, []), (300, ["interrupted", "attached"]), (700, ["interrupted", "attached", "idle"])]
)
def test_displaced_sandboxes_wake_by_themselves_as_room_comes(spare_mib, woken):
    node = PlayedNode()
    node.add("idle", None, rested_s=60)
    node.add("attached", None, rested_s=60, requests=1)
    node.add("interrupted", None)
    assert displace(node, spare_mib) == [("wake", name) for name in woken]


@pytest.mark.parametrize(("waited_s", "leaving"), [(1, []), (31, [("hibernate", "hog")])])
def test_a_sandbox_that_has_waited_its_turn_displaces_a_busy_one(waited_s, leaving):
    node = PlayedNode()
    node.add("hog", PlayedCell(1)).changed_at_s -= 60
    node.add("interrupted", None, rested_s=waited_s).changed_at_s -= waited_s
    assert displace(node, 0) == leaving


def test_the_store_leaves_the_last_of_its_disk_to_the_database(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32M", "tmpfs", tmp_path], check=True)
    try:
        store = open_store(tmp_path.as_uri())
        with pytest.raises(DiskFull):
            for number in range(1000):
                store.put(f"packs/{number:064x}", bytes(64 << 10))
        assert shutil.disk_usage(tmp_path).free >= 1 << 20
    finally:
        subprocess.run(["umount", tmp_path], check=True)
