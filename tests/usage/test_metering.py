"""Real sandboxes under a known load, against what the host's process table says of them."""

import os
import signal
import time
import uuid
from contextlib import ExitStack, closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sandboxes.usage.ledger import Sums
from tests.api.support import Driver, hurried, query
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

HELD_MIB = 128
BURNT_S = 2
# Holds memory, and on request reads every page of it or burns some CPU time.
LOAD = f"""
import time
held = b"x" * ({HELD_MIB} << 20)
while True:
    with open("ask") as ask:
        until = time.process_time() + float(ask.read())
    held[::4096]
    while time.process_time() < until:
        sum(range(100_000))
    open("done", "w").close()
"""


def start_load(driver, sandbox_id):
    sandbox = driver.attach(sandbox_id)
    sandbox.files.write("load.py", LOAD)
    sandbox.commands.run("mkfifo ask done; setsid python -IS load.py >/dev/null 2>&1 &")
    work(driver, sandbox_id, 0)


def work(driver, sandbox_id, seconds):
    driver.attach(sandbox_id).commands.run(f"echo {seconds} >ask; cat done", timeout=0)


def metered(instance, sandbox_id):
    columns = ", ".join(f"TOTAL({name}) AS {name}" for name in Sums._fields)
    sql = f"SELECT {columns} FROM sandboxes_sandboxusage WHERE span = 86400 AND sandbox_id = ?"
    return Sums(**query(instance, sql, sandbox_id)[0])


def catch_up(instance):
    """Waits until a sample that began after this call has been rolled up."""
    interval = NodeHost(instance).record("usage/accounts.json")["interval"]
    sql = "SELECT 1 FROM sandboxes_stream WHERE name = ? AND json_extract(received, '$[#-1][1]') > ?"
    wait_until(lambda: query(instance, sql, interval["stream"], interval["number"]), 60 * instance.scale, "a sample")
    for sql in ("SELECT id FROM sandboxes_sample", "SELECT id FROM sandboxes_subtotal"):
        waiting = query(instance, sql)
        wait_until(lambda sql=sql, waiting=waiting: not any(row in waiting for row in query(instance, sql)), 60)


class Processes:
    """A sandbox as the sum of its processes on the host. The meter reads its control group instead."""

    def __init__(self, instance, sandbox_id):
        self._host = NodeHost(instance)
        self._cell = self._host.cell_of(sandbox_id)

    def cpu_s(self):
        fields = [line.rpartition(")")[2].split() for line in self._for_each('echo "$(<stat)"')]
        return sum(int(ticks) for each in fields for ticks in each[11:15]) / os.sysconf("SC_CLK_TCK")

    def memory_mib(self, field="Pss"):
        # gVisor's processes share address spaces, each of which counts once.
        read = "maps=x$(<maps); [[ ${seen[$maps]} ]] || cat smaps_rollup status; seen[$maps]=1"
        rows = [line.split() for line in self._for_each(read)]
        return sum(int(row[1]) for row in rows if row and row[0] in (f"{field}:", "VmPTE:")) / 1024

    def _for_each(self, command):
        pids = f"$(cat /sys/fs/cgroup/{{pids/,}}aenv-{self._host.tag}/{self._cell}/cgroup.procs)"
        script = f"declare -A seen; for pid in {pids}; do cd /proc/$pid && {{ {command}; }}; done; true"
        return self._host.sh(script).splitlines()


def check_against_the_process_table(instance):
    with closing(Driver(instance)) as driver, hurried(instance, "roll_up_usage"):
        parent = driver.create(timeout=3000)
        start_load(driver, parent)
        children = [each["sandbox"]["sandboxID"] for each in driver.do(parent, "fork", count=2, timeout=3000)]
        for child in children:
            work(driver, child, 0)
        family = {each: Processes(instance, each) for each in (parent, *children)}

        # Samples end at moments of their own, so each metered figure is set between two readings.
        cpu_s = [family[parent].cpu_s()]
        catch_up(instance)
        before = metered(instance, parent)
        cpu_s.append(family[parent].cpu_s())
        work(driver, parent, BURNT_S)
        cpu_s.append(family[parent].cpu_s())
        catch_up(instance)
        after = {each: metered(instance, each) for each in family}
        cpu_s.append(family[parent].cpu_s())
        seen_mib = {each: family[each].memory_mib() for each in family}
        wait_until(lambda: metered(instance, children[-1]) != after[children[-1]], 60 * instance.scale)
        last = {each: metered(instance, each) for each in family}
        mapped_mib = family[children[0]].memory_mib("Rss")

    metered_s = (after[parent].cpu_us - before.cpu_us) / 1e6
    metered_mib = {
        each: 1000
        * (last[each].memory_mib_s - after[each].memory_mib_s)
        / (last[each].running_ms - after[each].running_ms)
        for each in family
    }
    print(f"CPU: metered {metered_s} s, read {cpu_s}. Memory: metered {metered_mib}, read {seen_mib}")
    assert cpu_s[2] - cpu_s[1] > BURNT_S / 10
    assert 0.9 * (cpu_s[2] - cpu_s[1]) <= metered_s <= 1.1 * (cpu_s[3] - cpu_s[0])
    assert metered_mib == pytest.approx(seen_mib, rel=0.1)
    assert metered_mib[parent] > HELD_MIB
    if instance.runtime == "firecracker":
        # Each child has all of it mapped, and between them they pay for it once.
        assert mapped_mib > HELD_MIB
        assert HELD_MIB < sum(metered_mib[child] for child in children) < 2 * mapped_mib - HELD_MIB / 2


