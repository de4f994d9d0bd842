"""Random work and hostile guests from concurrent clients, while the cluster's parts fail around them."""

import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from e2b import Sandbox

from tests.cluster.model import HOSTILITIES, Client
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

SEED = int(os.environ.get("FAULT_SEED", "1"))
CLIENTS = 4
LONGEST_KILL_S = 10
SMALL_DISK = "4G"


class Faults:
    def __init__(self, cluster, small_disk):
        self.cluster = cluster
        self.small_disk = small_disk
        # When a part of the control plane was down. A call waits for it to come back.
        self.outages = []
        self.random = random.Random(SEED)
        self.tally = Counter()

    def run(self, done, total, every):
        """Each kind in turn, in a new order each round, with one for every so many operations."""
        kinds = [getattr(self, name) for name in vars(Faults) if name.startswith(("kill_", "cut_", "lose_", "fill_"))]
        rounds = (self.random.sample(kinds, len(kinds)) for _ in itertools.count())
        dues = range(every, total - every // 2, every)
        for due, fault in zip(dues, itertools.chain.from_iterable(rounds), strict=False):
            wait_until(lambda due=due: done() >= due, 600, "the clients")
            print(f"{time.strftime('%T')}, after {done()} operations: {fault.__name__}", flush=True)
            fault()
            self.tally[fault.__name__] += 1

    def kill_agent(self):
        node = self.random.choice(self.cluster.nodes)
        node.stop(signal.SIGKILL)
        node.start()

    def kill_workers(self):
        for replica in self.cluster.replicas:
            replica.kill("worker")

    def kill_web_process(self):
        with self._outage():
            self.random.choice(self.cluster.replicas).kill("web")

    def kill_replica(self):
        replica = self.random.choice(self.cluster.replicas)
        with self._outage():
            replica.stop(signal.SIGKILL)
            replica.launch()

    def kill_postgresql_and_redis(self):
        with self._outage():
            for server in (self.cluster.postgres, self.cluster.redis):
                server.stop()
            for server in (self.cluster.postgres, self.cluster.redis):
                server.start()

    def cut_node_off_briefly(self):
        with self.random.choice(self.cluster.nodes).host.cut_off():
            time.sleep(self.random.uniform(1, 6))

    def lose_node(self):
        node = self.random.choice(self.cluster.nodes)
        with node.host.cut_off():
            node.wait_for_state("lost")
            time.sleep(3)  # For its sandboxes to be started elsewhere, while it still has them.
        node.wait_for_state("ready")

    def fill_disk(self):
        """To its last block, for long enough that pauses and starts meet it."""
        filler = f"{self.small_disk.folder}/filler"
        try:
            # ext4 keeps what a failed reservation got. It is repeated because the node frees what it can.
            for _ in range(self.random.randint(8, 16)):
                self.small_disk.sh(f"! fallocate -l {SMALL_DISK} {filler}")
                time.sleep(0.5)
        finally:
            self.small_disk.sh(f"rm {filler}")

    @contextmanager
    def _outage(self):
        began_s = time.monotonic()
        yield
        for replica in self.cluster.replicas:
            replica.wait_until_ready()
        self.outages.append((began_s, time.monotonic()))


@pytest.fixture
def small_disk(cluster):
    """The host of a node whose folder is, for this test, on a disk of its own."""
    node = cluster.nodes[0]
    host, disk = NodeHost(cluster, node), cluster.home / "small-disk"
    node.stop()
    host.sh(f"mkfs.ext4 -q -m0 -b4096 -d {host.folder} {disk} {SMALL_DISK}")
    host.sh(f"mount -o loop,noinit_itable {disk} {host.folder}")
    try:
        node.start()
        yield host
    finally:
        node.power_off()
        host.sh(f"umount --lazy {host.folder}; rm {disk}")


def watch_for_doubles(cluster, stopping):
    """Returns how often it saw both nodes serving. Neither may then run a sandbox that the other does."""

    def serving(agent):
        if agent.get("/readyz").is_success:
            report = agent.get("/report").raise_for_status().json()
            if agent.get("/readyz").is_success:
                return {(status["id"], status["version"]) for status in report["sandboxes"]}
        raise httpx.HTTPError("fenced")

    looks = 0
    with cluster.nodes[0].agent() as a, cluster.nodes[1].agent() as b:
        while not stopping.wait(0.3):
            with suppress(httpx.HTTPError):
                before, between, after = serving(a), serving(b), serving(a)
                assert not dict(before & after).keys() & dict(between).keys()
                looks += 1
    return looks


@pytest.mark.cluster
@pytest.mark.timeout(4 * 3600)
def test_nothing_acknowledged_is_lost_doubled_stuck_or_leaked(cluster, small_disk, soak):
    total = int(os.environ.get("FAULT_OPERATIONS", 3000 if soak else 300))
    fault_every = min(total // 9, 70)
    hosts = [NodeHost(cluster, node) for node in cluster.nodes]
    faults, hostilities = Faults(cluster, small_disk), Counter()
    clients = [Client(cluster, SEED * 100 + number, hostilities) for number in range(CLIENTS)]
    turns, stopping = itertools.count(), threading.Event()

    def done():
        for each in (watching, *working):
            if each.done():
                each.result()
        return sum(client.steps for client in clients)

    def work(client):
        while next(turns) < total and not stopping.is_set():
            client.step()

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS + 1))
        stack.callback(stopping.set)
        watching = pool.submit(watch_for_doubles, cluster, stopping)
        working = [pool.submit(work, each) for each in clients]
        # In this thread, because what it starts again is told to end with the thread that started it.
        faults.run(done, total, fault_every)
        for each in working:
            each.result()
        for node in cluster.nodes:
            node.wait_for_state("ready")
        unsettled = "SELECT id, state FROM sandboxes_sandbox WHERE state NOT IN ('running', 'paused', 'ended')"
        wait_until(lambda: not cluster.query(unsettled), 90, "every transition to end")
        for client in clients:
            client.finish()
    assert watching.result() > 10

    tally = sum((client.tally for client in clients), Counter())
    print(f"\nSeed {SEED}: {dict(sorted(tally.items()))}\nFaults: {dict(faults.tally + hostilities)}")
    assert len(faults.tally) == 8
    assert hostilities.keys() == set(HOSTILITIES)
    kills_s = [
        ended_s - began_s
        for client in clients
        for began_s, ended_s in client.kills
        if not any(began_s < up_s and down_s < ended_s for down_s, up_s in faults.outages)
    ]
    print(f"The longest of {len(kills_s)} kills took {max(kills_s):.1f} s")
    assert max(kills_s) < LONGEST_KILL_S
    assert sum(count for name, count in tally.items() if name.endswith("failed")) < total / 3
    assert_nothing_is_left(cluster, hosts)


