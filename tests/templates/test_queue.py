"""The order of builds, and finding, hurrying and cancelling them. The tests stand in for the workers."""

import uuid
from datetime import timedelta

import pytest
from django.db import connection
from django.test import Client
from django.utils import timezone

from aenv_common.api.errors import Conflict
from aenv_common.protocol.messages import Machine
from sandboxes.models import Team
from templates_app import builds, catalogue, jobs, queues
from templates_app.errors import QuotaSpent
from templates_app.models import Build, BuildQueue, Priority, Status
from templates_app.recipes import Recipe
from tests.api.support import refusal
from tests.templates.images import new_name

LONG_AGO = timezone.now() - timedelta(days=30)


def queue(team, name=None, *, image="app", priority=Priority.NORMAL):
    build = builds.request_build(team, name or new_name(), ["default"], Machine(1, 256, 1024))
    builds.start_build(build, Recipe(from_image=image), None, priority)
    return build


def succeed(job):
    job.run(lambda _: None)
    return job.build


def park(job):
    def work(_):
        raise QuotaSpent("The quota is spent.", "quota", timezone.now() + timedelta(hours=6))

    job.run(work)


@pytest.fixture
def api(team):
    return Client(headers={"X-API-Key": team.issue_key("test")})


def post(api, path, **body):
    return api.post(path, body, content_type="application/json")


def states(api, *ids):
    return api.get("/builds", {"buildIDs": ",".join(map(str, ids))}).json()


def test_teams_take_turns_however_much_each_has_queued(team):
    second, third = (Team.objects.create(name=name) for name in ("second", "third"))
    for owner in (*[team] * 4, second, second, third):
        queue(owner)
    served = [succeed(job).template.team for job in iter(jobs.claim_next, None)]
    assert set(served[:3]) == {team, second, third}
    assert set(served[3:5]) == {team, second}


def test_a_team_with_slow_builds_does_not_gather_all_the_workers(team):
    quick = Team.objects.create(name="quick")
    for owner in (team, quick) * 3:
        queue(owner)
    for _ in range(4):
        if (job := jobs.claim_next()).build.template.team == quick:
            succeed(job)
    assert Build.objects.filter(template__team=quick, status=Status.READY).count() == 3


def test_what_is_waited_for_goes_before_the_teams_import(team, api):
    first, second, created, hurried = (queue(team, f"listed-{n}", priority=Priority.BACKGROUND) for n in range(4))
    single = queue(team)
    with pytest.raises(Conflict):
        catalogue.resolve(team, "listed-2")
    assert post(api, "/builds/hurry", buildIDs=[str(hurried.pk)]).status_code == 204
    assert [job.build for job in iter(jobs.claim_next, None)] == [created, hurried, single, first, second]


def test_a_wait_for_a_quota_is_shown_is_no_death_and_ends_with_a_login(team, api):
    build = queue(team)
    assert states(api, build.pk)[0]["queued"] == {"message": "The builders are busy."}
    for _ in range(builds.MAX_ATTEMPTS):
        Build.objects.update(due_at=timezone.now())
        park(jobs.claim_next())
    assert jobs.claim_next() is None
    (state,) = states(api, build.pk)
    assert (state["status"], state["queued"]["message"]) == ("building", "The quota is spent.")
    assert "until" in state["queued"]

    login = {"type": "registry", "username": "ann", "password": "secret"}
    post(api, f"/v2/templates/{build.template_id}/builds/{build.pk}", fromImage="app", fromImageRegistry=login)
    for _ in range(builds.MAX_ATTEMPTS):
        assert jobs.claim_next().build.registry_login == login
        assert "queued" not in states(api, build.pk)[0]
        Build.objects.update(lease_until=LONG_AGO)
        builds.settle()
    assert "worker died 3 times" in states(api, build.pk)[0]["reason"]["message"]


def test_a_build_that_an_earlier_release_queued_is_taken_up(team):
    build = queue(team)
    Build.objects.update(queue=None, due_at=None)
    builds.settle()
    assert jobs.claim_next().build == build


