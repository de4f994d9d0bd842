"""What the object store holds and is asked, and what that costs."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from django.db import transaction
from django.db.models import F, Q

from aenv_common.costs.history import History
from aenv_common.costs.money import rounded
from aenv_common.costs.prices import HOURS_A_MONTH, PriceList, StorePrice
from aenv_common.store.objects import ObjectStore, tally
from aenv_common.store.objects.base import MAX_DELETED_AT_ONCE
from sandboxes.models.usage import Books, Span, StoreSize, StoreUsage
from sandboxes.usage.prices import STORE, history_of
from sandboxes.usage.scope import Period

GIB = 2**30


@dataclass(frozen=True)
class StoreBill:
    """Requests are None if none were counted, as with a folder. Costs are None while the store has no price."""

    # The last measurement before the period's end.
    stored_bytes: int | None
    gib_hours: Decimal
    reads: int | None
    writes: int | None
    read_bytes: int | None
    storage_cost: Decimal | None
    request_cost: Decimal | None
    traffic_cost: Decimal | None

    @property
    def cost(self) -> Decimal | None:
        costs = [each for each in (self.storage_cost, self.request_cost, self.traffic_cost) if each is not None]
        return sum(costs, Decimal(0)) if costs else None


def record_size(stored_bytes: int) -> None:
    latest = StoreSize.objects.order_by("at").last()
    if latest is None or latest.stored_bytes != stored_bytes:
        StoreSize.objects.update_or_create(at=int(time.time()), defaults={"stored_bytes": stored_bytes})


def record_requests(store: ObjectStore) -> None:
    """Moves the processes' reports from the store into the database."""
    names = [each.name for each in store.list(tally.KIND)]
    if names:
        _count(names)
    for first in range(0, len(names), MAX_DELETED_AT_ONCE):
        store.delete([f"{tally.KIND}/{name}" for name in names[first : first + MAX_DELETED_AT_ONCE]])


def prune(before_s: int) -> None:
    StoreUsage.objects.filter(start__lt=before_s).delete()
    # The last of the old sizes still held afterwards.
    if last := StoreSize.objects.filter(at__lt=before_s).order_by("at").last():
        StoreSize.objects.filter(at__lt=last.at).delete()


def bill(period: Period, prices: PriceList, currency: str) -> StoreBill:
    """Each measured size holds until the next. An hour's requests count in the period in which that hour ends.

    They have the price with which that hour began, so that a new price leaves those that were already made alone.
    """
    end_s = min(period.end, int(time.time()))
    sizes = StoreSize.objects.filter(at__lte=end_s).order_by("at").values_list("at", "stored_bytes")
    steps = [*filter(None, [sizes.filter(at__lte=period.start).last()]), *sizes.filter(at__gt=period.start)]
    gib_hours = _gib_hours(steps, period.start, end_s)

    first_hour = period.start - period.start % Span.HOUR
    # The hour that is under way has its requests so far.
    ended = Q() if period.end > time.time() else Q(start__lte=period.end - Span.HOUR)
    rows = StoreUsage.objects.filter(ended, start__gte=first_hour).values_list("start", *tally.Counts._fields)
    hours = {start: tally.Counts(*counted) for start, *counted in rows}
    counts = tally.Counts(*map(sum, zip(*hours.values(), strict=True)))

    history: History[StorePrice] = history_of(STORE)
    storage = requests = traffic = Fraction()
    for first, last, price in history.stretches(first_hour, period.end):
        rate = prices.convert(Fraction(1), price.currency, currency)
        held = _gib_hours(steps, max(first, period.start), min(last, end_s))
        storage += rate * held * Fraction(price.gib_month) / Fraction(HOURS_A_MONTH)
        made = tally.Counts(*map(sum, zip(*(hours[at] for at in hours if first <= at < last), strict=True)))
        requests += rate * (made.reads * Fraction(price.thousand_reads) + made.writes * Fraction(price.thousand_writes))
        traffic += rate * made.read_bytes * Fraction(price.gib_read)
    costs = [rounded(amount) if history.prices else None for amount in (storage, requests / 1000, traffic / GIB)]
    return StoreBill(
        stored_bytes=steps[-1][1] if steps else None,
        gib_hours=rounded(gib_hours, 9),
        reads=counts.reads if hours else None,
        writes=counts.writes if hours else None,
        read_bytes=counts.read_bytes if hours else None,
        storage_cost=costs[0],
        request_cost=costs[1],
        traffic_cost=costs[2],
    )


def _gib_hours(steps: Sequence[tuple[int, int]], start_s: int, end_s: int) -> Fraction:
    """`steps` are times and the sizes that were measured then, oldest first."""
    edges = [*(min(max(at, start_s), end_s) for at, _ in steps), end_s]
    return Fraction(sum(size * (edges[n + 1] - edges[n]) for n, (_, size) in enumerate(steps)), GIB * Span.HOUR)


def _count(names: Collection[str]) -> None:
    with transaction.atomic():
        books = Books.for_totals()
        by_hour: dict[int, tally.Counts] = {}
        # A report that was counted stays in the store if its deletion failed.
        for at_s, counts in filter(None, map(tally.parse, set(names).difference(books.counted_tallies or ()))):
            hour = at_s - at_s % Span.HOUR
            by_hour[hour] = counts.plus(by_hour.get(hour, tally.Counts()))
        for hour, counts in by_hour.items():
            StoreUsage.objects.get_or_create(start=hour)
            additions = {name: F(name) + count for name, count in counts._asdict().items()}
            StoreUsage.objects.filter(start=hour).update(**additions)
        books.counted_tallies = sorted(names)
        books.save(update_fields=["counted_tallies"])
