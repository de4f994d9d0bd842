"""The nodes. They serve every team, so this is for operators."""

from datetime import timedelta
from typing import Any

from django.db.models import Count, F, Q, QuerySet, Sum
from django.http import HttpResponse
from django.urls import reverse
from django.utils import timezone

from aenv_common.api.errors import ApiError
from sandboxes.console import standing
from sandboxes.console.pages import FORM, WRITE, Visit, page
from sandboxes.console.queries import attention
from sandboxes.console.queries.pressure import strain_of
from sandboxes.console.queries.search import Term
from sandboxes.models import Gauge, MemoryKill, Node, Role, Sandbox, Shortage
from sandboxes.nodes.client import NodeClient
from sandboxes.states import AWAKE, State
from sandboxes.upkeep import draining
from sandboxes.upkeep.heartbeats import access_node

MAX_SHORTAGES = 20
KILLS_COUNTED_FOR = timedelta(hours=1)
STANDINGS = {"ready": "running", "draining": "changing", "silent": "failed", "lost": "failed"}
# For each figure of a team on a node, the term that finds the sandboxes behind it.
TEAM_LINKS = {"running": "state:running", "changing": "state:changing", "paused": "state:paused", "kills": "oom<1h"}


def _recent_kills() -> QuerySet[MemoryKill]:
    return MemoryKill.objects.filter(at__gt=timezone.now() - KILLS_COUNTED_FOR)


def _state_of(node: Node) -> dict[str, Any]:
    remaining = draining.remaining(node) if node.state == "draining" else None
    return {
        "node": node,
        "remaining": remaining,
        "standing": "paused" if remaining == 0 else STANDINGS.get(node.state, "ended"),
        "word": "drained" if remaining == 0 else node.state,
        "strain": strain_of(node),
    }


@page(Role.VIEWER, operator=True)
def nodes(visit: Visit) -> HttpResponse:
    awake = Q(state__in=AWAKE)
    reserved = Sandbox.objects.filter(state__in=(*AWAKE, State.PAUSED)).values("node")
    reserved_by_node = {
        row["node"]: row
        for row in reserved.annotate(
            paused=Count("id", filter=~awake),
            cpus=Sum("cpu_count", filter=awake, default=0),
            mib=Sum("memory_mib", filter=awake, default=0),
        )
    }
    used = Gauge.objects.values("node").annotate(cores=Sum("cpu_cores"), memory_bytes=Sum("memory_used_bytes"))
    used_by_node = {row["node"]: row for row in used}
    kills_by_node = dict(_recent_kills().values_list("node").annotate(processes=Sum("count")))
    rows: list[dict[str, Any]] = []
    for node in Node.objects.order_by(F("revoked_at").asc(nulls_first=True), "name"):
        host_used_mib = node.memory_total_mib - node.memory_available_mib
        rows.append(
            {
                **_state_of(node),
                "kills": kills_by_node.get(node.id, 0),
                "reserved": reserved_by_node.get(node.id, {"paused": 0, "cpus": 0, "mib": 0}),
                # What a silent node last said is no longer a measurement.
                "used": used_by_node.get(node.id, {"cores": 0, "memory_bytes": 0}) if node.is_live else {},
                "host_used_mib": host_used_mib if node.is_live else None,
                "pressure_pct": round(100 * host_used_mib / max(node.memory_total_mib, 1)) if node.is_live else None,
            }
        )
    return visit.render(
        "nodes",
        rows=rows,
        members=[row for row in rows if not row["node"].revoked_at],
        concerns=[each for row in rows for each in attention.of_node(row["node"], visit.url("node", row["node"].id))],
        live_count=sum(row["node"].is_live for row in rows),
        shortages=Shortage.objects.order_by("-minute", "-count")[:MAX_SHORTAGES],
    )


@page(Role.VIEWER, operator=True)
def one_node(visit: Visit, node_id: str) -> HttpResponse:
    """A list of sandboxes is one team's, so each count here leads into its own team."""
    node, shown = access_node(node_id), Q(hidden=False)
    live = node.sandboxes.filter(state__in=[state for state in State if state != State.ENDED])
    counted = live.values(name=F("team__name")).annotate(
        running=Count("id", filter=shown & standing.STANDINGS["running"]),
        changing=Count("id", filter=shown & standing.STANDINGS["changing"]),
        paused=Count("id", filter=shown & standing.STANDINGS["paused"]),
        building=Count("id", filter=~shown),
        memory_bytes=Sum("gauge__memory_used_bytes"),
    )
    teams: dict[str, dict[str, Any]] = {each["name"]: dict(each) for each in counted}
    kills = _recent_kills().filter(node=node).values_list("sandbox__team__name").annotate(processes=Sum("count"))
    for name, processes in kills:
        teams.setdefault(name, {"name": name})["kills"] = processes
    for name, team in teams.items():
        team["urls"] = {
            what: reverse("sandboxes", args=[name], query={"q": f"{Term('node', ':', node.name)} {term}"})
            for what, term in TEAM_LINKS.items()
        }
    row = _state_of(node) | {"kills": sum(processes for _, processes in kills)}
    return visit.render(
        "node",
        row=row,
        rows=[row],
        node=node,
        concerns=list(attention.of_node(node, None)),
        teams=[teams[name] for name in sorted(teams)],
    )


@page(Role.VIEWER, FORM, operator=True)
def drain(visit: Visit, node_id: str) -> HttpResponse:
    node = access_node(node_id)

    def act() -> HttpResponse:
        draining.set_draining(node, True)
        return visit.go("nodes", notice=f"Draining {node.name}.")

    if Node.objects.accepting().filter(runtime=node.runtime).exclude(id=node.id).exists():
        outcome = "Those that it runs move to other nodes, with their memory and processes. Their open requests break."
    else:
        outcome = (
            "No other node can take those that it runs, so they stay until one can, and every new start is refused."
        )
    intro = f"It takes no more sandboxes. {outcome}"
    return visit.confirm(act, title=f"Drain {node.name}", submit="Drain", intro=intro)


@page(Role.VIEWER, WRITE, operator=True)
def undrain(visit: Visit, node_id: str) -> HttpResponse:
    node = access_node(node_id)
    draining.set_draining(node, False)
    return visit.go("nodes", notice=f"{node.name} is no longer draining.")


@page(Role.VIEWER, operator=True)
def cache(visit: Visit, node_id: str) -> HttpResponse:
    """The page fetches this for each row, so that one slow node does not hold up the page."""
    node = access_node(node_id)
    try:
        stats = NodeClient(node).cache_use() if node.is_live else None
    except ApiError:
        stats = None
    return visit.render("parts/cache", stats=stats)