def test_a_long_queue_fails_only_if_no_worker_serves_it(team):
    for _ in range(2):
        queue(team)
    succeed(jobs.claim_next())
    queues.unclaimed().update(due_at=LONG_AGO)
    builds.settle()
    assert queues.due().count() == 1
    BuildQueue.objects.update(served_at=LONG_AGO)
    builds.settle()
    assert "No worker took up" in Build.objects.get(status=Status.ERROR).failure


def test_cancelling_stops_the_worker_and_spares_what_is_ready_or_anothers(team, api):
    ready = queue(team, "app")
    succeed(jobs.claim_next())
    running, job = queue(team, "app"), jobs.claim_next()
    listed, _, foreign = queue(team), queue(team), queue(Team.objects.create(name="second"))

    assert post(api, "/builds/cancel", templateID="app").json() == {"cancelled": 1}
    succeed(job)
    assert catalogue.resolve(team, "app") == ready
    reason = states(api, running.pk)[0]["reason"]
    assert (reason["cancelled"], reason["message"]) == (True, "The build was cancelled.")
    assert "no build" in refusal(post(api, "/builds/cancel", buildIDs=[str(listed.pk), str(foreign.pk)]), 404)
    assert post(api, "/builds/cancel", buildIDs=[str(listed.pk), str(ready.pk)]).json() == {"cancelled": 1}
    assert post(api, "/builds/cancel", all=True).json() == {"cancelled": 1}
    assert [job.build for job in iter(jobs.claim_next, None)] == [foreign]
    assert states(api, foreign.pk) == []


def test_bad_requests_about_builds_are_refused(api):
    for body in ({}, {"all": False}, {"all": True, "templateID": "app"}):
        assert "exactly one" in refusal(post(api, "/builds/cancel", **body), 400)
    for ids in ("", "x", ",".join([uuid.uuid4().hex] * 101)):
        assert "buildIDs" in refusal(api.get("/builds", {"buildIDs": ids}), 400)
    assert "reuseKey" in refusal(post(api, "/v3/templates", name="app", reuse=True), 400)


def test_a_build_is_reused_while_it_is_under_way_or_has_its_tag(api):
    def request(key, name="app"):
        made = post(api, "/v3/templates", name=name, reuseKey=key, reuse=True).json()
        post(api, f"/v2/templates/{made['templateID']}/builds/{made['buildID']}", fromImage="app")
        return made["buildID"], made["status"]

    first, _ = request("one")
    assert request("one") == (first, "building")
    succeed(jobs.claim_next())
    assert request("one") == (first, "ready")
    request("two")
    succeed(jobs.claim_next())
    assert request("one")[1] == "waiting"
    post(api, "/builds/cancel", all=True)
    assert {request("one", name)[1] for name in ("app", "app:v2", "other")} == {"waiting"}


def test_the_queue_costs_no_more_as_it_and_the_history_grow(team, api):
    held = Team.objects.create(name="held")

    def steps_with(more):
        """As counted by SQLite's virtual machine."""
        for owner, status, due_at in (
            (team, Status.READY, None),
            (team, Status.BUILDING, timezone.now()),
            (held, Status.BUILDING, timezone.now() + timedelta(hours=1)),
        ):
            like = {"template": queue(owner).template, "queue_id": owner.pk, "recipe": {}, "quota": "quota"}
            Build.objects.bulk_create(Build(status=status, due_at=due_at, priority=2, **like) for _ in range(more))
        steps = []
        connection.connection.set_progress_handler(lambda: steps.append(None), 10)
        made = post(api, "/v3/templates", name=new_name(), reuseKey="key", reuse=True).json()
        post(api, f"/v2/templates/{made['templateID']}/builds/{made['buildID']}", fromImage="app")
        queues.announce()
        for _ in range(4):
            states(api, succeed(jobs.claim_next()).pk)
        for quota in ("quota", "other"):
            queues.held_until(held.pk, quota)
        builds.settle()
        connection.connection.set_progress_handler(None, 0)
        return len(steps)

    few = steps_with(20)
    assert steps_with(500) < 1.2 * few
