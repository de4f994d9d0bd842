"""Heartbeats carry only changes, and whatever is lost on the way, the control plane ends up knowing what a node has."""

import random
from datetime import timedelta
from types import SimpleNamespace

import msgspec
import pytest
from django.utils import timezone
from msgspec.structs import replace

from aenv_common.protocol import changes
from aenv_common.protocol.changes import Reporter
from aenv_common.protocol.messages import Exit, Lease, NodeReport, SandboxStatus
from sandboxes import snapshots
from sandboxes.console.queries import search
from sandboxes.models import Gauge, Kind, Node, Sandbox, Snapshot
from sandboxes.upkeep import heartbeats, reconciler
from tests.api.played import capture

NO_SPOT_CHECK = SimpleNamespace(choice=lambda nodes: Node())


@pytest.fixture
def clock(monkeypatch):
    clock, began = SimpleNamespace(s=0), timezone.now()
    monkeypatch.setattr(timezone, "now", lambda: began + timedelta(seconds=clock.s))
    return clock


def beat(node, reporter, clock, **fields):
    """Returns what was sent."""
    if message := reporter.heartbeat(node.report(**fields), clock.s):
        answer = node.send(message)
        if answer.status_code == 200:
            reporter.answered(msgspec.json.decode(answer.content, type=Lease))
        else:
            assert answer.status_code == 409, answer.content
            return beat(node, reporter, clock, **fields)
    return message


class Story:
    """Things that befall one node, the network and the database. `run` is the truth about the node."""

    def __init__(self, node, clock, dice):
        self.node, self.clock, self.dice = node, clock, dice
        self.reporter, self.run, self.captures = Reporter(), {}, {}
        self.wanted, self.delayed, self.backup = set(), [], None

    def fields(self):
        self.run = {name: self.run[name] for name in self.run if name in self.node.running}
        statuses = [replace(status, quiet_s=self.clock.s - active_s) for status, active_s in self.run.values()]
        return {"sandboxes": tuple(statuses), "captures": dict(self.captures)}

    def some(self, among):
        return self.dice.sample(sorted(among), min(len(among), 1))

    def place(self, name):
        self.node.running.add(name)
        self.run[name] = SandboxStatus(name, 1), self.clock.s

    def start(self):
        name = self.node.sandbox(id=f"s{self.dice.getrandbits(40)}", changed_at=timezone.now()).id
        self.wanted.add(name)
        self.place(name)

    def appear_unknown(self):
        self.place(f"u{self.dice.getrandbits(40)}")

    def vanish(self):
        self.node.running.difference_update(self.some(self.node.running))

    def kill(self):
        for name in self.some(self.wanted):
            self.wanted.remove(name)
            Sandbox.objects.filter(id=name).update(state="ended", changed_at=timezone.now())
            if self.dice.random() < 0.5:
                self.node.running.discard(name)

    def work(self):
        for name in self.some(self.run):
            old, factor = self.run[name][0], self.dice.choice([0, 0.97, 1.03, 2])
            memory, cores = int(old.memory_used_bytes * factor) + 2**20, old.cpu_cores * factor + 0.008
            self.run[name] = SandboxStatus(name, 1, not factor, memory, cores), self.clock.s

    def begin_capture(self):
        for name in self.some(self.wanted):
            draft = snapshots.draft(Sandbox.objects.get(id=name), Kind.USER, memory=True)
            draft.id = f"c{self.dice.getrandbits(40)}"
            draft.save()
            self.captures[draft.id] = False

    def complete_capture(self):
        for name in self.some(self.captures):
            snapshots.complete(Snapshot.objects.get(id=name), capture(name))

    def store_capture(self):
        self.captures.update(dict.fromkeys(self.some(self.captures), True))

    def restart_agent(self):
        self.reporter = Reporter()

    def lose_answer(self):
        self.node.send(self.reporter.heartbeat(self.node.report(**self.fields()), self.clock.s))

    def delay_request(self):
        self.delayed.append(self.reporter.heartbeat(self.node.report(**self.fields()), self.clock.s))

    def deliver_late(self):
        if self.delayed:
            self.node.send(self.delayed.pop(self.dice.randrange(len(self.delayed))))

    def set_database_back(self):
        earlier, self.backup = self.backup, (Node.objects.get(), list(Gauge.objects.all()))
        if earlier:
            earlier[0].save()
            Gauge.objects.all().delete()
            Gauge.objects.bulk_create(earlier[1])

    def reconcile(self):
        """On stale knowledge it may miss something, but must harm nothing."""
        sound = self.wanted & self.node.running
        self.node.captures = self.captures
        reconciler.reconcile()
        self.wanted = set(Sandbox.objects.filter(state="running").values_list("id", flat=True))
        assert sound == self.wanted & self.node.running

    def hear(self):
        fields = self.fields()
        beat(self.node, self.reporter, self.clock, **fields)
        known = {status.id: status for status in fields["sandboxes"] if status.id.startswith("s")}
        gauges = Gauge.objects.in_bulk()
        assert gauges.keys() == known.keys()
        for name, gauge in gauges.items():
            true = known[name]
            assert gauge.hibernated == true.hibernated
            assert gauge.cpu_cores == pytest.approx(true.cpu_cores, rel=0.051, abs=0.0101)
            assert gauge.memory_used_bytes == pytest.approx(true.memory_used_bytes, rel=0.05, abs=2**20)
            assert gauge.quiet_s == pytest.approx(true.quiet_s, abs=2.1)
        for name, status, stored in Snapshot.objects.values_list("id", "status", "stored"):
            assert stored == (self.captures[name] and status == "ready")
        assert bool(reconciler.disagreeing([self.node.row])) == (self.wanted != self.node.running)

    def settle(self):
        self.hear()
        self.reconcile()
        assert self.wanted == self.node.running


