"""The list of sandboxes: its rows, its groups and its exports."""

import shlex
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from django.db.models import QuerySet
from django.http import HttpResponse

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
    *("metadata", "template_tag"),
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
    polled = "poll" in visit.request.GET
    if not polled:
        grouped = [choice.group.removeprefix(listing.METADATA)] if choice.group.startswith(listing.METADATA) else []
        context["keys"] = sorted({*listing.recent_keys(Sandbox.objects.of(visit.team)), *choice.pins, *grouped})
    try:
        terms = search.parse(choice.q)
        matches = matches_of(visit, terms)
        context |= _groups(choice, terms, matches) if choice.group else _rows(choice, matches)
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
        oom_chip=_oom_chip(choice, terms, matches),
        api_call=_api_call(visit, terms),
        **context,
    )


def _oom_chip(choice: Choice, terms: list[Term], matches: QuerySet[Sandbox]) -> dict[str, Any]:
    """Counts the matches that had a process killed for memory, and turns that filter on or off."""
    oom = Term("is", ":", "oom")
    switched = [term for term in terms if term != oom] if oom in terms else [*terms, oom]
    count = matches.filter(search.condition([oom])).count()
    return {"count": count, "current": oom in terms, "url": replace(choice, q=search.spell(switched)).url()}


def _rows(choice: Choice, matches: QuerySet[Sandbox]) -> dict[str, Any]:
    """While the user works with the rows, a poll names them as `held`.

    They then keep their places: those that no longer match are marked, and other matches are only counted.
    """
    visit, after, new = choice.visit, choice.visit.asked("after"), 0
    rows, following = listing.page_of(matches, choice.order, after)
    more_new = False
    if held := [each for each in visit.asked("held").split(",")[: listing.PAGE_SIZE] if each]:
        new = sum(row["id"] not in held for row in rows)
        more_new = bool(following) and rows[-1]["id"] not in held
        matching = set(matches.filter(id__in=held).values_list("id", flat=True))
        found = {row["id"]: row for row in listing.rows_of(Sandbox.objects.of(visit.team).filter(id__in=held))}
        rows = [found[each] | {"unmatched": each not in matching} for each in held if each in found]
        following = visit.asked("next")
    shown = [row["id"] for row in rows]
    return {
        "rows": rows,
        "memory_kills": listing.memory_kills_of(shown),
        "new": new,
        "more_new": more_new,
        "page_url": choice.url(after=after),
        "poll_url": choice.url(poll="1", after=after),
        "held_poll_url": choice.url(poll="1", after=after, held=",".join(shown), next=following or ""),
        "next_url": following and choice.url(after=following),
        "is_first_page": not after,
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

    def opened(*narrowing: Term) -> str:
        return replace(choice, q=search.spell([*terms, *narrowing]), group="").url()

    failed = Term("state", ":", "failed")
    return {
        "groups": [(each, opened(each.term), opened(each.term, failed)) for each in groups[: listing.MAX_GROUPS]],
        "more_groups": len(groups) > listing.MAX_GROUPS,
        "group_title": choice.group.removeprefix(listing.METADATA),
        "poll_url": choice.url(poll="1"),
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
            # The API takes one template, and ignores its tag.
            (term.name == "template" and not {",", ":"} & set(value))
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
    names = [column.removesuffix("__name") for column in EXPORTED]
    if kind == "csv":
        rows = ([*map(row.get, EXPORTED)] for row in found)
        return csv_response("sandboxes", [names, *rows])
    records = [dict(zip(names, map(row.get, EXPORTED), strict=True)) for row in found]
    headers = {"Content-Disposition": 'attachment; filename="sandboxes.json"'}
    return HttpResponse(msgspec.json.encode(records), content_type="application/json", headers=headers)
