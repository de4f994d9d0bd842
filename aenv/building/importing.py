"""Imports many images at once. The server holds the queue, so it goes on without us, and a rerun finds it again."""

import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from aenv.building.submitting import Builder, BuildFailed, why_queued
from aenv.client.api import Json
from aenv.display import progress
from aenv.display.text import note
from aenv.errors import CommandError, Unreachable

IMAGE_PREFIX = "docker://"
SUBMITS_AT_ONCE = 4
# The most that `GET /builds` takes.
POLLED_AT_ONCE = 100
POLL_S = 0.5
# Before each new try of a build that the platform failed.
RETRY_DELAYS_S = (6, 30)
REPORT_EVERY_S = 30


class Importable(ABC):
    """Something that the server can make a template of."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What a create calls the template."""

    @property
    def running_limit_s(self) -> float | None:
        """How long a task waits for the build, leaving out its time in the queue."""
        return None

    @abstractmethod
    def submit(self, builder: Builder) -> Json:
        """Starts a build or finds one, and does not wait for it. Gives `templateID`, `buildID` and `status`."""

    def follow(self, builder: Builder, submitted: Json) -> None:
        """Returns once the build is ready."""
        builder.follow(self.name, submitted["templateID"], submitted["buildID"])


@dataclass(frozen=True)
class DockerImage(Importable):
    """`docker://REFERENCE`, whose template the server names and keeps by itself."""

    text: str

    @property
    def name(self) -> str:
        return self.text

    def submit(self, builder: Builder) -> Json:
        return builder.api.call("POST", "/images", image=self.text)


def is_image(template: str) -> bool:
    return template.strip().lower().startswith(IMAGE_PREFIX)


@dataclass(eq=False)
class _Item:
    source: Importable
    # `status` is None until the server has answered.
    row: Json
    retry_delays_s: list[float] = field(default_factory=lambda: list(RETRY_DELAYS_S))


class Import:
    def __init__(self, builder: Builder, sources: Sequence[Importable], *, wait: bool) -> None:
        self._builder, self._wait = builder, wait
        self._items = [_Item(source, {"name": source.name, "status": None}) for source in sources]
        self._pool = ThreadPoolExecutor(SUBMITS_AT_ONCE)
        self._submitting: deque[tuple[_Item, Future[Json]]] = deque()
        # By build ID, oldest first. Two spellings of one image share a build.
        self._building: dict[str, list[_Item]] = {}
        self._retry_at_s: dict[_Item, float] = {}
        # The builds that are still to be looked at in this round through the whole queue.
        self._round: deque[str] = deque()
        self._counts = Counter[str]()
        self._reasons_shown: set[str] = set()
        self._reported_s = time.monotonic()

    def run(self) -> list[Json]:
        """A row for each source, in their order. One failure does not stop the rest. Closes the builder's client."""
        # One plain error for a wrong URL or key, and not one for each image.
        self._builder.api.get("/v2/templates", limit=1)
        try:
            with progress.bar("Pulling", len(self._items)) as bar:
                for item in self._items:
                    self._submit(item)
                while self._step():
                    bar.move_to(self._counts["ready"] + self._counts["error"], len(self._items))
                    self._report()
                    time.sleep(POLL_S)
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)
            # This ends the threads that are waiting for something, at their next request.
            self._builder.api.http.close()
        return [item.row for item in self._items]

    @property
    def skipped(self) -> int:
        """How many were ready before."""
        return self._counts["skipped"]

    def _step(self) -> bool:
        """Returns whether anything is left to wait for."""
        for item, due_s in list(self._retry_at_s.items()):
            if time.monotonic() >= due_s:
                del self._retry_at_s[item]
                self._submit(item)
        while self._submitting and self._submitting[0][1].done():
            self._take_answer(*self._submitting.popleft())
        if self._wait and self._building:
            self._poll()
        if self._submitting:
            return True
        if self._builder.is_out_of_time:
            for item in [*self._retry_at_s, *(item for items in self._building.values() for item in items)]:
                self._end(item, "error", f"{item.source.name} is not ready yet. Run this again to go on.")
            return False
        return self._wait and bool(self._building or self._retry_at_s)

    def _submit(self, item: _Item) -> None:
        submit = partial(item.source.submit, self._builder)
        self._submitting.append((item, self._pool.submit(self._builder.patiently, submit)))

    def _take_answer(self, item: _Item, answer: Future[Json]) -> None:
        try:
            item.row |= {name: answer.result()[name] for name in ("templateID", "buildID", "status")}
        except Unreachable:
            raise
        except CommandError as error:
            return self._fail(item, error)
        if item.row["status"] == "ready":
            self._counts.update(["ready", "skipped"])
        elif item.row["status"] == "error":
            self._learn_failure(item)
        else:
            self._building.setdefault(item.row["buildID"], []).append(item)

    def _poll(self) -> None:
        """Looks at the head of the queue, where builds end, and at a share of the rest, in case the head is stuck."""
        self._look_at(list(islice(self._building, POLLED_AT_ONCE)))
        self._round = self._round or deque(islice(self._building, POLLED_AT_ONCE, None))
        share = [self._round.popleft() for _ in range(min(POLLED_AT_ONCE, len(self._round)))]
        if unfinished := [build_id for build_id in share if build_id in self._building]:
            self._look_at(unfinished)

    def _look_at(self, build_ids: list[str]) -> None:
        answer = self._builder.patiently(lambda: self._builder.api.get("/builds", buildIDs=",".join(build_ids)))
        states = {state["buildID"]: state for state in answer}
        for build_id in build_ids:
            # A build that is missing went with its template.
            state = states.get(build_id, {"status": "error"})
            if state["status"] == "ready":
                for item in self._building.pop(build_id):
                    self._end(item, "ready")
            elif state["status"] == "error":
                for item in self._building.pop(build_id):
                    self._learn_failure(item)
            elif (reason := why_queued(state)) and reason not in self._reasons_shown:
                self._reasons_shown.add(reason)
                note(reason)

    def _learn_failure(self, item: _Item) -> None:
        try:
            item.source.follow(self._builder, item.row)
        except CommandError as error:
            self._fail(item, error)

    def _fail(self, item: _Item, error: CommandError) -> None:
        may_pass = isinstance(error, BuildFailed) and error.by_platform and not error.cancelled
        if may_pass and self._wait and item.retry_delays_s:
            note(f"{error} Trying again.")
            self._retry_at_s[item] = time.monotonic() + item.retry_delays_s.pop(0)
        else:
            self._end(item, "error", str(error))

    def _end(self, item: _Item, status: str, error: str | None = None) -> None:
        item.row |= {"status": status} | ({"error": error} if error else {})
        self._counts[status] += 1

    def _report(self) -> None:
        """For a log file, where there is no bar."""
        if time.monotonic() - self._reported_s >= REPORT_EVERY_S and not progress.is_shown():
            self._reported_s = time.monotonic()
            note(f"{self._counts['ready']} of {len(self._items)} are ready, and {self._counts['error']} failed.")
