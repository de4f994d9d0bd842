"""One sandbox's tabs."""

import posixpath
from typing import Any

from django.http import HttpResponse
from django.utils import timezone

from aenv_common.api.errors import ApiError
from aenv_common.api.spreadsheets import csv_response
from aenv_common.protocol.messages import LogEntry
from sandboxes.console import charts, files
from sandboxes.console.pages import Visit, page
from sandboxes.console.queries import lineage, listing
from sandboxes.console.queries import logs as log_entries
from sandboxes.console.standing import standing_of
from sandboxes.models import Role, Sandbox
from sandboxes.nodes import history
from sandboxes.nodes.client import NodeClient
from sandboxes.nodes.guest import GuestClient
from sandboxes.states import GONE, State

MAX_EVENTS = 200
MAX_ENTRIES_SHOWN = 2000
LAST_LINES = 12


def _tab(visit: Visit, sandbox: Sandbox, template: str, status: int = 200, **context: Any) -> HttpResponse:
    return visit.render(
        f"sandbox/{template}",
        status,
        sandbox=sandbox,
        live=listing.rows_of(Sandbox.objects.filter(id=sandbox.id)).get(),
        standing=standing_of(sandbox.state, sandbox.end_reason),
        why_unreachable=_why_unreachable(sandbox),
        why_not_saved="" if sandbox.saved_state else _why_unreachable(sandbox),
        tab=visit.asked("tab") or template.replace("summary", "sandbox"),
        gone=sandbox.state in GONE,
        **context,
    )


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
    """0 if the node does not answer: the page does not wait for it."""
    if sandbox.state in GONE or not sandbox.node.is_live:
        return 0
    try:
        samples = NodeClient(sandbox.node, retry=False).metrics(sandbox.id)
    except ApiError:
        return 0
    return samples[-1].out_of_memory_kills if samples else 0


@page(Role.VIEWER)
def summary(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id, even_ended=True)
    started = sandbox.events.filter(old_state=State.STARTING, new_state=State.RUNNING).first()
    tree = lineage.tree_around(visit.team, sandbox.id)
    return _tab(
        visit,
        sandbox,
        "summary",
        events=list(sandbox.events.order_by("-id")[:MAX_EVENTS]),
        started=started,
        last_lines=_last_lines(sandbox),
        memory_kills=_memory_kills(sandbox),
        tree=tree if tree and (tree.root.children or tree.root.folds) else None,
    )


@page(Role.VIEWER)
def header(visit: Visit, sandbox_id: str) -> HttpResponse:
    """What the tabs poll."""
    return _tab(visit, visit.sandbox(sandbox_id, even_ended=True), "header")


@page(Role.VIEWER)
def preview(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id, even_ended=True)
    troubles = {"last_lines": _last_lines(sandbox), "memory_kills": _memory_kills(sandbox)}
    return _tab(visit, sandbox, "preview", 200, events=sandbox.events.order_by("-id")[:6], **troubles)


@page(Role.MEMBER)
def terminal(visit: Visit, sandbox_id: str) -> HttpResponse:
    return _tab(visit, visit.sandbox(sandbox_id, even_ended=True), "terminal")


@page(Role.MEMBER)
def browse(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id, even_ended=True)
    if _why_unreachable(sandbox):
        return _tab(visit, sandbox, "files")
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
        elif files.image_type(path):
            shown["is_image"] = entry.size <= files.MAX_IMAGE_BYTES
        else:
            shown |= {"text": files.text_of(guest, path), "limit_bytes": files.MAX_TEXT_BYTES}
            visit.record("file.view", sandbox.id, path)
    except ApiError as error:
        shown["error"] = error
    names = [name for name in path.split("/") if name]
    crumbs = [(name, posixpath.join("/", *names[: index + 1])) for index, name in enumerate(names)]
    return _tab(visit, sandbox, "files", shown["error"].status if "error" in shown else 200, crumbs=crumbs, **shown)


@page(Role.VIEWER)
def logs(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox, filters = visit.sandbox(sandbox_id, even_ended=True), log_entries.filters_of(visit)
    entries = log_entries.entries_of(sandbox, **filters)
    if visit.asked("download"):
        lines = (f"{entry.time_s:.3f} {entry.level} {entry.source}: {entry.message}" for entry in entries)
        # It may be read in a terminal.
        text = "".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) + "\n" for line in lines)
        headers = {"Content-Disposition": f'attachment; filename="{sandbox.id}.log"'}
        return HttpResponse(text, content_type="text/plain; charset=utf-8", headers=headers)
    return _tab(visit, sandbox, "logs", entries=entries, levels=history.LEVELS, sources=log_entries.SOURCES, **filters)


@page(Role.VIEWER)
def metrics(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id, even_ended=True)
    samples = history.metrics(sandbox) if sandbox.state not in GONE and sandbox.node.is_live else []
    if not samples:
        return _tab(visit, sandbox, "metrics")
    chart = charts.usage_of(samples, list(sandbox.events.order_by("-id")[:MAX_EVENTS])[::-1], timezone.now())
    if visit.asked("csv"):
        return csv_response(f"{sandbox.id}-metrics", chart.rows())
    return _tab(visit, sandbox, "metrics", chart=chart, memory_kills=samples[-1].out_of_memory_kills)
