"""Which nodes a sandbox may start on, best first.

Heartbeats only rank the nodes. Each node has the last word on whether it has room, so replicas that choose at the same
moment cannot overfill one.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cache
from typing import NoReturn

from django.db.models import Case, F, FloatField, QuerySet, Value, When
from django.db.models.functions import Random
from django.utils import timezone

from aenv_common.api.errors import ApiError
from aenv_common.prepared import prepared
from aenv_common.protocol.messages import Capture, Cause, Machine, Refusal, RuntimeName, Stack
from sandboxes import snapshots
from sandboxes.models import Kind, Node, Shortage, Snapshot
from sandboxes.models.nodes import silence_horizon
from sandboxes.nodes.client import NodeClient, Refused

# A start reads this many nodes, however many there are, unless all of them refuse.
SHORTLIST = 8
# These are added to a node's headroom, which is at most 1.
SNAPSHOT_BONUS = 2.0
IMAGE_BONUS = 0.15
# Without it, all starts between two heartbeats would go to the same node.
JITTER = 0.1
CPU_WEIGHT = 0.5
# Puts a node that has troubles behind every other, unless it holds the snapshot.
TROUBLE_PENALTY = 1.5
STORE_WAIT_S = 45

_CAUSES = {Cause.SHORT_OF_MEMORY: "short of memory", Cause.DISK_FULL: "out of disk", Cause.INCOMPATIBLE: "incompatible"}
_STATES = {"draining": "draining", "silent": "not answering", "lost": "lost"}


class NoNode(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(503, message, error_code="sandbox_no_compatible_node", headers={"Retry-After": "2"})


def headroom_of(node: Node, cpu_cores: float) -> float:
    """The free share of memory or of `max_sandboxes`, whichever is less, minus weights for busy CPUs and troubles."""
    memory = (node.memory_available_mib - node.memory_floor_mib) / max(node.memory_total_mib, 1)
    sandboxes = 1 - node.sandbox_count / max(node.max_sandboxes, 1)
    busy = cpu_cores / max(node.cpu_count, 1)
    return min(memory, sandboxes, 1) - CPU_WEIGHT * min(max(busy, 0), 1) - TROUBLE_PENALTY * bool(node.trouble_lines)


def live_nodes(root: Stack | None = None, limit: int | None = None) -> list[Node]:
    """The nodes that accept new sandboxes, best first for this root image."""
    return _ranked(root, None, limit) or Search(None, []).refuse()


def check_any_node_like(source: Node, machine: Machine) -> None:
    """Refuses unless some node that takes sandboxes could restore memory that is captured on `source`."""
    if source.is_accepting:
        return
    to_come = Capture(
        id="",
        runtime=RuntimeName(source.runtime),
        machine=machine,
        root=Stack(0),
        has_memory=True,
        files={},
        parts={},
        cpu_features=tuple(source.cpu_features),
        added_bytes=0,
        host=source.host,
    )
    if all(node.runtime != source.runtime or to_come.misfit(node.cpu_features, node.host) for node in live_nodes()):
        raise NoNode(
            f"Node {source.name!r} is draining, and no other could restore memory that was saved on it. "
            "Undrain it, or add a node like it."
        )


def check_any_not_full(source: Node) -> None:
    """Refuses if every node runs its maximum. `source` is asked, since its heartbeat may predate a kill."""
    if not source.is_accepting or Node.objects.accepting().filter(sandbox_count__lt=F("max_sandboxes")).exists():
        return
    report = NodeClient(source).report()
    if len(report.sandboxes) >= report.max_sandboxes:
        remedy = "Pause or kill sandboxes, raise AENV_MAX_SANDBOXES, or add a node."
        raise Refused(Refusal(Cause.NODE_FULL, f"Every node runs its maximum of sandboxes. {remedy}"))


def shortage_of(node: Node) -> str | None:
    """Why the node has no room, as of its last heartbeat."""
    if node.sandbox_count >= node.max_sandboxes:
        return "full"
    return "short of memory" if node.memory_available_mib <= node.memory_floor_mib else None


def obstacle(snapshot: Snapshot, node: Node, *, memory: bool = True) -> str | None:
    """Why this node cannot restore this snapshot."""
    if node.id != snapshot.node_id and not snapshot.stored:
        return "lacks the saved state, which has not reached the object store from the node that took it"
    return _mismatch(snapshot, node, memory=memory)


class Search:
    """Hands out the nodes to try for one start. When none is left, its error says what ruled each out."""

    def __init__(
        self, snapshot: Snapshot | None, shortlist: Iterable[Node] | None = None, *, memory: bool = True
    ) -> None:
        self._snapshot = snapshot
        self._memory = memory
        self._refused: dict[str, str] = {}
        self._given: set[str] = set()
        self._widened = False
        if snapshot:
            snapshots.check_not_lost(snapshot)
        self._waiting = deque(self._able(self._ranked(SHORTLIST) if shortlist is None else shortlist))

    @classmethod
    def exhausted(cls) -> "Search":
        """For a start that must stay on the node that the caller has chosen."""
        search = cls(None, [])
        search._widened = True
        return search

    @property
    def has_spare(self) -> bool:
        return bool(self._waiting)

    def first(self) -> Node:
        return self.next() or self.refuse()

    def next(self) -> Node | None:
        if not self._waiting and not self._widened:
            self._widen()
        if not self._waiting:
            return None
        self._given.add(self._waiting[0].id)
        return self._waiting.popleft()

    def note(self, node: Node, error: ApiError) -> None:
        self._refused[node.id] = _CAUSES.get(error.cause, "full") if isinstance(error, Refused) else _STATES["silent"]

    def refuse(self, last: ApiError | None = None) -> NoReturn:
        """`last` is the answer of the last node tried. It is raised again, with a summary of all the nodes."""
        nodes = list(Node.objects.filter(revoked_at=None))
        counts = Counter(reason for node in nodes if (reason := self._reason_against(node))).most_common()
        summary = ", ".join(
            f"{count}{'' if place else ' node' if count == 1 else ' nodes'} {reason}"
            for place, (reason, count) in enumerate(counts)
        )
        if last or any(node.is_live for node in nodes):
            message = f"No node can take the sandbox: {summary}. {last.message if last else self._remedy(nodes)}"
        else:
            message = "No node is connected. Start a host agent, or see its log for why it stopped."
        _record(summary or "no node is connected", message)
        error = last or NoNode(message)
        error.message, error.args = message, (message,)
        error.headers.setdefault("Retry-After", "2")
        raise error

    def _ranked(self, limit: int | None = None) -> list[Node]:
        if self._snapshot is None:
            return _ranked(None, None, limit)
        # The snapshot's own node need not download it. A warm-up is soon cached everywhere, so it gets no bonus.
        holder_id = None if self._snapshot.kind == Kind.WARM_UP else self._snapshot.node_id
        return _ranked(self._snapshot.capture.root, holder_id, limit)

    def _able(self, nodes: Iterable[Node]) -> list[Node]:
        snapshot = self._snapshot
        return [node for node in nodes if not (snapshot and obstacle(snapshot, node, memory=self._memory))]

    def _widen(self) -> None:
        self._widened = True
        snapshot = self._snapshot
        rest = [node for node in self._ranked() if node.id not in self._given]
        if snapshot:
            rest = [node for node in rest if not _mismatch(snapshot, node, memory=self._memory)]
        # Heartbeats lag, so a few nodes are asked even if they look full.
        rest = [node for place, node in enumerate(rest) if place < SHORTLIST or not shortage_of(node)]
        if snapshot and rest and not self._able(rest):
            snapshots.try_to_store(snapshot, STORE_WAIT_S)
        self._waiting.extend(self._able(rest))

    def _reason_against(self, node: Node) -> str | None:
        if node.id in self._refused:
            return self._refused[node.id]
        if not node.is_accepting:
            return _STATES.get(node.state)
        if snapshot := self._snapshot:
            if _mismatch(snapshot, node, memory=self._memory):
                return "incompatible"
            if obstacle(snapshot, node, memory=self._memory):
                return "without the saved state"
        return shortage_of(node)

    def _remedy(self, nodes: list[Node]) -> str:
        if snapshot := self._snapshot:
            for node in nodes:
                if node.is_accepting and (why := obstacle(snapshot, node, memory=self._memory)):
                    return f"Node {node.name!r} {why}. Start node {snapshot.node.name!r}, or one like it."
        return "Undrain a node, or add one."


def _ranked(root: Stack | None, holder_id: str | None, limit: int | None) -> list[Node]:
    return _ranking(limit)(silence_horizon(), (root and root.cache_mark) or None, holder_id)


@cache
def _ranking(limit: int | None) -> Callable[..., list[Node]]:
    @prepared
    def best(heard_after: datetime, cache_mark: str | None, holder_id: str | None) -> QuerySet[Node]:
        bonus = Case(
            When(id=holder_id, then=Value(SNAPSHOT_BONUS)),
            When(cached__contains=cache_mark, then=Value(IMAGE_BONUS)),
            default=Value(0.0),
            output_field=FloatField(),
        )
        score = F("headroom") + bonus + Random() * Value(JITTER)
        return Node.objects.accepting(heard_after).order_by(score.desc())[:limit]

    return best


def _mismatch(snapshot: Snapshot, node: Node, *, memory: bool) -> str | None:
    capture = snapshot.capture
    if node.runtime != capture.runtime:
        return f"runs {node.runtime}, and the state was saved on {capture.runtime}"
    return capture.misfit(node.cpu_features, node.host) if memory and snapshot.has_memory else None


def _record(summary: str, message: str) -> None:
    same = {"minute": timezone.now().replace(second=0, microsecond=0), "summary": summary}
    if not Shortage.objects.get_or_create(**same, defaults={"message": message.replace("\0", "\ufffd")})[1]:
        Shortage.objects.filter(**same).update(count=F("count") + 1)
