"""A client that works on sandboxes of its own, and knows from the answers that it got what each of them must hold."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

import httpx
from e2b import Sandbox

from tests.support.hostile import BOX, CONNECT_AN_INNER_NETWORK, STOP_THE_DAEMON_FOR_GOOD, as_root, damage
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

MOST_SANDBOXES = 3
MOST_SNAPSHOTS = 2
LIFETIME_S = 7200
# Short, so that some calls are given up while they are still under way.
PATIENCE = {"request_timeout": 15}
# One is on the sandbox's disk, and the other only in its memory.
FILES = "/tmp/marks /dev/shm/marks"
WEIGHTS = {"create": 1, "write": 12, "pause": 3, "resume": 4, "snapshot": 1, "fork": 2, "kill": 1.5}
# After about so many operations, a hostile one takes the place of a write.
HOSTILE_EVERY = 12
# A sandbox gets over each of these by itself.
MISDEEDS = {
    "stopped daemon": "kill -STOP $PPID",
    "unmounted tools": f"{BOX} umount -l /.aenv",
    "memory hog": "python -c 'held = [b\"x\" * (50 << 20) for _ in range(99)]'; true",
    "disk hog": "head -c 48M /dev/urandom > /hoard",
}
WRECKS = ("inner network", "daemon stopped for good")
HOSTILITIES = (*MISDEEDS, *WRECKS, "stopped runtime")


@dataclass
class Marks:
    # Acknowledged writes, and all that were tried.
    sure: set = field(default_factory=set)
    tried: set = field(default_factory=set)
    # It may have been booted from its files, and so have lost those in its memory.
    rebooted: bool = False
    # It may be over its share of the node's disk or memory.
    greedy: bool = False

    def copy(self):
        return replace(self, sure=set(self.sure), tried=set(self.tried))


@dataclass(eq=False)
class Known:
    sandbox: Sandbox
    marks: Marks
    checkpointed: bool
    paused: bool = False
    # A resume that got no answer may take effect at any time.
    may_have_woken: bool = False
    # What its last pause that is known to be in the object store held. Kept only for one with checkpoints.
    durable: set | None = None
    recovered_at: str | None = None
    # Its memory or its daemon may be beyond saving, so it is next booted from its files.
    wrecked: bool = False
    # Its last resume failed. It is not killed until one works, or the kill would hide a loss.
    in_doubt: bool = False

    @property
    def id(self):
        return self.sandbox.sandbox_id


class Client:
    def __init__(self, cluster, seed, hostilities):
        """All clients count in the one `hostilities`, and do what has been done least, so a short run has them all."""
        self.hostilities = hostilities
        self.cluster = cluster
        self.random = random.Random(seed)
        self.name = f"client{seed}"
        self.sandboxes, self.snapshots = [], {}
        self.tally, self.steps = Counter(), 0
        # When each kill began and ended.
        self.kills = []
        self._api = cluster.client()
        self._next_mark = self._calm_steps = 0

    def step(self):
        """One operation. It may fail, since anything may be down. What it may not do is find something missing."""
        running = [each for each in self.sandboxes if not (each.paused or each.wrecked)]
        paused = [each for each in self.sandboxes if each.paused or each.wrecked]
        room = len(self.sandboxes) < MOST_SANDBOXES
        sound = [each for each in self.sandboxes if not (each.in_doubt or each.wrecked)]
        targets = {"create": [None] * room, "resume": paused, "fork": running * room, "kill": sound}
        possible = [name for name in WEIGHTS if targets.get(name, running)]
        (name,) = self.random.choices(possible, [WEIGHTS[each] for each in possible])
        known = self.random.choice(targets.get(name, running))
        self._calm_steps += 1
        if name == "write" and self._calm_steps >= HOSTILE_EVERY:
            name, self._calm_steps = "harm", 0
        try:
            getattr(self, f"_{name}")(known)
        except AssertionError:
            raise
        except Exception:
            self.tally[f"{name} failed"] += 1
            if known in self.sandboxes:
                self._look_up(known)
        else:
            self.tally[name] += 1
        self.steps += 1

    def finish(self):
        """With everything up again, all that it was promised must be there."""
        for known in list(self.sandboxes):
            wait_until(lambda known=known: self._settle(known), 120, f"sandbox {known.id} to answer")
            known.sandbox.kill()
        for snapshot_id, marks in self.snapshots.items():
            with Sandbox.create(snapshot_id) as copy:
                self._check(Known(copy, marks, checkpointed=False), "true")
            assert Sandbox.delete_snapshot(snapshot_id)
        self._api.close()

    def _settle(self, known):
        try:
            self._resume(known)
        except AssertionError:
            raise
        except Exception:
            self._look_up(known)
            return known not in self.sandboxes
        return True

    def _create(self, _):
        template = self.random.choice(["base", "base", *self.snapshots])
        checkpointed = self.random.random() < 0.4
        metadata = {"aenv.checkpoint_every_s": "20"} if checkpointed else {}
        sandbox = Sandbox.create(template, timeout=LIFETIME_S, metadata=metadata, **PATIENCE)
        self.sandboxes.append(Known(sandbox, self.snapshots.get(template, Marks()).copy(), checkpointed))

    def _write(self, known):
        self._next_mark += 1
        mark = f"{self.name}-{self._next_mark}"
        known.marks.tried.add(mark)
        # On a full node the guest's write fails, and is then not acknowledged.
        self._check(known, f"for f in {FILES}; do echo {mark} >> $f || exit; done", mark)

    def _pause(self, known):
        # If this fails it may be either. Treated as paused it gets a resume, which is right for both.
        known.paused, before = True, known.may_have_woken
        known.may_have_woken = True
        known.sandbox.pause(**PATIENCE)
        known.may_have_woken = before
        if known.checkpointed and self.random.random() < 0.5:
            shown = self._show(known, waitStored=5)
            if shown.get("stored") and not self._has_recovered(known, shown):
                known.durable = set(known.marks.sure)

    def _resume(self, known):
        before, known.may_have_woken = known.may_have_woken, True
        known.in_doubt = True
        if known.wrecked:
            self._boot_from_files(known)
        else:
            known.sandbox.connect(timeout=LIFETIME_S, **PATIENCE)
        known.paused, known.may_have_woken, known.in_doubt = False, before, False
        self._check(known, "true")

    def _boot_from_files(self, known):
        known.marks.rebooted = True
        if (pause := self._api.post(f"/sandboxes/{known.id}/pause", json={"memory": False})).status_code != 409:
            pause.raise_for_status()
        order = {"timeout": LIFETIME_S, "memory": False}
        self._api.post(f"/sandboxes/{known.id}/connect", json=order).raise_for_status()
        known.wrecked = False

    def _harm(self, known):
        # One with checkpoints would come back as a wreck.
        names = [name for name in HOSTILITIES if not (known.checkpointed and name in WRECKS)]
        name = min(self.random.sample(names, len(names)), key=self.hostilities.__getitem__)
        if name in MISDEEDS:
            self._misbehave(known, name)
        elif name in WRECKS:
            self._wreck(known, name)
        else:
            self._stop_runtime(known)

    def _misbehave(self, known, name):
        known.marks.greedy |= name.endswith("hog")
        as_root(known.sandbox, MISDEEDS[name], timeout=30)
        self.hostilities[name] += 1
        self._check(known, "true")

    def _wreck(self, known, name):
        """The pause may be refused. If it is not, it must hold the files."""
        known.wrecked = True
        if name == "inner network":
            as_root(known.sandbox, CONNECT_AN_INNER_NETWORK, timeout=30)
        else:
            damage(known.sandbox, STOP_THE_DAEMON_FOR_GOOD)
            time.sleep(1)
        self.hostilities[name] += 1
        known.paused = known.may_have_woken = True
        self._api.post(f"/sandboxes/{known.id}/pause", json={})
        self._resume(known)

    def _stop_runtime(self, known):
        host = NodeHost(self.cluster, self.cluster.node_of(known.sandbox))
        # It may have left that node by now.
        with suppress(AssertionError):
            host.sh(f"kill -STOP {host.pid_of(known.id)}")
            self.hostilities["stopped runtime"] += 1
        with ThreadPoolExecutor(1) as threads:
            pausing = threads.submit(self._pause, known)
            if self.random.random() < 0.5:
                time.sleep(0.5)
                self._kill(known)
            else:
                pausing.result()

    def _snapshot(self, known):
        snapshot_id = known.sandbox.create_snapshot(**PATIENCE).snapshot_id
        self.snapshots[snapshot_id] = self._marks_now(known)
        if len(self.snapshots) > MOST_SNAPSHOTS:
            oldest = next(iter(self.snapshots))
            del self.snapshots[oldest]
            Sandbox.delete_snapshot(oldest, **PATIENCE)

    def _fork(self, known):
        (child,) = known.sandbox.fork(timeout=LIFETIME_S, **PATIENCE)
        if isinstance(child, Exception):
            raise child
        self.sandboxes.append(Known(child, self._marks_now(known), known.checkpointed))
        self._check(self.sandboxes[-1], "true")

    def _kill(self, known):
        self.sandboxes.remove(known)
        began_s = time.monotonic()
        try:
            found = known.sandbox.kill(**PATIENCE)
        finally:
            self.kills.append((began_s, time.monotonic()))
        if not found:
            # Either it had ended by itself, or the SDK repeated a kill that had worked.
            self._judge_end(known, allowed=("requested",))

    def _marks_now(self, known):
        """What a capture that has just been taken must hold."""
        if known.checkpointed:
            self._has_recovered(known, self._show(known))
        return known.marks.copy()

    def _check(self, known, command, mark=None):
        if known.marks.rebooted:
            command = f"cp -n {FILES} 2>&-; {command}"
        script = f"{command}; for f in {FILES}; do echo $(cat $f 2>/dev/null) .; done"
        found = [set(line.split()[:-1]) for line in known.sandbox.commands.run(script, timeout=15).stdout.splitlines()]
        assert len(found) == 2, found
        if mark:
            known.marks.sure.add(mark)
        if known.checkpointed and any(known.marks.sure - each for each in found):
            self._has_recovered(known, self._show(known))
        for marks in found:
            assert known.marks.sure <= marks, f"{known.id} lost {known.marks.sure - marks}. {self._story(known)}"
            assert marks <= known.marks.tried, f"{known.id} holds another's {marks - known.marks.tried}"

    def _has_recovered(self, known, shown):
        """One that says that it came back from a checkpoint may have lost writes, but none that were durable."""
        if shown.get("recoveredAt") == known.recovered_at:
            return False
        known.recovered_at = shown["recoveredAt"]
        known.marks.sure &= known.durable or set()
        self.tally["came back from a checkpoint"] += 1
        return True

    def _show(self, known, **query):
        return self._api.get(f"/sandboxes/{known.id}", params=query, timeout=15).raise_for_status().json()

    def _look_up(self, known):
        try:
            known.paused = self._show(known)["state"] == "paused"
        except httpx.HTTPStatusError as error:
            if error.response.status_code == 404:
                self.sandboxes.remove(known)
                self._judge_end(known)
        except httpx.TransportError:
            pass

    def _judge_end(self, known, allowed=()):
        (row,) = self._rows("SELECT end_reason FROM sandboxes_sandbox WHERE id = %s", known.id)
        if row["end_reason"] in allowed or (row["end_reason"] == "evicted" and known.marks.greedy):
            return
        assert row["end_reason"] == "node_lost", self._story(known)
        assert not known.paused or known.may_have_woken, f"It was paused. {self._story(known)}"
        assert known.durable is None, f"It had a checkpoint. {self._story(known)}"
        self.tally["ended with its node"] += 1

    def _story(self, known):
        sql = "SELECT at, new_state, reason, node_id, detail FROM sandboxes_event WHERE sandbox_id = %s ORDER BY id"
        return "\n".join([known.id, *(" ".join(map(str, row.values())) for row in self._rows(sql, known.id)[-20:])])

    def _rows(self, sql, *parameters):
        wait_until(self.cluster.postgres.answers, 60, "PostgreSQL")
        return self.cluster.query(sql, *parameters)