def assert_nothing_is_left(cluster, hosts):
    # A call whose answer was lost may have made something that its caller never heard of.
    while listed := cluster.get("/v2/sandboxes"):
        for each in listed:
            Sandbox.kill(each["sandboxID"])
    while listed := cluster.get("/snapshots"):
        for each in listed:
            Sandbox.delete_snapshot(each["snapshotID"])

    def leftovers():
        warm_ups = {row["id"] for row in cluster.query("SELECT id FROM sandboxes_snapshot WHERE kind = 'warm_up'")}
        left[:] = [
            *cluster.query("SELECT id, state FROM sandboxes_sandbox WHERE state != 'ended'"),
            *cluster.query("SELECT id, kind FROM sandboxes_snapshot WHERE kind != 'warm_up' AND status != 'deleted'"),
            *(each for node in cluster.nodes for each in node.holds() - warm_ups),
        ]
        return left

    left = []
    wait_until(lambda: not leftovers(), 90, left)
    for node, host in zip(cluster.nodes, hosts, strict=True):
        # An agent that stops empties its pools, and clears its host only if no guest is left on it.
        assert node.stop() == 0
        assert {line for line in host.resources() if not line.startswith("file ")} <= {f"mount {host.folder}"}
        assert host.sh(f"find {host.folder}/cells {host.folder}/sandboxes -mindepth 1") == ""
        holders = host.sh(f"ls {host.folder}/storage/holders").split()
        assert len(holders) <= 1 + len(host.sh(f"ls {host.folder}/captures").split())
