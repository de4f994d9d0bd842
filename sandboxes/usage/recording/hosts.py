"""Rolls slices up into the rows of each node and of the cluster."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from sandboxes.models.usage import HostUsage, Span
from sandboxes.usage import ratios
from sandboxes.usage.ledger import Sums
from sandboxes.usage.recording.slices import Slice
from sandboxes.usage.scope import CLUSTER

TIMES = ("metered_ms", "watched_ms")
AMOUNTS = tuple(field.name for field in HostUsage._meta.fields if field.default == 0 and field.name not in TIMES)
_STARTS_PER_QUERY = 500

Key = tuple[str, int, int]


class Minute(Struct):
    """What some nodes add to one minute of the cluster. A stored format, as part of a subtotal."""

    start: int
    amounts: dict[str, int]
    # The longest that any of them has in that minute so far, for each of `TIMES`.
    times: dict[str, int]


def add_to_nodes(pieces: Sequence[tuple[str, Slice]]) -> list[Minute]:
    """`pieces` are node IDs and their slices. The caller holds those nodes' locks."""
    rows = _load(key for node, piece in pieces for key in _keys(node, piece.minute))
    minutes: dict[int, Minute] = {}
    for node, piece in pieces:
        if piece.host is None:
            continue
        amounts = _amounts(piece)
        times = {"metered_ms": piece.length_ms, "watched_ms": piece.length_ms if piece.host.watched else 0}
        _add(rows, node, piece.minute, amounts | times)
        minute = minutes.setdefault(piece.minute, Minute(piece.minute, Counter(), Counter()))
        for name, amount in amounts.items():
            minute.amounts[name] += amount
        for name in TIMES:
            minute.times[name] = max(minute.times[name], getattr(rows[node, Span.MINUTE, piece.minute], name))
    _save(rows.values())
    return list(minutes.values())


def add_to_cluster(minutes: Sequence[Minute]) -> None:
    """The caller holds `Books.for_totals()`."""
    rows = _load(key for minute in minutes for key in _keys(CLUSTER, minute.start))
    for minute in minutes:
        # Nodes run side by side, so the cluster's metered time in a minute is the longest of any node's.
        so_far = rows[CLUSTER, Span.MINUTE, minute.start]
        times = {name: max(longest - getattr(so_far, name), 0) for name, longest in minute.times.items()}
        _add(rows, CLUSTER, minute.start, minute.amounts | times)
    _save(rows.values())


def _save(rows: Iterable[HostUsage]) -> None:
    HostUsage.objects.bulk_create(
        rows,
        update_conflicts=True,
        unique_fields=["node_id", "span", "start"],
        update_fields=[*TIMES, *AMOUNTS, "ratios"],
    )


def _amounts(piece: Slice) -> dict[str, int]:
    host, used = piece.host, Sums.total(piece.sandboxes.values())
    if host is None or not host.watched:
        return {}
    return {
        "sandbox_ms": used.sandbox_ms,
        "cpu_allocated_us": used.allocated_cpu_ms * 1000,
        "cpu_sandboxes_us": used.cpu_us,
        "cpu_host_us": host.cpu_us,
        "cpu_capacity_us": host.cpu_count * piece.length_ms * 1000,
        "memory_allocated_mib_s": used.allocated_mib_s,
        "memory_sandboxes_mib_s": used.memory_mib_s,
        "memory_host_mib_s": host.memory_mib_s,
        "memory_capacity_mib_s": round(host.memory_total_mib * piece.length_ms / 1000),
        "disk_mib_s": host.disk_mib_s,
        "received_bytes": host.received_bytes,
        "sent_bytes": host.sent_bytes,
    }


def _add(rows: dict[Key, HostUsage], owner: str, at: int, amounts: dict[str, int]) -> None:
    minute, hour, day, ever = (rows[key] for key in _keys(owner, at))
    before = ratios.of_minute(minute)
    for row in (minute, hour, day, ever):
        for name, amount in amounts.items():
            setattr(row, name, getattr(row, name) + amount)
    after = ratios.of_minute(minute)
    for row in (hour, day):
        ratios.tally(row.ratios, before, -1)
        ratios.tally(row.ratios, after)


def _keys(owner: str, at: int) -> list[Key]:
    return [(owner, span, at - at % span if span else 0) for span in Span]


def _load(keys: Iterable[Key]) -> dict[Key, HostUsage]:
    rows = {key: HostUsage(node_id=key[0], span=key[1], start=key[2]) for key in set(keys)}
    known = HostUsage.objects.filter(node_id__in={owner for owner, _, _ in rows}, span__in=Span.values)
    starts = sorted({start for _, _, start in rows})
    for first in range(0, len(starts), _STARTS_PER_QUERY):
        for row in known.filter(start__in=starts[first : first + _STARTS_PER_QUERY]):
            if (key := (row.node_id, row.span, row.start)) in rows:
                # Without its ID it is saved by its key, in the same statement as the new rows.
                row.pk = None
                rows[key] = row
    return rows
