"""The prices that one thing has had. Times are seconds since the epoch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Generic, TypeVar

Price = TypeVar("Price")
# The date of a first price that was given none.
START = 0


@dataclass(frozen=True)
class History(Generic[Price]):
    """Each price holds from its date until the next one's. The earliest also holds for all that came before it."""

    prices: Mapping[int, Price] = field(default_factory=dict)

    @property
    def changes(self) -> list[int]:
        """When one price gives way to another, oldest first."""
        return sorted(self.prices)[1:]

    def last_change(self, at: int) -> int:
        """The latest change up to that moment, or `START`."""
        return max((since for since in self.changes if since <= at), default=START)

    def date_at(self, at: int) -> int | None:
        """The date of the price that holds at that moment."""
        return self.last_change(at) or min(self.prices, default=None)

    def at(self, at: int) -> Price | None:
        since = self.date_at(at)
        return None if since is None else self.prices[since]

    def stretches(self, start: int, end: int) -> Iterator[tuple[int, int, Price]]:
        """A period in parts that have one price each. Nothing if there is no price."""
        edges = [start, *(since for since in self.changes if start < since < end), end]
        for first, last in pairwise(edges):
            if (price := self.at(first)) is not None:
                yield first, last, price

    def without(self, since: int | None) -> "History[Price]":
        return History({date: price for date, price in self.prices.items() if date != since})

    def plus(self, since: int, price: Price) -> "History[Price]":
        return History(dict(sorted({**self.prices, since: price}.items())))
