"""The overview's figures."""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import Count, Sum, TextField
from django.db.models.functions import Cast, Substr
from django.utils import timezone

from sandboxes.console.queries.search import condition, parse
from sandboxes.console.standing import STANDINGS
from sandboxes.models import Event, Sandbox, Team
from sandboxes.states import AWAKE, Reason, State

# For each period: its length, and the length of a chart's step.
PERIODS = {
    "15m": (timedelta(minutes=15), timedelta(minutes=1)),
    "1h": (timedelta(hours=1), timedelta(minutes=1)),
    "6h": (timedelta(hours=6), timedelta(minutes=5)),
    "24h": (timedelta(hours=24), timedelta(minutes=20)),
}
MAX_TIMINGS = 20_000


def percentile(ordered: list[float], rank: int) -> float | None:
    return ordered[math.ceil(len(ordered) * rank / 100) - 1] if ordered else None


@dataclass(frozen=True)
class Latency:
    operation: str
    query: str
    ordered_ms: list[float]
    # One for each step of the period.
    p95_ms: list[float | None]

    @property
    def percentiles_ms(self) -> list[float | None]:
        return [percentile(self.ordered_ms, rank) for rank in (50, 95, 99)]


class Health:
    def __init__(self, team: Team, period: str) -> None:
        self.team, self.period = team, period
        self.sandboxes = Sandbox.objects.of(team)
        self.length, self.step = PERIODS[period]
        self.since = timezone.now() - self.length
        step_s = self.step.total_seconds()
        self._first = datetime.fromtimestamp(self.since.timestamp() // step_s * step_s, UTC)
        self.steps = [self._first + self.step * index for index in range(self.length // self.step + 1)]

    def _step_of(self, moment: datetime) -> int:
        return min((moment - self._first) // self.step, len(self.steps) - 1)

    def starts(self) -> tuple[list[int], list[int]]:
        """How many started in each step, and how many of those have failed."""
        # Both databases spell a time in UTC, and SQLite would truncate one by calling Python for each row.
        minute = Substr(Cast("created_at", TextField()), 1, 16)
        rows = self.sandboxes.filter(created_at__gt=self.since).values(minute=minute)
        started, failed = [0] * len(self.steps), [0] * len(self.steps)
        for row in rows.annotate(started=Count("*"), failed=Count("id", filter=STANDINGS["failed"])):
            step = self._step_of(datetime.fromisoformat(row["minute"]).replace(tzinfo=UTC))
            started[step] += row["started"]
            failed[step] += row["failed"]
        return started, failed

    def latencies(self) -> list[Latency]:
        """The latencies of the newest `MAX_TIMINGS` creates, forks and resumes."""
        events = Event.objects.filter(
            sandbox__team=self.team,
            sandbox__hidden=False,
            at__gt=self.since,
            old_state__in=(State.STARTING, State.RESUMING),
            new_state=State.RUNNING,
        )
        timings: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in self.steps])
        newest = events.order_by("-at").values_list("at", "old_state", "reason", "duration_ms")[:MAX_TIMINGS]
        for at, old_state, reason, duration_ms in newest:
            operation = "resume" if old_state == State.RESUMING else "fork" if reason == Reason.FORK else "create"
            timings[operation][self._step_of(at)].append(duration_ms)
        queries = {"create": "-is:fork age<", "resume": "resumed<", "fork": "is:fork age<"}
        return [
            Latency(
                operation,
                query + self.period,
                sorted(each for step in timings[operation] for each in step),
                [percentile(sorted(step), 95) for step in timings[operation]],
            )
            for operation, query in queries.items()
        ]

    def memory(self) -> dict[str, Any]:
        awake = self.sandboxes.filter(state__in=AWAKE)
        return awake.aggregate(promised=Sum("memory_mib", default=0) * 2**20, used=Sum("gauge__memory_used_bytes"))

    def expired_count(self) -> int:
        return self.sandboxes.filter(condition(parse(self.expired_query))).count()

    @property
    def expired_query(self) -> str:
        return f"reason:expired ended<{self.period}"
