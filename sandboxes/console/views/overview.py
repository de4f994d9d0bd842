"""The home page, and the palette's jump to any ID."""

from datetime import timedelta

from django.db.models import F, Q, Sum
from django.http import HttpResponse

from aenv_common.api.spreadsheets import csv_response
from sandboxes import snapshots
from sandboxes.console import charts
from sandboxes.console.pages import Visit, page
from sandboxes.console.queries import attention, search
from sandboxes.console.queries.health import MAX_TIMINGS, PERIODS, Health
from sandboxes.console.snippets import exports
from sandboxes.console.standing import Tally
from sandboxes.models import Node, Role, Sandbox
from sandboxes.runs.finding import runs_of
from sandboxes.teams import quotas
from templates_app import builds, catalogue, names
from templates_app.console import browsing
from templates_app.models import Status

# The first-visit checklist stays until the team has a sandbox other than the self-check of `aenv up`.
NOT_SELF_CHECK = "aenv!=self-check"


@page(Role.VIEWER)
def overview(visit: Visit) -> HttpResponse:
    health = Health(visit.team, visit.chosen("period", PERIODS, "1h"))
    (started, failed), latencies = health.starts(), health.latencies()
    others = [count - failures for count, failures in zip(started, failed, strict=True)]
    drawn = {
        "starts": charts.Chart(
            "Starts",
            [
                charts.columns("Not failed", health.steps, others, "--series-1"),
                charts.columns("Failed", health.steps, failed, "--failed"),
            ],
            {"barmode": "stack"},
        ),
        "latency": charts.Chart(
            "Latency, p95",
            [
                charts.line(f"{each.operation.title()}, ms", health.steps, each.p95_ms, f"--series-{number}")
                for number, each in enumerate(latencies, 1)
            ],
            {"yaxis": {"ticksuffix": " ms"}, "xaxis": {"range": [health.steps[0], health.steps[-1] + health.step]}},
        ),
    }
    if wanted := visit.chosen("csv", ("", *drawn), ""):
        return csv_response(wanted, drawn[wanted].rows())

    tally, live = Tally.of(health.sandboxes), Node.objects.live()
    memory = health.memory()
    if visit.is_operator:
        memory |= live.aggregate(
            physical=Sum("memory_total_mib") * 2**20,
            host_used=Sum(F("memory_total_mib") - F("memory_available_mib")) * 2**20,
        )
    ready_templates = catalogue.listed_for(visit.team).filter(builds__status=Status.READY)
    return visit.render(
        "overview",
        health=health,
        periods=PERIODS,
        tally=tally,
        started=sum(started),
        failed=sum(failed),
        starts_a_minute=sum(started) / (health.length / timedelta(minutes=1)),
        failed_pct=100 * sum(failed) / sum(started) if sum(started) else None,
        latencies=latencies,
        timings_cap=MAX_TIMINGS if sum(len(each.ordered_ms) for each in latencies) == MAX_TIMINGS else None,
        charts=drawn,
        memory=memory,
        memory_scale=max(filter(None, memory.values()), default=0),
        quotas=quotas.quotas_of(visit.team) if visit.team.has_quota else [],
        concerns=attention.concerns(visit, health),
        expired=health.expired_count(),
        exports=exports(visit.request),
        ready=None
        if health.sandboxes.filter(search.condition(search.parse(NOT_SELF_CHECK))).exists()
        else {"node": live.exists(), "template": ready_templates.exists(), "key": visit.team.keys.exists()},
    )


@page(Role.VIEWER)
def jump(visit: Visit) -> HttpResponse:
    """Opens what has this ID or name, or else searches the sandboxes."""
    text = visit.asked("q").strip()
    if Sandbox.objects.of(visit.team).filter(id=text.lower()).exists():
        return visit.go("sandbox", text.lower())
    if run := runs_of(visit.team).filter(Q(key=text) | Q(name=text)).order_by("created_at").only("key").last():
        return visit.go("run", run.key)
    if template := browsing.find(visit.team, text):
        return visit.go("template", template.id)
    if snapshot := snapshots.find(visit.team, text):
        return visit.go("snapshot", snapshot.id)
    if (build_id := names.as_build_id(text.lower())) and (build := builds.by_ids(visit.team, [build_id]).first()):
        return visit.go("build", build.template_id, build.id)
    if visit.team.bulk_jobs.filter(id=text).exists():
        return visit.go("job", text)
    return visit.go("sandboxes", q=text)
