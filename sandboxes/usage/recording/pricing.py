"""Sets and removes the dated prices of the nodes and the store."""

from typing import Any

from django.db import transaction

from aenv_common.api.errors import Conflict
from aenv_common.costs.history import START, History
from aenv_common.costs.prices import HostPrice, StorePrice
from sandboxes.models.usage import Books
from sandboxes.usage import prices
from sandboxes.usage.recording import repricing


def set_price(
    owner: str,
    price: HostPrice | StorePrice,
    since: int | None = None,
    *,
    instead_of: int | None = None,
    seen: str = "",
) -> int:
    """Returns the price's date. Without one, a first price holds from the start and any other from the next minute.

    It replaces a price of the same date, unless it is to take the place of the price dated `instead_of`.
    """
    with transaction.atomic():
        books, old = Books.locked(), prices.history_of(owner)
        prices.check_seen(old, seen)
        new = old.without(instead_of)
        if since is None:
            since = prices.next_minute() if old.prices else START
            if old.at(since) == price:
                return old.date_at(since) or START
            if old.prices and since <= min(old.prices):
                # A first price that is dated in the future has covered the past, and must go on doing so.
                new = new.plus(START, old.at(since))
        if instead_of not in (None, since) and since in old.prices:
            raise Conflict(
                f"There is already a price {prices.from_when(since)}. Correct that one, or choose another time."
            )
        _save(owner, old, new.plus(since, price), books)
    return since


def remove_price(owner: str, since: int | None = None, *, seen: str = "") -> None:
    """The price before it then holds on. Without `since`, every price goes."""
    with transaction.atomic():
        books, old = Books.locked(), prices.history_of(owner)
        prices.check_seen(old, seen)
        if since is not None:
            prices.dated_price(old, since)
        _save(owner, old, History() if since is None else old.without(since), books)


def _save(owner: str, old: History[Any], new: History[Any], books: Books) -> None:
    if owner != prices.STORE:
        repricing.reprice(owner, old, new, books.kept_from)
    prices.save_history(owner, new)
