"""A worker's claim on one build: a lease that it keeps renewing, and without which its writes have no effect."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import connection, transaction
from django.db.models import QuerySet
from django.utils import timezone

from aenv_common.api.errors import ApiError
from templates_app import builds, catalogue, queues, recipes
from templates_app.errors import BuildError, BuildOutage, QuotaSpent
from templates_app.models import Build, LogLine, Status, Tag, Template
from templates_app.recipes import Recipe, Stage

LEASE_S = 30
RENEW_EVERY_S = 2
MAX_LINE_LENGTH = 2000
MAX_OUTPUT_LINES = 20_000
LINES_PER_WRITE = 100
# For a registry that does not say when its quota returns. The wait doubles at each refusal.
FIRST_QUOTA_WAIT = timedelta(minutes=1)
MAX_QUOTA_DOUBLINGS = 5
# Escape sequences and control characters, which would drive the terminal that shows the log.
UNPRINTABLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

logger = logging.getLogger(__name__)


class Superseded(Exception):
    """The build was deleted, cancelled, timed out or went to another worker, so this one must stop writing to it."""


def printable(text: str) -> str:
    return UNPRINTABLE.sub("", text)


def _lease_end() -> datetime:
    return timezone.now() + timedelta(seconds=LEASE_S * settings.AENV_TIMEOUT_SCALE)


def claim_next() -> "Job | None":
    while build := queues.next_build():
        unchanged = queues.due().filter(pk=build.pk, attempt=build.attempt, updated_at=build.updated_at)
        if unchanged.update(attempt=build.attempt + 1, lease_until=_lease_end(), due_at=None, quota="", waiting_for=""):
            queues.count_turn(build)
            build.attempt += 1
            return Job(build)
    return None


class Job:
    def __init__(self, build: Build) -> None:
        self.build = build
        self._output_lines = 0
        self._started_s = time.monotonic()
        self._lost = threading.Event()
        self._renewal_callbacks: list[Callable[[bool], None]] = []

    @property
    def recipe(self) -> Recipe:
        return recipes.load(Recipe, self.build.recipe or {})

    def run(self, work: Callable[["Job"], None]) -> None:
        """Keeps the lease while `work` runs, and records how the build ended."""
        done = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=(done,), daemon=True)
        renewer.start()
        try:
            if self.build.attempt > self.build.postponements + 1 and not self.build.quota:
                self.log("The last worker stopped. Resuming from the cached steps.", level="warn")
            work(self)
            self._succeed()
        except QuotaSpent as error:
            self._postpone(error)
        except (BuildError, ApiError) as error:
            is_outage = isinstance(error, ApiError) and (error.status == 429 or error.status >= 500)
            builds.fail(self._held(), printable(str(error)), by_platform=is_outage or isinstance(error, BuildOutage))
        except Superseded:
            pass
        except Exception:
            if self._held().exists():
                logger.exception("Build %s failed", self.build.id)
            builds.fail(self._held(), "aenv hit an internal error. The operator will find it in the worker's log.")
        finally:
            done.set()
            renewer.join()

    def check(self) -> None:
        """Raises `Superseded` if the lease is lost. Cheap enough to call in a loop."""
        if self._lost.is_set():
            raise Superseded

    @contextmanager
    def on_renewal(self, callback: Callable[[bool], None]) -> Iterator[None]:
        """At each renewal of the lease, another thread calls `callback` with whether the build is still ours."""
        self._renewal_callbacks.append(callback)
        try:
            yield
        finally:
            self._renewal_callbacks.remove(callback)

    def save(self, **fields: Any) -> None:
        if not self._held().update(updated_at=timezone.now(), lease_until=_lease_end(), **fields):
            raise Superseded
        for name, value in fields.items():
            setattr(self.build, name, value)

    def save_result(self, stage: Stage) -> None:
        self.save(root=recipes.dump(stage.root), **{name: getattr(stage, name) for name in recipes.CONFIGURATION})

    def log(self, message: str, *, level: str = "info") -> None:
        self._write([message], level)

    def log_output(self, lines: list[str]) -> None:
        """Logs a step's output, up to `MAX_OUTPUT_LINES` for the whole build."""
        room = max(0, MAX_OUTPUT_LINES - self._output_lines)
        self._output_lines += len(lines)
        kept = lines[:room]
        for start in range(0, len(kept), LINES_PER_WRITE):
            began_s = time.monotonic()
            self._write(kept[start : start + LINES_PER_WRITE], "info")
            # SQLite has one writer and no queue for it, so writes without a gap would shut everyone else out.
            time.sleep(min(2 * (time.monotonic() - began_s), 1))
        if 0 < room <= len(lines):
            self.log(f"The steps have printed {MAX_OUTPUT_LINES} lines. The rest is left out.", level="warn")

    def _write(self, messages: Iterable[str], level: str) -> None:
        lines = [
            LogLine(build=self.build, level=level, step=self.build.step, message=printable(text[:MAX_LINE_LENGTH]))
            for text in messages
        ]
        with transaction.atomic():
            # The row's lock also makes lines appear in the order of their IDs, which readers page by.
            self.save()
            LogLine.objects.bulk_create(lines)

    def _held(self) -> QuerySet[Build]:
        return queues.under_way().filter(pk=self.build.pk, attempt=self.build.attempt, lease_until__isnull=False)

    def _postpone(self, spent: QuotaSpent) -> None:
        build, reason = self.build, printable(str(spent))
        until = spent.until or timezone.now() + FIRST_QUOTA_WAIT * 2 ** min(build.postponements, MAX_QUOTA_DOUBLINGS)
        with suppress(Superseded), transaction.atomic():
            self.log(f"Waiting until {until:%Y-%m-%d %H:%M:%S} UTC or later. {reason}", level="warn")
            waiting = {"due_at": until, "quota": spent.quota, "waiting_for": reason}
            self._held().update(lease_until=None, postponements=build.postponements + 1, **waiting)
        queues.hold(build.queue_id, spent.quota, until)

    def _succeed(self) -> None:
        build = self.build
        with transaction.atomic():
            Template.objects.filter(pk=build.template_id).update(updated_at=timezone.now())
            self.log(f"The template is ready after {time.monotonic() - self._started_s:.1f} s")
            builds.end(self._held(), Status.READY)
            # Of two builds of one name, the one requested later keeps the tag, whichever ends first.
            wanted = Tag.objects.filter(template=build.template_id, name__in=build.wanted_tags)
            newer = wanted.filter(build__created_at__gt=build.created_at)
            catalogue.assign_tags(build, set(build.wanted_tags) - set(newer.values_list("name", flat=True)))

    def _renew_until(self, done: threading.Event) -> None:
        while not done.wait(RENEW_EVERY_S):
            try:
                if not self._renew():
                    self._lost.set()
                for callback in list(self._renewal_callbacks):
                    callback(not self._lost.is_set())
            except Exception:
                logger.exception("Could not renew the lease of build %s", self.build.id)
                connection.close()
        connection.close()

    def _renew(self) -> bool:
        limit_s = settings.AENV_BUILD_TIMEOUT_S * settings.AENV_TIMEOUT_SCALE
        if time.monotonic() - self._started_s > limit_s:
            builds.fail(
                self._held(),
                f"The build ran past its limit of {limit_s:.0f} s. Build it again to go on from the last "
                "finished step, or have the operator raise AENV_BUILD_TIMEOUT_S.",
                by_platform=False,
            )
        return bool(self._held().update(lease_until=_lease_end()))
