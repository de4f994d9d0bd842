"""What needs attention, for the overview and the page of nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Count, Max, Sum
from django.template.defaultfilters import pluralize

from sandboxes.console.pages import Visit
from sandboxes.console.queries.health import Health
from sandboxes.console.queries.listing import GROUPINGS
from sandboxes.console.queries.pressure import strain_of
from sandboxes.console.queries.search import Term, condition, parse, spell
from sandboxes.models import MemoryKill, Node, Shortage
from sandboxes.states import Reason, State
from sandboxes.teams import quotas
from sandboxes.upkeep.health import control_plane_troubles
from templates_app.console.progress import Progress

MAX_CAUSES = 8
STUCK = "state:changing changed>2m"
IDLE = "state:running idle>30m"


@dataclass(frozen=True)
class Concern:
    standing: str
    word: str
    title: str
    detail: str
    # None if the reader has no page that says more.
    url: str | None


def concerns(visit: Visit, health: Health) -> list[Concern]:
    """Failures first."""
    found = [
        *_of_starts(visit, health.since),
        *_of_nodes(visit, health),
        *(Concern("failed", "trouble", "Control plane", each, "/readyz") for each in control_plane_troubles()),
        *_of_sandboxes(visit, health),
        *_of_memory_kills(visit, health),
        *_of_builds(visit, health),
    ]
    return sorted(found, key=lambda concern: concern.standing != "failed")


def of_node(node: Node, url: str | None) -> Iterator[Concern]:
    """A node that was stopped or shut out on purpose needs no attention."""
    title, strain, pressure = f"Node {node.name}", strain_of(node), node.pressure
    if node.state in ("silent", "lost"):
        heard = f"Last heard from at {node.heard_at:%Y-%m-%d %H:%M} UTC." if node.heard_at else "Never heard from."
        yield Concern("failed", node.state, title, heard, url)
    for trouble in node.troubles:
        yield Concern("failed", "trouble", title, trouble, url)
    if node.state == "draining":
        yield Concern("changing", "draining", title, "It takes no new sandboxes.", url)
    details = []
    if strain and strain.limits:
        details.append(f"It is {' and '.join(strain.limits)}, so it takes no new sandboxes.")
    if pressure and pressure.held:
        details.append(f"Sandboxes held still: {pressure.held:,}.")
    if pressure and pressure.displaced:
        details.append(f"Sandboxes hibernated for their memory: {pressure.displaced:,}.")
    if details:
        yield Concern("changing", "pressure", title, " ".join(details), url)


def _of_starts(visit: Visit, since: datetime) -> Iterator[Concern]:
    """What refuses starts, which leave no sandbox behind to tell of it."""
    url = visit.url("nodes") if visit.is_operator else None
    if not Node.objects.accepting().exists():
        why = "Every node that answers is draining." if Node.objects.live().exists() else "No node is connected."
        remedy = "Undrain or add one." if visit.is_operator else "Tell an operator."
        yield Concern("failed", "refusing", "Every start is refused", f"{why} {remedy}", url)
    shortages = Shortage.objects.filter(minute__gte=since.replace(second=0, microsecond=0))
    if last := shortages.order_by("-minute", "-count").first():
        # Every team's are counted together, so only operators are told how many.
        count = shortages.aggregate(count=Sum("count"))["count"]
        starts = f"{count:,} start{pluralize(count)}" if visit.is_operator else "Starts"
        detail = f"Of any team. The last, at {last.minute:%H:%M} UTC: {last.summary}."
        yield Concern("changing", "refused", f"{starts} that no node could take", detail, url)
    for quota in quotas.quotas_of(visit.team) if visit.team.has_quota else ():
        if quota.limit is not None and quota.used >= quota.limit:
            detail = f"{quota.used:,} of {quota.limit:,} {quota.what} are in use, so starts are refused."
            yield Concern("changing", "refusing", "The team is at its quota", detail, visit.url("team"))


def _of_nodes(visit: Visit, health: Health) -> Iterator[Concern]:
    """Only operators are told of the nodes that hold none of the team's sandboxes."""
    nodes = Node.objects.filter(revoked_at=None).order_by("name")
    if not visit.is_operator:
        held = health.sandboxes.filter(state__in=[state for state in State if state != State.ENDED])
        nodes = nodes.filter(id__in=held.values("node"))
    for node in nodes:
        own = visit.url("sandboxes", q=str(Term("node", ":", node.name)))
        yield from of_node(node, visit.url("node", node.id) if visit.is_operator else own)


def _of_sandboxes(visit: Visit, health: Health) -> Iterator[Concern]:
    recent = parse(f"state:failed ended<{health.period}")
    causes = health.sandboxes.filter(condition(recent)).values("end_reason", template=GROUPINGS["template"])
    for cause in causes.annotate(count=Count("*"), example=Max("end_detail")).order_by("-count")[:MAX_CAUSES]:
        title = f"{cause['count']:,} of {cause['template']}: {Reason(cause['end_reason']).label.lower()}"
        query = spell([*recent, Term("reason", ":", cause["end_reason"]), Term("template", ":", cause["template"])])
        yield Concern("failed", "failed", title, cause["example"], visit.url("sandboxes", q=query))
    for standing, what, detail, query in (
        ("changing", "stuck between states", "For over 2 minutes. Their node may be down or overloaded.", STUCK),
        ("running", "idle for over 30 minutes", "Pause or kill them to free their places.", IDLE),
    ):
        if count := health.sandboxes.filter(condition(parse(query))).count():
            yield Concern(standing, standing, f"{count:,} {what}", detail, visit.url("sandboxes", q=query))


def _of_memory_kills(visit: Visit, health: Health) -> Iterator[Concern]:
    kills = MemoryKill.objects.filter(at__gt=health.since, sandbox__team=visit.team, sandbox__hidden=False)
    found = kills.aggregate(processes=Sum("count"), sandboxes=Count("sandbox", distinct=True))
    if count := found["processes"]:
        title = f"{count:,} process{pluralize(count, 'es')} killed for memory"
        where = f"In {found['sandboxes']:,} sandbox{pluralize(found['sandboxes'], 'es')}"
        url = visit.url("sandboxes", q=f"oom<{health.period}")
        yield Concern("failed", "killed", title, f"{where}. Use less, or give them more memory.", url)


def _of_builds(visit: Visit, health: Health) -> Iterator[Concern]:
    progress = Progress(visit.team, health.since)
    failed = progress.ended("failed")
    if last := failed.order_by("-finished_at").values_list("template__name", "failure").first():
        count = failed.count()
        url = visit.url("builds", show="failed", period=health.period)
        yield Concern("failed", "failed", f"{count:,} build{pluralize(count)}", ": ".join(last), url)
    if progress.is_stalled:
        detail = "No builder has taken one for over 2 minutes. Check that one is running."
        yield Concern("failed", "stalled", "The queue of builds", detail, visit.url("builds"))
    for wait in progress.quota_waits:
        title = f"{wait.count:,} build{pluralize(wait.count, ' waits,s wait')} for a registry's quota"
        yield Concern("changing", "waiting", title, wait.reason, visit.url("builds", show="rate-limited"))
