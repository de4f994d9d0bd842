"""The dated prices of the nodes and of the object store, and the providers' price lists."""

import datetime
import hashlib
import json
import math
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict
from decimal import Decimal
from typing import Any

from django.db import transaction
from django.utils import timezone

from aenv_common.api.errors import ApiError, BadRequest, Conflict, NotFound
from aenv_common.costs.history import START, History
from aenv_common.costs.prices import PriceList, StorePrice, bundled, parse_price_list
from aenv_common.costs.wire import to_wire
from sandboxes.models.usage import Books, DatedPrice, Span, StoredPriceList
from sandboxes.usage.ledger import price_of, tariff_of
from sandboxes.usage.scope import moment, parse_time

# In place of a node's ID, as the owner of a price.
STORE = "store"
# What users call `START`.
FROM_THE_START = "start"


def version() -> str:
    """Changes whenever a price does, so that whoever keeps a report's figures can tell that they are stale."""
    dated = list(DatedPrice.objects.order_by("owner", "since").values_list("owner", "since", "tariff"))
    lists = price_lists()
    return digest((dated, lists, _in_force(lists, timezone.now().date()).date))


def digest(prices: object) -> str:
    """Of a history or a price list. An editor sends it back as `seen`, so as not to undo an edit that it never saw."""
    return hashlib.sha256(repr(prices).encode()).hexdigest()[:16]


def next_minute(after_s: float | None = None) -> int:
    """A price changes on a whole minute. This is when one that is set now takes effect."""
    return math.ceil((time.time() if after_s is None else after_s) / Span.MINUTE) * Span.MINUTE


def parse_since(text: str) -> int:
    return START if text == FROM_THE_START else next_minute(parse_time("since", text).timestamp())


def spell_since(since: int) -> str:
    return FROM_THE_START if since == START else to_wire(moment(since))


def from_when(since: int) -> str:
    return "from the start" if since == START else f"from {moment(since):%Y-%m-%d %H:%M} UTC"


def histories(owners: Collection[str] | None = None) -> defaultdict[str, History[Any]]:
    """By a node's ID or `STORE`. What has no price has an empty one."""
    rows = DatedPrice.objects.all() if owners is None else DatedPrice.objects.filter(owner__in=owners)
    found: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for owner, since, tariff in rows.order_by("since").values_list("owner", "since", "tariff"):
        found[owner][since] = _store_price_of(tariff) if owner == STORE else price_of(tariff)
    return defaultdict(History, {owner: History(prices) for owner, prices in found.items()})


def history_of(owner: str) -> History[Any]:
    return histories([owner])[owner]


def dated_price(history: History[Any], since: int) -> Any:
    if since not in history.prices:
        dates = ", ".join(map(spell_since, history.prices))
        others = f"The dates that have one are: {dates}." if dates else "None has been set."
        raise NotFound(f"There is no price {from_when(since)}. {others}")
    return history.prices[since]


def save_history(owner: str, new: History[Any]) -> None:
    """Only for `recording.pricing`, which reprices a node's usage to match."""
    as_text: Any = _store_tariff_of if owner == STORE else tariff_of
    DatedPrice.objects.filter(owner=owner).delete()
    rows = (DatedPrice(owner=owner, since=since, tariff=as_text(price)) for since, price in new.prices.items())
    DatedPrice.objects.bulk_create(rows)


def _store_tariff_of(price: StorePrice) -> str:
    return json.dumps(asdict(price), default="{:f}".format)


def _store_price_of(tariff: str) -> StorePrice:
    saved = json.loads(tariff)
    return StorePrice(currency=saved.pop("currency"), **{name: Decimal(amount) for name, amount in saved.items()})


def check_seen(current: object, seen: str) -> None:
    if seen and seen != digest(current):
        raise ApiError(
            412, "These prices have changed since you opened them, so nothing was saved. Open them again to see how."
        )


def price_lists() -> list[PriceList]:
    """Oldest first. One that an operator has saved replaces the bundled one of the same date."""
    stored = [parse_price_list(row.document) for row in StoredPriceList.objects.all()]
    return sorted({each.date: each for each in (bundled(), *stored)}.values(), key=lambda each: each.date)


def price_list_for(day: datetime.date) -> PriceList:
    """The one in force on that day, or the oldest if none was yet."""
    return _in_force(price_lists(), day)


def _in_force(lists: list[PriceList], day: datetime.date) -> PriceList:
    return next((each for each in reversed(lists) if each.date <= day), lists[0])


def price_list_of(date: datetime.date) -> PriceList:
    lists = price_lists()
    if (found := _in_force(lists, date)).date != date:
        dates = ", ".join(str(each.date) for each in lists)
        raise NotFound(f"There is no price list of {date}. The dates that have one are: {dates}.")
    return found


def save_price_list(prices: PriceList, *, opened: datetime.date | None = None, seen: str = "") -> None:
    """`opened` is the date of the list that it was edited from. Then it replaces no list but that one."""
    with transaction.atomic():
        Books.for_totals()
        known = {each.date: each for each in price_lists()}
        check_seen(known.get(opened or prices.date), seen)
        if opened not in (None, prices.date) and prices.date in known:
            raise Conflict(f"There is already a price list of {prices.date}. Edit that one, or choose another date.")
        StoredPriceList.objects.update_or_create(date=prices.date, defaults={"document": to_wire(prices)})


def delete_price_list(date: datetime.date, *, seen: str = "") -> None:
    with transaction.atomic():
        Books.for_totals()
        check_seen(price_list_of(date), seen)
        if not StoredPriceList.objects.filter(date=date).delete()[0]:
            raise BadRequest(
                f"The price list of {date} comes with aenv. Save one of the same date or a later one instead."
            )
