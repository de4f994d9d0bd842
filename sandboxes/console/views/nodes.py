"""The nodes. They serve every team, so this is for operators."""

from typing import Any

from django.db.models import Count, F, Q, Sum
from django.http import HttpResponse

from aenv_common.api.errors import ApiError
from sandboxes.console.pages import FORM, WRITE, Visit, page
from sandboxes.models import Gauge, Node, Role, Sandbox, Shortage
from sandboxes.nodes.client import NodeClient
from sandboxes.states import AWAKE, State
from sandboxes.upkeep import draining
from sandboxes.upkeep.heartbeats import access_node

MAX_SHORTAGES = 20
STANDINGS = {"ready": "running", "draining": "changing", "silent": "failed", "lost": "failed"}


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
    rows: list[dict[str, Any]] = []
    for node in Node.objects.order_by(F("revoked_at").asc(nulls_first=True), "name"):
        host_used_mib = node.memory_total_mib - node.memory_available_mib
        remaining = draining.remaining(node) if node.state == "draining" else None
        rows.append(
            {
                "node": node,
                "remaining": remaining,
                "standing": "paused" if remaining == 0 else STANDINGS.get(node.state, "ended"),
                "word": "drained" if remaining == 0 else node.state,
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
        troubled=Node.objects.troubled(),
        live_count=sum(row["node"].is_live for row in rows),
        shortages=Shortage.objects.order_by("-minute", "-count")[:MAX_SHORTAGES],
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
