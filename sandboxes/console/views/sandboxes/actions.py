"""Starting and changing one sandbox. Each calls the function that the API calls."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib import messages
from django.http import HttpResponse

from aenv_common.api.errors import ApiError
from sandboxes import lifecycle, snapshots
from sandboxes.console.forms import sandboxes as forms
from sandboxes.console.pages import FORM, WRITE, View, Visit, page
from sandboxes.console.views.sandboxes.tabs import ONE_CLICK_TIMEOUT_S, back_to_tab, lifetime_on_resume
from sandboxes.models import Role, Sandbox
from templates_app.console import browsing

MAX_SUGGESTIONS = 50


@page(Role.MEMBER, FORM)
def launch(visit: Visit) -> HttpResponse:
    def create(options: dict[str, Any]) -> HttpResponse:
        reference = options.pop("templateID")
        sandbox = lifecycle.create(visit.team, reference, lifecycle.Options(**options))
        visit.record("sandbox.create", sandbox.id, f"from {reference}")
        return visit.go("sandbox", sandbox.id)

    return visit.form(
        forms.Launch,
        create,
        initial={"template": visit.asked("template", "base")},
        title="New sandbox",
        submit="Start",
        template="launch",
    )


@page(Role.MEMBER)
def suggestions(visit: Visit) -> HttpResponse:
    """The templates and snapshots whose names start with what has been typed into the form above."""
    typed = visit.asked("template").strip()
    named = snapshots.listed_for(visit.team).filter(name__startswith=typed.lower()).order_by("-created_at")
    return visit.render(
        "parts/suggestions",
        names=[
            *browsing.ready_names(visit.team, typed, MAX_SUGGESTIONS),
            *(f"{name}:{tag}" for name, tag in named.values_list("name", "tag")[:MAX_SUGGESTIONS]),
        ],
    )


def _at_once(act: Callable[[Visit, Sandbox], HttpResponse | None]) -> View:
    """For a button without a dialog. It leads back to its own tab, where a failure shows, unless `act` answers."""

    @page(Role.MEMBER, WRITE)
    @wraps(act)
    def view(visit: Visit, sandbox_id: str) -> HttpResponse:
        sandbox = visit.sandbox(sandbox_id, even_ended=True)
        back = back_to_tab(visit, sandbox)
        try:
            return act(visit, sandbox) or back
        except ApiError as error:
            messages.error(visit.request, error.message)
            return back

    return view


@_at_once
def pause(visit: Visit, sandbox: Sandbox) -> None:
    if lifecycle.pause(sandbox):
        visit.record("sandbox.pause", sandbox.id)


@_at_once
def resume(visit: Visit, sandbox: Sandbox) -> None:
    if lifecycle.resume(sandbox, lifetime_on_resume(sandbox).total_seconds()):
        visit.record("sandbox.resume", sandbox.id)


def _fork(visit: Visit, parent: Sandbox, count: int, timeout_s: int) -> list[Sandbox]:
    results = lifecycle.fork(parent, count, timeout_s)
    children = [result for result in results if isinstance(result, Sandbox)]
    failures = [result for result in results if isinstance(result, ApiError)]
    if not children:
        raise failures[0]
    visit.record("sandbox.fork", parent.id, f"{len(children)} started")
    if failures:
        messages.error(visit.request, f"{len(failures)} of {count} forks failed. The first: {failures[0].message}")
    return children


@_at_once
def fork_and_open(visit: Visit, parent: Sandbox) -> HttpResponse:
    return visit.go("terminal", _fork(visit, parent, 1, ONE_CLICK_TIMEOUT_S)[0].id, service=visit.asked("service"))


@page(Role.MEMBER, FORM)
def fork(visit: Visit, sandbox_id: str) -> HttpResponse:
    parent = visit.sandbox(sandbox_id)

    def act(asked: dict[str, Any]) -> HttpResponse:
        children = _fork(visit, parent, **asked)
        if len(children) == 1:
            return visit.go("sandbox", children[0].id, notice=f"This is the new fork of {parent.id}.")
        return visit.go("sandboxes", q=f"parent:{parent.id}", notice=f"Started {len(children)} forks.")

    intro = "Each copy has this sandbox's memory, processes and files as they are now. The original stays as it is."
    return visit.form(forms.Fork, act, title=f"Fork {parent.id}", submit="Fork", intro=intro)


@page(Role.MEMBER, FORM)
def extend(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id)
    back = back_to_tab(visit, sandbox)

    def act(asked: dict[str, Any]) -> HttpResponse:
        lifecycle.extend(sandbox, asked["timeout_s"])
        visit.record("sandbox.extend", sandbox.id, f"to at least {forms.LIFETIMES_S[asked['timeout_s']]}")
        return back

    return visit.form(forms.Lifetime, act, title=f"Extend {sandbox.id}", submit="Extend")


@page(Role.MEMBER, FORM)
def kill(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id)

    def act() -> HttpResponse:
        lifecycle.kill(sandbox)
        visit.record("sandbox.kill", sandbox.id)
        return visit.go("sandbox", sandbox.id)

    intro = "Its memory and files are lost. Its forks and snapshots are not affected."
    return visit.confirm(act, title=f"Kill {sandbox.id}", submit="Kill", intro=intro, danger=True)
