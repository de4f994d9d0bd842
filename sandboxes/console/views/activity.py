"""Who did what, and API keys."""

from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet
from django.http import HttpResponse

from aenv_common.api.errors import Forbidden, NotFound
from sandboxes.console.forms import team as forms
from sandboxes.console.pages import FORM, Visit, page
from sandboxes.console.queries.listing import PAGE_SIZE
from sandboxes.console.snippets import exports
from sandboxes.models import AuditEntry, Event, Role
from sandboxes.states import AT_REST, State

# The target of an action on one of these has a page.
LINKED_SUBJECTS = ("bulk", "file", "sandbox", "snapshot", "template", "terminal")


def _page_of(visit: Visit, rows: QuerySet[Any]) -> dict[str, Any]:
    before = visit.row_id("before")
    found = list((rows.filter(id__lt=before) if before else rows).order_by("-id")[: PAGE_SIZE + 1])
    return {"entries": found[:PAGE_SIZE], "before": found[PAGE_SIZE - 1].id if len(found) > PAGE_SIZE else None}


@page(Role.VIEWER)
def activity(visit: Visit) -> HttpResponse:
    entries = AuditEntry.objects.filter(Q(team=visit.team) | Q(team=None) if visit.is_operator else Q(team=visit.team))
    if text := visit.asked("q").strip():
        entries = entries.filter(Q(actor__icontains=text) | Q(action__icontains=text) | Q(target__icontains=text))
    return visit.render("activity", linked=LINKED_SUBJECTS, **_page_of(visit, entries))


@page(Role.VIEWER)
def transitions(visit: Visit) -> HttpResponse:
    """One row for each operation: the transition that began it, or for a new sandbox the one that ended its start."""
    events = Event.objects.filter(sandbox__team=visit.team, sandbox__hidden=False)
    events = events.filter(Q(old_state__in=(*AT_REST, State.STARTING)) | Q(new_state=State.KILLING))
    if text := visit.asked("q").strip():
        events = events.filter(Q(actor__icontains=text) | Q(sandbox=text) | Q(reason=text.replace(" ", "_")))
    return visit.render("transitions", **_page_of(visit, events))


@page(Role.ADMIN)
def keys(visit: Visit) -> HttpResponse:
    return visit.render("keys", keys=visit.team.keys.order_by("-created_at"), exports=exports(visit.request))


@page(Role.ADMIN, FORM)
def create_key(visit: Visit) -> HttpResponse:
    def act(asked: dict[str, Any]) -> HttpResponse:
        key = visit.team.issue_key(made_by_id=visit.user.pk, **asked)
        visit.record("key.create", asked["name"], "for an operator" if asked.get("operator") else "")
        return visit.render(
            "secret",
            title=f"Key {asked['name']}",
            intro="Copy it now. aenv keeps only its hash, and cannot show it again.",
            secret=key,
            exports=exports(visit.request, key),
            back=visit.url("keys"),
        )

    kind = forms.NewKeyOfOperator if visit.is_operator else forms.NewKey
    return visit.form(kind, act, title="New API key", submit="Create key", once=True)


@page(Role.ADMIN, FORM)
def revoke_key(visit: Visit, key_id: UUID) -> HttpResponse:
    key = visit.team.keys.filter(id=key_id).first()
    if key is None:
        raise NotFound("The team has no such key.")
    if key.operator and not visit.is_operator:
        raise Forbidden("Only an operator can revoke an operator's key.")

    def act() -> HttpResponse:
        key.delete()
        visit.record("key.revoke", str(key))
        return visit.go("keys", notice=f"Revoked the key {key.name}.")

    intro = "Its calls, sandbox tokens, links and open streams end within seconds. The sandboxes that it made run on."
    return visit.confirm(act, title=f"Revoke {key}", submit="Revoke", intro=intro, danger=True)
