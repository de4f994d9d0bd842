"""The list of sandboxes: its rows, its groups and its exports."""

import shlex
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from django.db.models import QuerySet
from django.http import HttpResponse
from django.utils import timezone

from aenv_common.api.errors import ApiError, BadRequest
from aenv_common.api.spreadsheets import csv_response
from sandboxes.console.pages import Visit, page
from sandboxes.console.queries import listing, search
from sandboxes.console.queries.search import Term
from sandboxes.console.standing import Tally
from sandboxes.models import Role, Sandbox

MAX_PINS = 6
MAX_EXPORTED = 200_000
EXPORTED = (
    *("id", "state", "end_reason", "template_id", "template_name", "node__name", "parent_id", "cpu_count"),
    *("memory_mib", "cpu_cores", "memory_used_bytes", "start_ms", "created_at", "expires_at", "ended_at"),
)


@dataclass(frozen=True)
class Choice:
    """The options in the page's URL."""

    visit: Visit
    q: str
    group: str
    order: str
    pins: tuple[str, ...]

    @classmethod
    def of(cls, visit: Visit) -> "Choice":
        pins = tuple(dict.fromkeys(filter(None, visit.request.GET.getlist("pin"))))
        if len(pins) > MAX_PINS:
            raise BadRequest(f"At most {MAX_PINS} metadata keys can be pinned.")
        return cls(visit, visit.asked("q"), visit.asked("group"), visit.chosen("sort", listing.ORDERS, "age"), pins)

    def url(self, **more: str) -> str:
        asked = {"q": self.q, "group": self.group, "sort": "" if self.order == "age" else self.order, "pin": self.pins}
        return self.visit.url("sandboxes", **asked | more)


def matches_of(visit: Visit, terms: list[Term]) -> QuerySet[Sandbox]:
    return Sandbox.objects.of(visit.team).filter(search.condition(terms))


@page(Role.VIEWER)
def sandboxes(visit: Visit) -> HttpResponse:
    choice = Choice.of(visit)
    context: dict[str, Any] = {"choice": choice, "groupings": listing.GROUPINGS}
    polled = "shown" in visit.request.GET
    if not polled:
        grouped = [choice.group.removeprefix(listing.METADATA)] if choice.group.startswith(listing.METADATA) else []
        context["keys"] = sorted({*listing.recent_keys(Sandbox.objects.of(visit.team)), *choice.pins, *grouped})
    try:
        terms = search.parse(choice.q)
        matches = matches_of(visit, terms)
        context |= _groups(choice, terms, matches) if choice.group else _rows(choice, matches, polled=polled)
    except ApiError as error:
        return visit.render("sandboxes", error.status, error=error, **context)
    # A chip replaces the query's choice of state, so each counts what it would then find.
    stateless = [term for term in terms if (term.name.lower(), term.sign, term.negated) != ("state", ":", False)]
    everything = Tally.of(matches_of(visit, stateless))
    chips = [("all", everything.total, stateless)]
    chips += [(standing, count, [Term("state", ":", standing), *stateless]) for standing, count in everything.each]
    return visit.render(
        "parts/results" if polled else "sandboxes",
        chips=[
            (name, count, replace(choice, q=search.spell(its)).url(), set(its) == set(terms))
            for name, count, its in chips
        ],
        total=everything.total if stateless == terms else matches.count(),
        api_call=_api_call(visit, terms),
        **context,
    )


def _rows(choice: Choice, matches: QuerySet[Sandbox], *, polled: bool) -> dict[str, Any]:
    """A poll names the rows that the page has. They keep their places, and newer ones are only counted."""
    visit, since, new = choice.visit, timezone.now(), 0
    if polled:
        try:
            since = datetime.fromtimestamp(float(visit.asked("since")), UTC)
        except (ValueError, OverflowError, OSError):
            raise BadRequest("since must be a time in seconds.") from None
        ids = visit.asked("shown").split(",")[: listing.PAGE_SIZE]
        found = {row["id"]: row for row in listing.rows_of(Sandbox.objects.of(visit.team).filter(id__in=ids))}
        rows, following = [found[each] for each in ids if each in found], visit.asked("next")
        new = matches.filter(created_at__gt=since).count()
    if not polled or not rows:
        since, new = timezone.now(), 0
        rows, cursor = listing.page_of(matches, choice.order, visit.asked("after"))
        following = cursor or ""
    shown = ",".join(row["id"] for row in rows) or "none"
    return {
        "rows": rows,
        "new": new,
        "poll_url": choice.url(shown=shown, since=str(since.timestamp()), next=following, after=visit.asked("after")),
        "next_url": following and choice.url(after=following),
        "is_first_page": not visit.asked("after"),
        "sorts": {name: _sort(choice, name) for name in listing.SORTS},
    }


def _sort(choice: Choice, name: str) -> dict[str, str]:
    # The youngest come first, though their column is the largest time.
    descending = (listing.SORTS[name][1] and name != "age") ^ choice.order.startswith("-")
    direction = "descending" if descending else "ascending"
    return {
        "url": replace(choice, order=f"-{name}" if choice.order == name else name).url(),
        "direction": direction if choice.order.removeprefix("-") == name else "",
    }


def _groups(choice: Choice, terms: list[Term], matches: QuerySet[Sandbox]) -> dict[str, Any]:
    groups = listing.groups_of(matches, choice.group)
    return {
        "groups": [(group, search.spell([*terms, group.term])) for group in groups[: listing.MAX_GROUPS]],
        "more_groups": len(groups) > listing.MAX_GROUPS,
        "group_title": choice.group.removeprefix(listing.METADATA),
        "poll_url": choice.url(shown="groups"),
    }


def _api_call(visit: Visit, terms: list[Term]) -> dict[str, str]:
    """The closest call of E2B's API, and the terms that it cannot express."""
    asked: dict[str, str] = {}
    metadata, unsaid = [], []
    for term in terms:
        value = term.value or ""
        if term.negated or term.value is None or term.name in asked:
            unsaid.append(term)
        elif term.sign == "=":
            metadata.append((quote(term.name), quote(value)))
        elif term.sign == ":" and (
            (term.name == "template" and "," not in value)
            or (term.name == "state" and set(value.split(",")) <= {"running", "paused"})
        ):
            asked[term.name] = value
        else:
            unsaid.append(term)
    if metadata:
        asked["metadata"] = urlencode(metadata)
    url = visit.request.build_absolute_uri("/v2/sandboxes") + (f"?{urlencode(asked)}" if asked else "")
    return {"command": f'curl -H "X-API-Key: $E2B_API_KEY" {shlex.quote(url)}', "unsaid": search.spell(unsaid)}


@page(Role.VIEWER)
def export(visit: Visit) -> HttpResponse:
    kind = visit.chosen("format", ("csv", "json"), "csv")
    matches = matches_of(visit, search.parse(visit.asked("q")))
    if matches.count() > MAX_EXPORTED:
        raise BadRequest(f"An export takes at most {MAX_EXPORTED:,} sandboxes. Narrow the query, as with age<1d.")
    found = listing.rows_of(matches).order_by("-created_at").iterator()
    names = [*(column.removesuffix("__name") for column in EXPORTED), "metadata"]
    if kind == "csv":
        rows = ([*map(row.get, EXPORTED), row["metadata"]] for row in found)
        return csv_response("sandboxes", [names, *rows])
    records = [dict(zip(names, map(row.get, (*EXPORTED, "metadata")), strict=True)) for row in found]
    headers = {"Content-Disposition": 'attachment; filename="sandboxes.json"'}
    return HttpResponse(msgspec.json.encode(records), content_type="application/json", headers=headers)
