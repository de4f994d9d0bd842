"""One sandbox's tabs."""

import posixpath
from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlencode

from django.http import HttpResponse
from django.utils import timezone

from aenv_common.api.errors import ApiError
from aenv_common.api.spreadsheets import csv_response
from aenv_common.protocol.messages import LogEntry
from sandboxes.console import charts, files
from sandboxes.console.pages import Visit, go, page
from sandboxes.console.queries import lineage, listing
from sandboxes.console.queries import logs as log_entries
from sandboxes.console.standing import standing_of
from sandboxes.models import Role, Sandbox
from sandboxes.nodes import history
from sandboxes.nodes.guest import GuestClient
from sandboxes.states import AWAKE, GONE, State
from templates_app.models import Build

MAX_EVENTS = 200
MAX_ENTRIES_SHOWN = 2000
LAST_LINES = 12
TABS = ("sandbox", "terminal", "files", "services", "logs", "metrics")
# The timeout of a sandbox that is forked without a dialog, and the least of one that is resumed.
ONE_CLICK_TIMEOUT_S = 3600


def render_tab(visit: Visit, sandbox: Sandbox, template: str, status: int = 200, **context: Any) -> HttpResponse:
    return visit.render(
        f"sandbox/{template}",
        status,
        sandbox=sandbox,
        live=listing.rows_of(Sandbox.objects.filter(id=sandbox.id)).get(),
        standing=standing_of(sandbox.state, sandbox.end_reason),
        why_unreachable=_why_unreachable(sandbox),
        why_not_saved="" if sandbox.saved_state else _why_unreachable(sandbox),
        # A tab that needs the guest is loaded again when this changes.
        reach=sandbox.state if sandbox.state not in AWAKE else "awake" if sandbox.node.is_live else "silent",
        lifetime_on_resume=lifetime_on_resume(sandbox),
        tab=visit.asked("tab") or template.replace("summary", "sandbox"),
        tab_query=visit.asked("tab_query") if template == "header" else visit.request.GET.urlencode(),
        gone=sandbox.state in GONE,
        **context,
    )


def back_to_tab(visit: Visit, sandbox: Sandbox) -> HttpResponse:
    """Leads to the tab that a button was on, with its folder, service or filters."""
    url = visit.url(visit.chosen("tab", TABS, "sandbox"), sandbox.id)
    query = urlencode(parse_qsl(visit.asked("tab_query")))
    return go(visit.request, f"{url}?{query}" if query else url)


def lifetime_on_resume(sandbox: Sandbox) -> timedelta:
    return max(sandbox.unused_lifetime, timedelta(seconds=ONE_CLICK_TIMEOUT_S))


def log_file(name: str, lines: Iterable[str]) -> HttpResponse:
    # It may be read in a terminal.
    text = "".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) + "\n" for line in lines)
    headers = {"Content-Disposition": f'attachment; filename="{name}.log"'}
    return HttpResponse(text, content_type="text/plain; charset=utf-8", headers=headers)


def _why_unreachable(sandbox: Sandbox) -> str:
    try:
        files.check_awake(sandbox)
    except ApiError as error:
        return error.message
    return ""


def _last_lines(sandbox: Sandbox) -> list[LogEntry]:
    if standing_of(sandbox.state, sandbox.end_reason) != "failed":
        return []
    return history.logs(sandbox, limit=LAST_LINES, direction="backward")[::-1]


def _memory_kills(sandbox: Sandbox) -> int:
    return listing.memory_kills_of([sandbox.id]).get(sandbox.id, 0)


def _mounts(sandbox: Sandbox) -> list[dict[str, Any]]:
    """Each says whether its build has a page: that may have been deleted, or be another team's."""
    builds = Build.objects.filter(id__in=[mount["build_id"] for mount in sandbox.mounts], template__team=sandbox.team)
    own = set(map(str, builds.values_list("id", flat=True)))
    return [mount | {"has_page": mount["build_id"] in own} for mount in sandbox.mounts]


