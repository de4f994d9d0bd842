"""Cuts a sample at the edges of minutes, and works out each sandbox's share of the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import astuple, replace

from aenv_common.protocol.messages import Consumption, HostConsumption, UsageSample
from sandboxes.usage.ledger import Sums

MINUTE_MS = 60_000
_HOST_AMOUNTS = ("cpu_us", "memory_mib_s", "disk_mib_s", "received_bytes", "sent_bytes")
_CPU, _MEMORY = map(Consumption.__struct_fields__.index, ("cpu_us", "memory_mib_s"))


@dataclass(frozen=True)
class Slice:
    """The part of a sample that lies in one minute."""

    minute: int
    length_ms: int
    host: HostConsumption | None
    sandboxes: dict[str, Sums]


def slices(sample: UsageSample) -> Iterator[Slice]:
    """Amounts are spread evenly over the sample, in whole numbers that add up to what it says."""
    begin_ms, whole_ms = sample.end_ms - sample.length_ms, sample.length_ms
    # By column, since that is several times faster for hundreds of sandboxes, and most columns hold only zeros.
    columns = list(zip(*map(astuple, sample.sandboxes.values()), strict=True))
    for minute_ms in range(begin_ms - begin_ms % MINUTE_MS, sample.end_ms, MINUTE_MS):
        from_ms, to_ms = max(minute_ms - begin_ms, 0), min(minute_ms + MINUTE_MS - begin_ms, whole_ms)
        part = partial(_part, from_ms=from_ms, to_ms=to_ms, whole_ms=whole_ms)
        length_ms, host, parts = to_ms - from_ms, sample.host, list(map(part, columns))
        shares = [0] * len(sample.sandboxes)
        if host:
            amounts = part([getattr(host, name) for name in _HOST_AMOUNTS])
            host = replace(host, **dict(zip(_HOST_AMOUNTS, amounts, strict=True)))
            if parts:
                shares = _shares_us(parts[_CPU], parts[_MEMORY], host, length_ms)
        used = map(Sums._make, zip(shares, *parts, strict=True))
        yield Slice(minute_ms // 1000, length_ms, host, dict(zip(sample.sandboxes, used, strict=True)))


def _part(amounts: Sequence[int], from_ms: int, to_ms: int, whole_ms: int) -> Sequence[int]:
    if to_ms - from_ms == whole_ms or not any(amounts):
        return amounts
    return [amount * to_ms // whole_ms - amount * from_ms // whole_ms for amount in amounts]


def _shares_us(cpu_us: Sequence[int], memory_mib_s: Sequence[int], host: HostConsumption, length_ms: int) -> list[int]:
    """Half of a host's price is for its CPUs and half for its memory. Rounded up, so that no use is free."""
    whole = 2 * host.cpu_count * host.memory_total_mib
    shares = [
        -((cpu * host.memory_total_mib + memory * 1_000_000 * host.cpu_count) // -whole)
        for cpu, memory in zip(cpu_us, memory_mib_s, strict=True)
    ]
    # A sandbox's first sample holds the CPU time of its start, which can make more than the host had.
    if (total := sum(shares)) > length_ms * 1000:
        return [share * length_ms * 1000 // total for share in shares]
    return shares