@pytest.fixture(scope="module")
def own(start_module_instance):
    return start_module_instance(env={"AENV_USAGE_INTERVAL_S": "1", "AENV_POOL_SIZE": "0"})


@pytest.fixture
def driver(own):
    with closing(Driver(own)) as driver:
        yield driver


def test_metered_cpu_and_memory_agree_with_the_process_table(own):
    check_against_the_process_table(own)


@pytest.mark.firecracker
@pytest.mark.soak_in_emulation
def test_they_agree_on_firecracker_where_forks_pay_once_for_shared_memory(firecracker):
    check_against_the_process_table(firecracker)


def test_a_brief_sandbox_is_billed_for_its_life_and_no_longer(own, driver):
    driver.http.put("/prices/nodes/local", json={"amount": 1000, "currency": "USD", "hours": 1}).raise_for_status()
    run, began = str(uuid.uuid4()), time.monotonic()
    driver.kill(driver.create(metadata={"run": run}))
    lived_s = time.monotonic() - began
    catch_up(own)

    [group] = [each for each in driver.get("/usage/report", groupBy="metadata.run")["groups"] if each["name"] == run]
    assert 0 < float(group["usage"]["runningHours"]) * 3600 <= lived_s
    assert float(group["usage"]["cpuHours"]) > 0
    assert float(group["cost"]) > 0


def test_time_running_hibernated_and_paused_add_up_to_its_life(own, driver):
    times = [time.monotonic()]
    sandbox = driver.create(timeout=600, metadata={"aenv.hibernate_after_s": "1"})
    times.append(time.monotonic())
    wait_until(lambda: metered(own, sandbox).hibernated_ms, 60)
    driver.do(sandbox, "pause")
    wait_until(lambda: metered(own, sandbox).paused_ms)
    asleep = metered(own, sandbox)
    wait_until(lambda: metered(own, sandbox).paused_ms > asleep.paused_ms)
    paused = metered(own, sandbox)
    assert (paused.cpu_us, paused.memory_mib_s, paused.running_ms) == (
        asleep.cpu_us,
        asleep.memory_mib_s,
        asleep.running_ms,
    )
    driver.do(sandbox, "connect", timeout=600)
    times.append(time.monotonic())
    driver.kill(sandbox)
    times.append(time.monotonic())
    catch_up(own)

    total = metered(own, sandbox)
    assert total.cpu_us > paused.cpu_us
    assert times[2] - times[1] - 0.01 <= (total.sandbox_ms + total.paused_ms) / 1000 <= times[3] - times[0]

    def counts():
        families = text_string_to_metric_families(driver.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples if each.name.endswith("seconds_count")]
        return {each.labels["operation"] for each in samples if each.value and each.labels["outcome"] == "ok"}

    wait_until(lambda: counts() >= {"create", "pause", "resume", "kill"}, what="the operations' latencies")


def test_nothing_is_lost_or_doubled_when_the_agent_dies_with_undelivered_samples(own, driver):
    times = [time.monotonic()]
    sandbox = driver.create(timeout=600)
    times.append(time.monotonic())
    start_load(driver, sandbox)
    driver.run(sandbox, "head -c 20M /dev/zero >file")
    processes, outbox = Processes(own, sandbox), own.data_dir / "node" / "usage" / "outbox"
    cpu_s = [processes.cpu_s()]
    catch_up(own)
    before = metered(own, sandbox)
    cpu_s.append(processes.cpu_s())
    driver.run(sandbox, "echo 1 >ask")

    with ExitStack() as stack:
        # The sample that is on its way is taken in once the web process runs again, and then sent once more.
        os.kill(own.pid_of("web"), signal.SIGSTOP)
        stack.callback(os.kill, own.pid_of("web"), signal.SIGCONT)
        wait_until(lambda: len(list(outbox.glob("*.json"))) > 1)
        own.kill_process("node")
    wait_until(lambda: not list(outbox.glob("*.json")), 60, "the new agent to deliver the old one's samples")
    wait_until(lambda: driver.http.get(f"/sandboxes/{sandbox}/metrics").is_success)
    driver.run(sandbox, "cat done")
    cpu_s.append(processes.cpu_s())
    catch_up(own)
    after = metered(own, sandbox)
    cpu_s.append(processes.cpu_s())
    wait_until(lambda: metered(own, sandbox).disk_mib_s > 0)
    times.append(time.monotonic())
    driver.kill(sandbox)
    times.append(time.monotonic())
    catch_up(own)

    assert 0.9 * (cpu_s[2] - cpu_s[1]) <= (after.cpu_us - before.cpu_us) / 1e6 <= 1.1 * (cpu_s[3] - cpu_s[0])
    assert times[2] - times[1] <= metered(own, sandbox).running_ms / 1000 <= times[3] - times[0]


def test_stopping_the_server_loses_nothing_from_before(own, driver):
    began = time.monotonic()
    sandbox = driver.create(timeout=600)
    started = time.monotonic()
    driver.run(sandbox, "true")
    stopping = time.monotonic()
    own.stop()
    own.start()
    wait_until(lambda: driver.kill(sandbox).is_success)
    ended = time.monotonic()
    catch_up(own)

    total = metered(own, sandbox)
    assert stopping - started <= total.running_ms / 1000
    assert total.paused_ms > 0
    assert (total.running_ms + total.paused_ms) / 1000 < ended - began
