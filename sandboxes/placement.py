"""Which nodes a sandbox may start on, best first. A node has the last word on whether it has room."""

from sandboxes.models import Kind, Node, Snapshot, Status
from templates_app.errors import ApiError


class NoNode(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(503, message, error_code="sandbox_no_compatible_node", headers={"Retry-After": "2"})


def live_nodes() -> list[Node]:
    nodes = sorted(Node.objects.live(), key=lambda node: node.load)
    if not nodes:
        raise NoNode("No node is connected. Start a host agent, or see its log for why it stopped.")
    return nodes


def obstacle(snapshot: Snapshot, node: Node, *, memory: bool = True) -> str | None:
    """Why this node cannot restore this snapshot."""
    capture = snapshot.capture
    if node.id != snapshot.node_id and not snapshot.stored:
        return "lacks the saved state, which has not reached the object store from the node that took it"
    if node.runtime != capture.runtime:
        return f"runs {node.runtime}, and the state was saved on {capture.runtime}"
    if memory and capture.has_memory and (missing := set(capture.cpu_features) - set(node.cpu_features)):
        return f"lacks CPU features that the saved memory relies on ({', '.join(sorted(missing)[:5])})"
    return None


def nodes_for(snapshot: Snapshot, nodes: list[Node], *, memory: bool = True) -> list[Node]:
    if snapshot.status == Status.LOST:
        message = f"The saved state was lost: node {snapshot.node.name!r} no longer has it, and had not yet stored it."
        raise ApiError(500, f"{message} It can only be deleted.", error_code="damaged")
    obstacles = {node: obstacle(snapshot, node, memory=memory) for node in nodes}
    able = [node for node in nodes if not obstacles[node]]
    if not able:
        reasons = "; ".join(f"{node.name!r} {obstacles[node]}" for node in nodes[:5])
        raise NoNode(
            f"No connected node can restore this: {reasons}. Start node {snapshot.node.name!r}, or one like it."
        )
    if snapshot.kind != Kind.WARM_UP:
        # Its own node need not download it. A template is soon cached everywhere, so there only load counts.
        able.sort(key=lambda node: node.id != snapshot.node_id)
    return able
