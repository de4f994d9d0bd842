"""The services of a sandbox that is a Compose stack."""

import re
from typing import Any, Literal

from django.http import HttpResponse

from aenv_common.api.errors import ApiError
from aenv_common.protocol.services import ServiceStatus
from sandboxes.console import files
from sandboxes.console.forms import sandboxes as forms
from sandboxes.console.pages import FORM, Visit, page
from sandboxes.console.views.sandboxes.tabs import log_file, render_tab
from sandboxes.models import Role
from sandboxes.nodes.client import NodeClient

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_STOP = "Every process in it is killed, terminals too. Its files stay, and new commands still run there."
_RESTART = "Every process in it is killed, terminals too, and it starts again. This waits until it is ready."


def _shown(service: ServiceStatus) -> tuple[str, str]:
    """Its standing, and the word for it."""
    if service.state == "exited":
        word = "exited" if service.exit_code is None else f"exited with {service.exit_code}"
        return "failed" if service.exit_code else "ended", word
    if service.state != "running":
        return "changing", service.state
    standings = {"starting": "changing", "unhealthy": "failed"}
    return standings.get(service.health or "", "running"), service.health or "running"


@page(Role.VIEWER)
def services(visit: Visit, sandbox_id: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id, even_ended=True)
    chosen = files.check_service(sandbox, visit.asked("service"))
    shown: dict[str, Any] = {"chosen": chosen}
    if chosen:
        node = NodeClient(sandbox.node, retry=False)
        try:
            files.check_awake(sandbox)
            shown["services"] = [(service, *_shown(service)) for service in node.services(sandbox.id)]
            shown["output"] = output = _COLOURS.sub("", node.service_log(sandbox.id, chosen).text)
            if visit.asked("download"):
                return log_file(f"{sandbox.id}-{chosen}", output.splitlines())
        except ApiError as error:
            # With status 200, so that a poll replaces the states that are no longer known.
            shown["error"] = error
    return render_tab(visit, sandbox, "services", **shown)


@page(Role.MEMBER, FORM)
def stop(visit: Visit, sandbox_id: str) -> HttpResponse:
    return _change(visit, sandbox_id, "stop", _STOP)


@page(Role.MEMBER, FORM)
def restart(visit: Visit, sandbox_id: str) -> HttpResponse:
    return _change(visit, sandbox_id, "restart", _RESTART)


def _change(visit: Visit, sandbox_id: str, action: Literal["stop", "restart"], intro: str) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id)

    def act(asked: dict[str, Any]) -> HttpResponse:
        files.check_awake(sandbox)
        NodeClient(sandbox.node).replace_service(sandbox.id, asked["service"], action)
        visit.record(f"sandbox.{action}_service", sandbox.id, asked["service"])
        return visit.go("services", sandbox.id, service=asked["service"])

    return visit.form(
        forms.one_service(sandbox.services or []),
        act,
        initial={"service": visit.asked("service")},
        title=f"{action.capitalize()} a service",
        submit=action.capitalize() if sandbox.services else "",
        intro=intro if sandbox.services else "This sandbox is not a Compose stack, so it has no services.",
        danger=action == "stop",
    )
