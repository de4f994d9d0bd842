"""Adding to the tables of sums, and reading them by group."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from django.db.models import QuerySet, Sum

from aenv_common.costs.prices import HostPrice
from sandboxes.db.upserts import upsert
from sandboxes.models.usage import SandboxUsage, TeamUsage

# In place of a team, for the capacity that no sandbox used.
IDLE = ""
UNPRICED = ""
SANDBOX_COLUMNS = ("span", "start", "team_id", "tariff", "node_id", "sandbox_id", "template")


class Sums(NamedTuple):
    """The columns of `Ledger` that add up: its share, and then `Consumption`'s fields in their order."""

    share_us: int = 0
    running_ms: int = 0
    hibernated_ms: int = 0
    paused_ms: int = 0
    running_cpu_ms: int = 0
    hibernated_cpu_ms: int = 0
    paused_cpu_ms: int = 0
    running_mib_s: int = 0
    hibernated_mib_s: int = 0
    paused_mib_s: int = 0
    cpu_us: int = 0
    memory_mib_s: int = 0
    disk_mib_s: int = 0
    received_bytes: int = 0
    sent_bytes: int = 0

    @classmethod
    def total(cls, parts: Iterable["Sums"]) -> "Sums":
        return cls(*map(sum, zip(*parts, strict=True)))

    def negated(self) -> "Sums":
        return Sums(*(-amount for amount in self))

    @property
    def sandbox_ms(self) -> int:
        """A hibernated sandbox is running as far as its user knows, and keeps its allocation. A paused one is not."""
        return self.running_ms + self.hibernated_ms

    @property
    def allocated_cpu_ms(self) -> int:
        return self.running_cpu_ms + self.hibernated_cpu_ms

    @property
    def allocated_mib_s(self) -> int:
        return self.running_mib_s + self.hibernated_mib_s


def tariff_of(price: HostPrice | None) -> str:
    if price is None:
        return UNPRICED
    return json.dumps([f"{price.amount.normalize():f}", price.currency, f"{price.hours.normalize():f}"])


@lru_cache(maxsize=1024)
def price_of(tariff: str) -> HostPrice:
    amount, currency, hours = json.loads(tariff)
    return HostPrice(Decimal(amount), currency, Decimal(hours))


def sums_by(rows: QuerySet[Any], *columns: str) -> dict[tuple[Any, ...], Sums]:
    grouped = rows.values_list(*columns).annotate(*(Sum(name) for name in Sums._fields)).order_by()
    return {tuple(row[: len(columns)]): Sums(*map(int, row[len(columns) :])) for row in grouped}


class Additions:
    """Amounts to add to rows of one table, which need not exist yet."""

    def __init__(self, model: type[SandboxUsage | TeamUsage], columns: Sequence[str]) -> None:
        self._model = model
        self._columns = columns
        self._rows: Mapping[tuple[object, ...], list[Sums]] = defaultdict(list)

    def add(self, row: tuple[object, ...], sums: Sums) -> None:
        self._rows[row].append(sums)

    def totals(self) -> list[tuple[Any, Sums]]:
        return [(row, Sums.total(parts) if parts[1:] else parts[0]) for row, parts in self._rows.items()]

    def write(self) -> None:
        rows = [row + sums for row, sums in self.totals()]
        added = {name: f"existing.{name} + excluded.{name}" for name in Sums._fields}
        upsert(self._model, [*self._columns, *Sums._fields], rows, self._model.KEY, added)