@page(Role.VIEWER)
def summary(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id, even_ended=True)
    started = sandbox.events.filter(old_state=State.STARTING, new_state=State.RUNNING).first()
    tree = lineage.tree_around(visit.team, sandbox.id)
    return render_tab(
        visit,
        sandbox,
        "summary",
        events=list(sandbox.events.order_by("-id")[:MAX_EVENTS]),
        started=started,
        mounts=_mounts(sandbox),
        last_lines=_last_lines(sandbox),
        memory_kills=_memory_kills(sandbox),
        tree=tree if tree and (tree.root.children or tree.root.folds) else None,
    )


@page(Role.VIEWER)
def header(visit: Visit, sandbox_id: str) -> HttpResponse:
    """What the tabs poll."""
    return render_tab(visit, visit.sandbox(sandbox_id, even_ended=True), "header")


@page(Role.VIEWER)
def preview(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id, even_ended=True)
    troubles = {"last_lines": _last_lines(sandbox), "memory_kills": _memory_kills(sandbox)}
    return render_tab(visit, sandbox, "preview", 200, events=sandbox.events.order_by("-id")[:6], **troubles)


@page(Role.MEMBER)
def terminal(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id, even_ended=True)
    return render_tab(visit, sandbox, "terminal", service=files.check_service(sandbox, visit.asked("service")))


@page(Role.MEMBER)
def browse(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id, even_ended=True)
    if _why_unreachable(sandbox):
        return render_tab(visit, sandbox, "files")
    path = files.check_path(visit.asked("path", sandbox.workdir or ""))
    guest = GuestClient(sandbox)
    shown: dict[str, Any] = {}
    try:
        entry = shown["entry"] = guest.stat(path)
        path = entry.path[: files.MAX_PATH_CHARS]
        if entry.is_folder:
            wanted = visit.asked("name").casefold()
            entries = [each for each in guest.list_folder(path) if wanted in each.name.casefold()]
            entries.sort(key=lambda each: (not each.is_folder, each.name.casefold()))
            shown |= {"entries": entries[:MAX_ENTRIES_SHOWN], "count": len(entries)}
        else:
            shown["size_bytes"] = size_bytes = files.size_of(guest, entry)
            if files.image_type(path):
                shown["is_image"] = size_bytes is not None and size_bytes <= files.MAX_IMAGE_BYTES
            else:
                text, is_cut = files.text_of(guest, path)
                shown |= {"text": text, "is_cut": is_cut, "limit_bytes": files.MAX_TEXT_BYTES}
                visit.record("file.view", sandbox.id, path)
    except ApiError as error:
        shown["error"] = error
    names = [name for name in path.split("/") if name]
    crumbs = [(name, posixpath.join("/", *names[: index + 1])) for index, name in enumerate(names)]
    return render_tab(
        visit, sandbox, "files", shown["error"].status if "error" in shown else 200, crumbs=crumbs, **shown
    )


@page(Role.VIEWER)
def logs(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox, filters = visit.sandbox(sandbox_id, even_ended=True), log_entries.filters_of(visit)
    entries = log_entries.entries_of(sandbox, **filters)
    if visit.asked("download"):
        lines = (f"{entry.time_s:.3f} {entry.level} {entry.source}: {entry.message}" for entry in entries)
        return log_file(sandbox.id, lines)
    return render_tab(
        visit, sandbox, "logs", entries=entries, levels=history.LEVELS, sources=log_entries.SOURCES, **filters
    )


@page(Role.VIEWER)
def metrics(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id, even_ended=True)
    samples = history.metrics(sandbox) if sandbox.state not in GONE and sandbox.node.is_live else []
    if not samples:
        return render_tab(visit, sandbox, "metrics")
    chart = charts.usage_of(samples, list(sandbox.events.order_by("-id")[:MAX_EVENTS])[::-1], timezone.now())
    if visit.asked("csv"):
        return csv_response(f"{sandbox.id}-metrics", chart.rows())
    return render_tab(visit, sandbox, "metrics", chart=chart, memory_kills=_memory_kills(sandbox))