STEPS = [
    *("start", "start", "appear_unknown", "vanish", "kill", "work", "work", "work"),
    *("begin_capture", "complete_capture", "store_capture"),
    *("restart_agent", "lose_answer", "delay_request", "deliver_late", "set_database_back"),
    *("reconcile", "settle", *["hear"] * 8),
]


@pytest.mark.parametrize("seed", range(2))
def test_one_heartbeat_puts_right_whatever_happened_and_the_reconciler_harms_nothing(
    play_node, clock, monkeypatch, seed
):
    monkeypatch.setattr(reconciler, "FEW_NODES", 0)
    monkeypatch.setattr(reconciler, "random", NO_SPOT_CHECK)
    monkeypatch.setattr(reconciler, "concurrently", lambda work, rows: list(map(work, rows)))
    story = Story(play_node(), clock, random.Random(seed))
    for step in story.dice.choices(STEPS, k=200):
        clock.s += story.dice.choice([0.1, 0.5, 2])
        getattr(story, step)()


def test_a_heartbeat_names_nothing_that_is_as_it_was(play_node, clock):
    node, reporter = play_node(), Reporter()
    names = [node.sandbox().id for _ in range(50)]

    def sent(**more):
        clock.s += 2
        statuses = tuple(SandboxStatus(name, 1, False, 2**28 + clock.s, 0.001, clock.s) for name in names)
        return beat(node, reporter, clock, sandboxes=statuses, captures=dict.fromkeys(names, True), **more)

    assert isinstance(sent(cached=("a", "b")), NodeReport)
    assert len(msgspec.json.encode(sent(cached=("b", "a")))) < 200
    assert (node.row.sandbox_count, node.row.cached) == (50, "a b")
    sent(cached=("c",), memory_available_mib=7)
    assert (node.row.memory_available_mib, node.row.cached) == (7, "c")
    clock.s += changes.WHOLE_EVERY_S
    assert isinstance(sent(), NodeReport)
    sent(troubles=("Its disk is full.",))
    assert node.row.troubles == ["Its disk is full."]


def test_a_control_plane_that_gives_no_mark_gets_whole_reports_and_cannot_misread_changes(play_node):
    report, reporter = play_node().report(), Reporter()
    reporter.heartbeat(report, 0)
    reporter.answered(Lease(0, None))
    assert reporter.heartbeat(report, 2) is report
    reporter.answered(Lease(0, None, mark="a"))
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(msgspec.json.encode(reporter.heartbeat(report, 4)), type=NodeReport)


def test_a_node_cannot_write_or_remove_the_gauge_of_anothers_sandbox(play_node, clock):
    home, other, reporter = play_node("a"), play_node("b"), Reporter()
    name = home.sandbox().id
    home.heartbeat()
    beat(other, reporter, clock, sandboxes=(SandboxStatus(name, 1, cpu_cores=9),))
    assert beat(other, reporter, clock).gone == (name,)
    assert list(Gauge.objects.values_list("node", "cpu_cores")) == [(home.row.id, 0)]


def test_in_a_large_cluster_heartbeats_are_left_out_unless_they_have_news(play_node, clock, settings):
    node, reporter = play_node(), Reporter()

    def sent(times, **fields):
        return [bool(beat(node, reporter, clock, **{"max_sandboxes": 100} | fields)) for _ in range(times)]

    assert sent(2) == [True, True]
    Node.objects.bulk_create(Node(name=str(number)) for number in range(heartbeats.LARGE_CLUSTERS[0]))
    assert sent(5) == [True, False, True, False, True]
    for news in (
        {"memory_available_mib": 3000},
        {"sandboxes": tuple(SandboxStatus(name, 1) for name in "abc")},
        {"exits": (Exit("a", 1, False, ""),)},
        {"lease_s": 45},
        {"leaving": True},
    ):
        assert sent(1, **news) == [True], news
        sent(1)
    Node.objects.bulk_create(Node(name=f"more {number}") for number in range(100))
    assert sent(8)[2:].count(True) == 2
    settings.AENV_NODE_LOST_AFTER_S = 10
    assert sent(6)[3:] == [True] * 3


def test_a_node_that_agrees_is_asked_only_once_an_upload_is_overdue(play_node, clock, monkeypatch):
    monkeypatch.setattr(reconciler, "FEW_NODES", 0)
    monkeypatch.setattr(reconciler, "random", NO_SPOT_CHECK)
    node = play_node()
    node.snapshot(node.sandbox())
    for clock.s, status, calls in ((10, "ready", 0), (100, "lost", 2)):
        node.heartbeat()
        reconciler.reconcile()
        assert (Snapshot.objects.get().status, len(node.calls)) == (status, calls)


def test_a_sandbox_is_idle_for_as_long_as_its_node_reports_nothing_else(play_node, clock):
    node, reporter = play_node(), Reporter()
    quiet, busy = node.sandbox().id, node.sandbox().id

    def found(query):
        return list(Sandbox.objects.filter(search.condition(search.parse(query))).values_list("id", flat=True))

    for clock.s in (10, 100):
        beat(node, reporter, clock, sandboxes=(SandboxStatus(quiet, 1, quiet_s=clock.s), SandboxStatus(busy, 1)))
    assert (found("idle>99s"), found("idle<99s"), found("-idle>99s")) == ([quiet], [busy], [busy])
    assert found("idle>101s") == []
    clock.s += 1000
    assert found("idle>99s") == []
