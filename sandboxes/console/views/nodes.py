"""The nodes. They serve every team, so this is for operators."""

from typing import Any

from django.db.models import Count, Q, Sum
from django.http import HttpResponse

from sandboxes.agent import Agent
from sandboxes.console.pages import Visit, page
from sandboxes.models import Gauge, Node, Role, Sandbox
from sandboxes.states import AWAKE, State
from templates_app.errors import ApiError, NotFound


def access_node(node_id: str) -> Node:
    node = Node.objects.filter(id=node_id).first()
    if node is None:
        raise NotFound(f"There is no node {node_id[:64]!r}.")
    return node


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
    for node in Node.objects.order_by("name"):
        host_used_mib = node.memory_total_mib - node.memory_available_mib
        rows.append(
            {
                "node": node,
                "reserved": reserved_by_node.get(node.id, {"paused": 0, "cpus": 0, "mib": 0}),
                # What a silent node last said is no longer a measurement.
                "used": used_by_node.get(node.id, {"cores": 0, "memory_bytes": 0}) if node.is_live else {},
                "host_used_mib": host_used_mib if node.is_live else None,
                "pressure_pct": round(100 * host_used_mib / max(node.memory_total_mib, 1)) if node.is_live else None,
            }
        )
    return visit.render("nodes", rows=rows, live_count=sum(row["node"].is_live for row in rows))


@page(Role.VIEWER, operator=True)
def cache(visit: Visit, node_id: str) -> HttpResponse:
    """Asked for row by row, so that one slow node does not hold up the page."""
    node = access_node(node_id)
    try:
        stats = Agent(node).cache_use() if node.is_live else None
    except ApiError:
        stats = None
    return visit.render("parts/cache", stats=stats)
