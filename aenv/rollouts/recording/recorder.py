"""A run as the server records it. Once it has been made, nothing here raises or waits."""

import atexit
import itertools
import os
import secrets
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from aenv import settings
from aenv.connection import Connection
from aenv.rollouts.failures import Failure, SetupError, describe
from aenv.rollouts.recording import records, redaction
from aenv.rollouts.recording.keeping import Keep
from aenv.rollouts.recording.results import Place, Rollout
from aenv.rollouts.recording.sender import Sender, State

HARNESS = "aenv.rollouts"
MAX_RUN_NAME_CHARS = 200
MAX_PLANNED = 2**53
# How long a run's end waits for its last records, and how long if it was cancelled.
FLUSH_S = 10.0
CANCELLED_FLUSH_S = 1.0
_SWITCHES = {"": True, "true": True, "1": True, "false": False, "0": False}


def new_run_id() -> str:
    return f"run-{secrets.token_hex(8)}"


class Recorder:
    def __init__(
        self,
        connection: Connection,
        name: str,
        *,
        run_id: str | None = None,
        harness: str = HARNESS,
        planned: int | None = None,
        keep: Keep | None = None,
        is_on: bool = True,
    ) -> None:
        if planned is not None and (type(planned) is not int or not 1 <= planned <= MAX_PLANNED):
            raise ValueError(f"planned must be a whole number of rollouts, at least 1, not {planned!r}.")
        if not isinstance(keep, Keep | None):
            raise TypeError(f"keep takes a Keep, such as Keep(count=20), not {keep!r}.")
        if keep and not is_on:
            raise ValueError("States are kept with their rollouts' records. Drop either keep or record=False.")
        if (switch := settings.read().record.strip().lower()) not in _SWITCHES:
            raise ValueError(f"AENV_RECORD must be true or false, not {switch!r}.")
        redaction.learn(os.environ)
        self.run_id, self.planned = run_id or new_run_id(), planned
        about_run = {"name": records.as_name(name, MAX_RUN_NAME_CHARS), "harness": harness, "planned": planned}
        self.sender = Sender(connection, self.run_id, about_run)
        # How many rollouts have ended.
        self.count = 0
        # What a shared one tells the server when its process ends.
        self.was_interrupted = False
        self._keep, self._kept = keep, 0
        self._groups = itertools.count(1)
        self._indexes = defaultdict[str, Iterator[int]](itertools.count)
        self._lock = threading.Lock()
        if not (is_on and _SWITCHES[switch]):
            self.sender.stop()

    def start(self) -> None:
        """Called when a rollout starts, so that a run which has none is not listed."""
        try:
            self.sender.start()
        except RuntimeError as error:
            self.sender.warn_of_loss(describe(error))

    def new_group(self, kind: str = "group") -> Place:
        self.start()
        return Place(f"{kind}-{next(self._groups)}")

    def next_index(self, group: str) -> int:
        """For a harness that does not number the rollouts of a group."""
        return next(self._indexes[group])

    def add(self, task: str, rollout: Rollout[Any], place: Place, snapshot_id: str | None = None) -> bool:
        """Gives the rollout its `id`. True if the record is on its way, and with it the snapshot to keep."""
        with self._lock:
            self.count += 1
            rollout.id = rollout.id or str(self.count)
        if self.sender.is_stopped:
            if self._keep:
                self.warn_not_kept("Recording is off.")
            return False
        keep = {"snapshotID": snapshot_id, "seconds": self._keep.seconds} if self._keep and snapshot_id else None
        try:
            return self.sender.add(records.encode(task, rollout, place, keep))
        except Exception as error:
            self.sender.warn_of_loss(f"One could not be written down: {describe(error)}")
            return False

    def add_unstarted(self, task: str, error: Exception, place: Place, count: int = 1) -> list[Rollout[Any]]:
        """Records the rollouts that a failed set-up has prevented."""
        failure = Failure.of(error, "policy")
        if failure.source != "infrastructure" and not isinstance(error, SetupError):
            failure = Failure("policy", SetupError(f"The set-up raised {type(error).__name__}: {describe(error)}"))
        rollouts = [Rollout[Any](index, failure=failure) for index in range(count)]
        for rollout in rollouts:
            self.add(task, rollout, place)
        return rollouts

    @property
    def may_keep(self) -> bool:
        return self._keep is not None and self._kept < self._keep.count and not self.sender.is_stopped

    def claim_keeping(self, rollout: Rollout[Any]) -> bool:
        """Whether its state is to be kept. If so, it counts as kept until `release_keeping`."""
        try:
            if not (self._keep and self.may_keep and self._keep.when(rollout)):
                return False
        except Exception as error:
            self.warn_not_kept(f"Keep's `when` raised {type(error).__name__}: {describe(error)}.")
            return False
        with self._lock:
            has_room = self.may_keep
            self._kept += has_room
            return has_room

    def release_keeping(self) -> None:
        with self._lock:
            self._kept -= 1

    def warn_not_kept(self, cause: str) -> None:
        self.sender.warn_once("keep", f"A final state of {self.run_id} is not kept. {cause}")


_shared: dict[Hashable, Recorder] = {}
_sharing = threading.Lock()
# A forked child has none of its parent's threads.
os.register_at_fork(after_in_child=_shared.clear)


def shared_recorder(connection: Connection, name: str, **options: Any) -> Recorder:
    """This process's one recorder with these arguments, for a harness that never says when its run is over."""
    key = (connection, name, *sorted(options.items()))
    with _sharing:
        if key not in _shared or _shared[key].sender.is_finished:
            _shared[key] = Recorder(connection, name, **options)
        return _shared[key]


@atexit.register
def finish_shared() -> None:
    # Python sets the first when an exception ends the program, and the second in an interactive session.
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    recorders, deadline_s = list(_shared.values()), time.monotonic() + FLUSH_S
    _shared.clear()
    for recorder in recorders:
        state: State = "interrupted" if has_crashed or recorder.was_interrupted else "finished"
        recorder.sender.finish(state)
    for recorder in recorders:
        recorder.sender.flush_blocking(deadline_s)
        recorder.sender.stop()
