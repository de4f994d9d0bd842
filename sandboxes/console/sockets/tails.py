"""Following logs. Lines are sent as the HTML that the page itself is rendered with."""

import asyncio
from itertools import groupby
from typing import Any

from django.template.loader import render_to_string

from aenv_common.api.errors import ApiError
from aenv_common.protocol.messages import LogEntry
from sandboxes.console.pages import Visit
from sandboxes.console.queries import logs
from sandboxes.console.sockets.base import ConsoleSocket, in_thread
from sandboxes.states import State
from templates_app.console import browsing
from templates_app.models import Build, Status

POLL_EVERY_S = 1
LINES_PER_MESSAGE = 500


class SandboxLog(ConsoleSocket):
    """Sends `{"lines": html, "first": bool}`. The first message replaces what the page has."""

    def access(self, visit: Visit, **arguments: str) -> None:
        self._sandbox = visit.sandbox(arguments["sandbox_id"], even_ended=True)
        self._filters = logs.filters_of(visit)

    async def serve(self) -> str | None:
        # Entries of the guest can arrive late, so their times cannot serve as a cursor.
        sent: set[LogEntry] | None = None
        while True:
            sandbox = self._sandbox
            try:
                entries = await in_thread(lambda: logs.entries_of(self._sandbox, **self._filters))
            except ApiError:
                return None
            new = [entry for entry in entries if sent is None or entry not in sent]
            if new or sent is None:
                await self.send_json(lines=await _lines(new), first=sent is None)
            if sandbox.state == State.ENDED:
                return "The sandbox has ended."
            sent = set(entries)
            await asyncio.sleep(POLL_EVERY_S)


class BuildLog(ConsoleSocket):
    """Sends `{"step": name, "lines": html, "after": id, "status": word}` for the lines after the query's `after`."""

    def access(self, visit: Visit, **arguments: str) -> None:
        self._build = browsing.access_build(visit.team, arguments["template_id"], arguments["build_id"])

    async def serve(self) -> str:
        self._after = self.visit.row_id("after")
        while True:
            over, lines = await in_thread(self._poll)
            for step, in_step in groupby(lines, key=lambda line: line.step):
                shown = list(in_step)
                self._after = shown[-1].id
                await self.send_json(
                    step=browsing.step_title(step), lines=await _lines(shown), after=self._after, status=self._status
                )
            if len(lines) < LINES_PER_MESSAGE:
                if over:
                    return "The build is over."
                await asyncio.sleep(POLL_EVERY_S / 2)

    def _poll(self) -> tuple[bool, list[Any]]:
        # The status is read before the log, so that no line is missed at the end.
        build = Build.objects.filter(id=self._build.id).defer("recipe", "env").first()
        over = build is None or build.status not in (Status.WAITING, Status.BUILDING)
        self._status = build and build.shown_status
        return over, list(self._build.log.filter(id__gt=self._after).order_by("id")[:LINES_PER_MESSAGE])


async def _lines(entries: list[Any]) -> str:
    return await in_thread(lambda: render_to_string("console/parts/log_lines.html", {"entries": entries}))
