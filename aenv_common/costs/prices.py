"""What a host costs, and what providers charge."""

import datetime
import json
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from functools import cache
from importlib.resources import files
from typing import Any

from aenv_common.costs.money import Invalid, check_currency, check_number

PRICE_LIST_FORMAT = 1
HOURS_A_MONTH = Decimal(720)
STATES = ("running", "hibernated", "paused")
CPU_RULES = ("size", "active")
MAX_PROVIDERS = 50
MAX_NAME_CHARS = 100


@dataclass(frozen=True)
class HostPrice:
    """`amount` for every `hours`, so that neither a monthly nor an hourly price has to be rounded."""

    amount: Decimal
    currency: str
    hours: Decimal = HOURS_A_MONTH

    def __post_init__(self) -> None:
        check_number("A host's price", self.amount, may_be_zero=True)
        check_number("The hours that a price is for", self.hours)
        check_currency(self.currency)

    @property
    def hourly(self) -> Fraction:
        return Fraction(self.amount) / Fraction(self.hours)

    def __str__(self) -> str:
        return f"{self.amount:f} {self.currency} for {self.hours:f} hours"


@dataclass(frozen=True)
class StorePrice:
    currency: str
    # For keeping a GiB for `HOURS_A_MONTH`.
    gib_month: Decimal
    thousand_reads: Decimal = Decimal(0)
    thousand_writes: Decimal = Decimal(0)
    # For the traffic out of the store.
    gib_read: Decimal = Decimal(0)

    def __post_init__(self) -> None:
        check_currency(self.currency)
        for amount in (self.gib_month, self.thousand_reads, self.thousand_writes, self.gib_read):
            check_number("Each of the store's prices", amount, may_be_zero=True)

    def __str__(self) -> str:
        return (
            f"{self.gib_month:f} {self.currency} a GiB-month, {self.thousand_reads:f} for 1,000 reads, "
            f"{self.thousand_writes:f} for 1,000 writes and {self.gib_read:f} a GiB read"
        )


@dataclass(frozen=True)
class Provider:
    name: str
    currency: str
    cpu_hour: Decimal
    memory_gib_hour: Decimal
    # "size" bills every vCPU that a sandbox has, and "active" only the CPU time that it uses.
    cpu_rule: str
    # The states in which a sandbox's size is billed.
    billed_states: tuple[str, ...]

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_NAME_CHARS):
            raise Invalid(f"name must be 1 to {MAX_NAME_CHARS} printable characters.")
        check_currency(self.currency)
        check_number("cpuHour", self.cpu_hour, may_be_zero=True)
        check_number("memoryGiBHour", self.memory_gib_hour, may_be_zero=True)
        if self.cpu_rule not in CPU_RULES:
            raise Invalid(f"cpuRule must be {' or '.join(CPU_RULES)}.")
        states = self.billed_states
        if "running" not in states or any(state not in STATES for state in states) or len(set(states)) < len(states):
            raise Invalid("billedStates must list running, and may add hibernated and paused, once each.")

    @property
    def rule(self) -> str:
        what = "active CPU and memory size" if self.cpu_rule == "active" else "size"
        return f"{what}, while {' or '.join(state for state in STATES if state in self.billed_states)}"


@dataclass(frozen=True, kw_only=True)
class PriceList:
    format: int = PRICE_LIST_FORMAT
    date: datetime.date
    cny_per_usd: Decimal
    providers: tuple[Provider, ...]

    def __post_init__(self) -> None:
        check_number("cnyPerUsd", self.cny_per_usd)
        if len({provider.name for provider in self.providers}) < len(self.providers):
            raise Invalid("Each provider needs a name of its own.")

    def convert(self, amount: Fraction, source: str, target: str) -> Fraction:
        in_cny = {"CNY": Fraction(1), "USD": Fraction(self.cny_per_usd)}
        return amount * in_cny[source] / in_cny[target]


@cache
def bundled() -> PriceList:
    return parse_price_list(json.loads(files(__package__).joinpath("prices.json").read_bytes()))


def parse_price_list(document: object) -> PriceList:
    """From JSON as `wire.to_wire` writes it."""
    if isinstance(document, Mapping) and document.get("format", PRICE_LIST_FORMAT) != PRICE_LIST_FORMAT:
        found = str(document["format"])[:20]
        raise Invalid(f"The price list is in format {found}, and this aenv reads {PRICE_LIST_FORMAT}.")
    fields = _fields(document, ("date", "cnyPerUsd", "providers"), optional=("format",))
    try:
        date = datetime.date.fromisoformat(fields["date"])
    except (TypeError, ValueError):
        raise Invalid("date must be a day, such as 2026-07-26.") from None
    entries = fields["providers"]
    if not isinstance(entries, list) or not 0 < len(entries) <= MAX_PROVIDERS:
        raise Invalid(f"providers must be a list of 1 to {MAX_PROVIDERS} providers.")
    providers = []
    for index, entry in enumerate(entries):
        try:
            providers.append(_parse_provider(entry))
        except Invalid as error:
            raise Invalid(f"providers.{index}: {error}") from None
    return PriceList(date=date, cny_per_usd=_number(fields, "cnyPerUsd"), providers=tuple(providers))


def _parse_provider(entry: object) -> Provider:
    fields = _fields(entry, ("name", "currency", "cpuHour", "memoryGiBHour", "cpuRule", "billedStates"))
    states = fields["billedStates"]
    return Provider(
        fields["name"],
        fields["currency"],
        _number(fields, "cpuHour"),
        _number(fields, "memoryGiBHour"),
        fields["cpuRule"],
        tuple(states) if isinstance(states, list) else (),
    )


def _fields(document: object, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> Mapping[str, Any]:
    if not isinstance(document, Mapping):
        raise Invalid(f"An object with {', '.join(required)} is expected.")
    for name in document:
        if name not in (*required, *optional):
            raise Invalid(f"{name[:100]!r} is not supported. The fields are {', '.join(required)}.")
    for name in required:
        if name not in document:
            raise Invalid(f"{name} is missing.")
    return document


def _number(fields: Mapping[str, Any], name: str) -> Decimal:
    try:
        return Decimal(str(fields[name]))
    except InvalidOperation:
        raise Invalid(f"{name} must be a number.") from None
