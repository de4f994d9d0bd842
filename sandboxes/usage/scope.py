"""What a report is about, and which rows hold that period."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import reduce
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone

from aenv_common.api.errors import BadRequest
from sandboxes.models import Label, Node, Team
from sandboxes.models.usage import Books, HostUsage, SandboxUsage, Span, TeamUsage

SPANS = (Span.MINUTE, Span.HOUR, Span.DAY)
DEFAULT_PERIOD = timedelta(days=30)
EARLIEST, LATEST = datetime(2000, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
# In place of a node, for all of them.
CLUSTER = ""


@dataclass(frozen=True)
class Period:
    """In seconds since the epoch, with both ends on the edges of rows that are still kept."""

    start: int
    end: int
    # The shortest span that is kept for all of it.
    finest: Span

    def rows(self, coarsest: Span = Span.DAY) -> Q:
        """The fewest rows that cover it: whole days, and hours and minutes at its ends."""
        ranges, start, end = [], self.start, self.end
        for span, longer in zip(SPANS, (*SPANS[1:], None), strict=True):
            if span == coarsest or longer is None or math.ceil(start / longer) >= end // longer:
                ranges.append((span, start, end))
                break
            inner_start, inner_end = math.ceil(start / longer) * longer, end // longer * longer
            ranges += [(span, start, inner_start), (span, inner_end, end)]
            start, end = inner_start, inner_end
        return reduce(operator.or_, (Q(span=span, start__gte=a, start__lt=b) for span, a, b in ranges if a < b))


@dataclass(frozen=True)
class Scope:
    start: datetime
    end: datetime
    node: Node | None = None
    team: Team | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not EARLIEST <= self.start < self.end <= LATEST:
            raise BadRequest(f"start must be before end, and both from {EARLIEST.year} to {LATEST.year}.")

    @classmethod
    def last(cls, length: timedelta = DEFAULT_PERIOD, **filters: Any) -> "Scope":
        now = timezone.now()
        return cls(now - length, now, **filters)

    @classmethod
    def between(
        cls, start: datetime | None, end: datetime | None, length: timedelta = DEFAULT_PERIOD, **filters: Any
    ) -> "Scope":
        """By default it ends now, and starts `length` before its end."""
        end = end or timezone.now()
        return cls(start or max(end, EARLIEST) - length, end, **filters)

    @property
    def is_whole(self) -> bool:
        """Whether the scope includes every sandbox of its hosts."""
        return self.team is None and not self.metadata

    def period(self) -> Period:
        kept_from, start, end = Books.current().kept_from, self.start.timestamp(), self.end.timestamp()

        first, last = finest_span(kept_from, start), finest_span(kept_from, end)
        return Period(math.floor(start / first) * first, math.ceil(end / last) * last, first)

    def finest_rows(self) -> Q:
        """The most rows that cover the period: each part of it in the shortest span that is still kept."""
        period, kept_from = self.period(), Books.current().kept_from
        rows, end = Q(), period.end
        for span in SPANS:
            start = max(period.start, kept_from.get(str(span), 0))
            rows |= Q(span=span, start__gte=start, start__lt=end)
            end = min(start, end)
        return rows

    def ledger(self, when: Q, *, by_sandbox: bool = False) -> QuerySet[Any]:
        """Its rows of usage, from the small table unless it needs to tell sandboxes or nodes apart."""
        rows: QuerySet[Any] = (SandboxUsage if by_sandbox or self.node or self.metadata else TeamUsage).objects.all()
        if self.node:
            rows = rows.filter(node_id=self.node.id)
        if self.team:
            rows = rows.filter(team_id=str(self.team.id))
        for key, value in self.metadata.items():
            rows = rows.filter(sandbox_id__in=Label.sandboxes_with(key, value))
        return rows.filter(when)

    def hosts(self, when: Q) -> QuerySet[HostUsage]:
        return HostUsage.objects.filter(when, node_id=self.node.id if self.node else CLUSTER)


def one_value_each(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """A metadata filter, from its keys and values."""
    found: dict[str, str] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise BadRequest(
                f"The filter gives {key[:60]!r} two values, and no sandbox has both."
                " Keep one, or leave it out and split the report by that key to compare them."
            )
    return found


def finest_span(kept_from: Mapping[str, int], at: float) -> Span:
    """The shortest span whose rows are still kept for that moment."""
    return next((span for span in SPANS if at >= kept_from.get(str(span), 0)), Span.DAY)


def parse_time(name: str, text: str) -> datetime:
    """ISO 8601, in UTC unless it says otherwise."""
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise BadRequest(f"{name} must be a time such as 2026-07-26T09:00Z, not {text[:40]!r}.") from None
    parsed = parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    if not EARLIEST <= parsed <= LATEST:
        raise BadRequest(f"{name} must be from {EARLIEST.year} to {LATEST.year}.")
    return parsed.astimezone(UTC)


def moment(epoch_s: int) -> datetime:
    return datetime.fromtimestamp(epoch_s, UTC)
