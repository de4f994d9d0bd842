"""A team's snapshots, and their lineage."""

from functools import partial
from typing import Any

from django.core.paginator import Paginator
from django.db.models import Q, TextField, Value
from django.db.models.functions import Concat
from django.http import HttpResponse

from aenv_common.api.errors import NotFound
from sandboxes import lifecycle, snapshots
from sandboxes.console.forms.snapshots import TakeSnapshot
from sandboxes.console.pages import FORM, Visit, page
from sandboxes.console.queries import lineage, listing
from sandboxes.console.standing import Tally
from sandboxes.models import Role, Sandbox


def _tagged(name: str, tag: str) -> Concat:
    return Concat(name, Value(":"), tag, output_field=TextField())


@page(Role.VIEWER)
def listed(visit: Visit) -> HttpResponse:
    found = snapshots.listed_for(visit.team).select_related("node").order_by("-created_at")
    if text := visit.asked("q").strip().lower():
        found = found.alias(own=_tagged("name", "tag"), origin=_tagged("template_name", "template_tag")).filter(
            Q(name__isnull=False, own__contains=text)
            | Q(template_name__isnull=False, origin__icontains=text)
            | Q(id__startswith=text)
            | Q(sandbox=text)
            | Q(template_id=text)
        )
    return visit.render("snapshots", page=Paginator(found, listing.PAGE_SIZE).get_page(visit.asked("page")))


@page(Role.VIEWER)
def snapshot(visit: Visit, snapshot_id: str) -> HttpResponse:
    found = snapshots.access(visit.team, snapshot_id)
    tree = lineage.tree_around(visit.team, found.id)
    if tree is None:
        raise NotFound(f"Snapshot {found.id!r} has just been deleted.")
    return visit.render("snapshot", snapshot=found, tree=tree)


@page(Role.MEMBER, FORM)
def take(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id)

    def act(asked: dict[str, Any]) -> HttpResponse:
        taken = lifecycle.take_snapshot(sandbox, name=asked["name"] or None, memory=asked["memory"])
        named = f", as {taken.reference}" if taken.name else ""
        visit.record("snapshot.create", taken.id, f"of {sandbox.id}{named}")
        moved = f"{taken.reference} now means this snapshot, and no longer {asked['holder']}."
        return visit.go("snapshot", taken.id, notice=moved if asked["holder"] else "")

    intro = "New sandboxes can be started from it. This one stays as it is."
    shown = {"title": f"Snapshot {sandbox.id}", "submit": "Take snapshot", "intro": intro}
    return visit.form(partial(TakeSnapshot, visit.team), act, **shown)


@page(Role.MEMBER, FORM)
def delete(visit: Visit, snapshot_id: str) -> HttpResponse:
    found = snapshots.access(visit.team, snapshot_id)

    def act() -> HttpResponse:
        snapshots.delete(found)
        visit.record("snapshot.delete", found.id, found.reference if found.name else "")
        return visit.go("snapshots", notice=f"Deleted the snapshot {found.reference}.")

    return visit.confirm(
        act,
        template="delete_snapshot",
        title=f"Delete {found.reference}",
        submit="Delete",
        danger=True,
        snapshot=found,
        offspring=Tally.of(Sandbox.objects.of(visit.team).filter(source=found)),
        later_count=snapshots.listed_for(visit.team).filter(parent=found).count(),
    )
