"""Pages of sandboxes, and groups of them. The number of queries never depends on the number of sandboxes."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.core import signing
from django.db.models import Case, Count, F, FilteredRelation, OrderBy, Q, QuerySet, Sum, TextField, Value, When, Window
from django.db.models.functions import Coalesce, NullIf, RowNumber

from aenv_common.api.errors import BadRequest
from sandboxes.console.queries.search import KILLED, Term
from sandboxes.console.standing import STANDINGS, Tally
from sandboxes.models import Label, MemoryKill, Sandbox
from sandboxes.states import AWAKE, Reason
from templates_app.models import DEFAULT_TAG

PAGE_SIZE = 100
MAX_GROUPS = 200
# For each sort: its column, and whether it is descending by default.
SORTS = {
    "age": ("created_at", True),
    "cpu": ("cpu_cores", True),
    "memory": ("memory_used_bytes", True),
    "left": ("expires_at", False),
    "start": ("start_ms", True),
}
ORDERS = [*SORTS, *(f"-{name}" for name in SORTS)]
METADATA = "metadata."
GROUPINGS = {
    "template": Coalesce("template_name", "template_id", output_field=TextField()),
    "node": F("node__name"),
    "reason": F("end_reason"),
}
_COLUMNS = (
    *("state", "end_reason", "template_id", "template_name", "template_tag", "parent_id", "metadata"),
    *("cpu_count", "memory_mib", "created_at", "ended_at", "start_ms", "node__name"),
)


def _while_awake(column: str) -> Case:
    return Case(When(state__in=AWAKE, then=column))


def rows_of(sandboxes: QuerySet[Sandbox]) -> QuerySet[Sandbox, Any]:
    """The sandboxes as dictionaries, with their live usage, which is None unless they are running."""
    live = {name: _while_awake(f"gauge__{name}") for name in ("cpu_cores", "memory_used_bytes", "hibernated")}
    shown_tag = NullIf("template_tag", Value(DEFAULT_TAG))
    return sandboxes.values("id", *_COLUMNS, shown_tag=shown_tag, expires_at=_while_awake("end_at"), **live)


def memory_kills_of(sandbox_ids: list[str]) -> dict[str, int]:
    """For those that had processes killed for memory: how many, in their whole life."""
    kills = MemoryKill.objects.filter(sandbox__in=sandbox_ids).values_list("sandbox")
    return dict(kills.annotate(total=Sum("count")))


def page_of(sandboxes: QuerySet[Sandbox], order: str, cursor: str) -> tuple[list[dict[str, Any]], str | None]:
    """The rows after `cursor`, and the cursor of the next page. Those without a value to sort by come last."""
    column, descending = SORTS[order.removeprefix("-")]
    descending ^= order.startswith("-")
    rows = rows_of(sandboxes)
    if cursor:
        rows = rows.filter(_after(cursor, order, column, "lt" if descending else "gt"))
    # Saying where nulls go would keep SQLite from reading the default order off its index.
    nulls_last = True if column != "created_at" else None
    keys: list[OrderBy | str] = (
        [F(column).desc(nulls_last=nulls_last), "-id"] if descending else [F(column).asc(nulls_last=nulls_last), "id"]
    )
    found = list(rows.order_by(*keys)[: PAGE_SIZE + 1])
    if len(found) <= PAGE_SIZE:
        return found, None
    last = found[PAGE_SIZE - 1]
    value = last[column].isoformat() if isinstance(last[column], datetime) else last[column]
    return found[:PAGE_SIZE], signing.Signer(salt=order).sign_object([value, last["id"]])


def _after(cursor: str, order: str, column: str, beyond: str) -> Q:
    try:
        value, last_id = signing.Signer(salt=order).unsign_object(cursor)
    except signing.BadSignature:
        raise BadRequest("This page's cursor is not one of ours. Go back to the first page.") from None
    later_id, without = Q((f"id__{beyond}", last_id)), Q((f"{column}__isnull", True))
    if value is None:
        return without & later_id
    after = Q((f"{column}__{beyond}e", value)) & (Q((f"{column}__{beyond}", value)) | later_id)
    return after if column == "created_at" else after | without


@dataclass(frozen=True)
class Group:
    name: str | None
    # What narrows a query to this group.
    term: Term
    tally: Tally
    start_p95_ms: float | None
    memory_used_bytes: int | None
    memory_mib: int | None


def groups_of(sandboxes: QuerySet[Sandbox], by: str) -> list[Group]:
    """The largest groups first. Returns at most `MAX_GROUPS + 1`, so that the caller can tell that there are more."""
    if by.startswith(METADATA):
        label = FilteredRelation("labels", condition=Q(labels__key=by.removeprefix(METADATA)))
        named: QuerySet[Any] = sandboxes.annotate(label=label).annotate(group=F("label__value"))
    elif by in GROUPINGS:
        named = sandboxes.annotate(group=GROUPINGS[by])
    else:
        raise BadRequest(f"Group by {', '.join(GROUPINGS)} or {METADATA}KEY.")
    awake = Q(state__in=AWAKE)
    sums = named.values("group").annotate(
        total=Count("*"),
        used=Sum("gauge__memory_used_bytes", filter=awake),
        promised=Sum("memory_mib", filter=awake),
        **{f"count_{standing}": Count("id", filter=wanted) for standing, wanted in STANDINGS.items()},
    )
    p95_ms = start_p95s(named)
    return [
        Group(
            (row["group"] or None) if by == "reason" else row["group"],
            _term_for(by, row["group"]),
            Tally(Counter({standing: row[f"count_{standing}"] for standing in STANDINGS})),
            p95_ms.get(row["group"]),
            row["used"],
            row["promised"],
        )
        for row in sums.order_by("-total", "group")[: MAX_GROUPS + 1]
    ]


def start_p95s(named: QuerySet[Any]) -> dict[str | None, float]:
    """The p95 of the start time, by nearest rank, for each value of the annotation `group`."""
    ranked = named.filter(start_ms__isnull=False).annotate(
        rank=Window(RowNumber(), partition_by="group", order_by="start_ms"),
        wanted=(Window(Count("id"), partition_by="group") * 95 + 99) / 100,
    )
    return dict(ranked.filter(rank=F("wanted")).values_list("group", "start_ms"))


def _term_for(by: str, name: str | None) -> Term:
    if by.startswith(METADATA):
        return Term(by.removeprefix(METADATA), "=", name, negated=name is None)
    if (by, name) == ("reason", Reason.REQUESTED):
        return Term(by, ":", KILLED)
    return Term(by, ":", name) if name else Term("state", ":", "running,paused,changing")


def recent_keys(sandboxes: QuerySet[Sandbox]) -> list[str]:
    """The metadata keys of the newest sandboxes, commonest first, to offer for grouping and pinning."""
    newest = sandboxes.order_by("-created_at").values("id")[:500]
    keys = Label.objects.filter(sandbox__in=newest).values("key").annotate(count=Count("*"))
    return list(keys.order_by("-count", "key").values_list("key", flat=True)[:30])
