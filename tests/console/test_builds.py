"""Templates in the console: building again, tags, and the page of all builds."""

from datetime import timedelta

import pytest
from django.utils import timezone

from aenv_common.protocol.messages import Capped, Machine, Pressure, Stack
from sandboxes.build_backend import Backend
from sandboxes.models import AuditEntry, Node, Team
from templates_app import builds, catalogue, jobs, queues, recipes
from templates_app.builder import pipeline
from templates_app.errors import BuildError, BuildOutage, QuotaSpent
from templates_app.models import Build, Priority, Template
from templates_app.recipes import Recipe, Step
from tests.api.test_many_templates import steps_of
from tests.console.reading import HOME, link, words
from tests.console.support import MARKUP
from tests.support.catalogues import IMAGE, generate, id_of

SIZE = {"cpu_count": 1, "memory_mib": 256}
FORM = {"name": "app", "image": "127.0.0.1:1/app:1", "commands": "pip install a\r\nmake", "user": "dev", **SIZE}


@pytest.fixture
def team(local, monkeypatch):
    monkeypatch.setattr(queues, "wake_workers", lambda: None)
    return Team.objects.get(name="local")


@pytest.fixture
def member(team, signed_in):
    return signed_in("member")


def queue(team, name, recipe=None, machine=None, **fields):
    build = builds.request_build(team, name, ["default"], machine or Machine(1, 256, 10240), **fields)
    builds.start_build(build, recipe or Recipe(from_image=f"127.0.0.1:1/{name}"), None, Priority.BACKGROUND)
    return build


def work(error=None):
    """Has a worker take the next build, which fails with `error` or else succeeds."""

    def end(job):
        if error:
            raise error
        job.save(root=recipes.dump(Stack(1)))

    job = jobs.claim_next()
    job.run(end)
    return Build.objects.get(pk=job.build.pk)


def page_of(build):
    return f"{HOME}templates/{build.template_id}"


def send_as_shown(client, path, **changes):
    form = client.get(path).context["form"]
    return client.post(path, {field.name: field.value() or "" for field in form} | changes)


def test_a_new_build_starts_from_the_working_one_and_not_from_a_failed_try(member):
    member.post(f"{HOME}new-template", FORM)
    working = work()
    send_as_shown(member, link(member.get(page_of(working)), "New build"), commands="false", memory_mib=512)
    assert work(BuildError("exit 1")).recipe["steps"][0]["args"] == ["false", "root"]

    assert send_as_shown(member, link(member.get(page_of(working)), "New build")).status_code == 303
    again = work()
    assert (again.recipe, again.cpu_count, again.memory_mib) == (working.recipe, 1, 256)
    assert len(again.recipe["steps"]) == 3 and again.tags.get().name == "default"


def test_a_new_build_keeps_what_the_form_cannot_spell(team, member):
    steps = (Step("ENV", ("TOKEN", "hunter2")), Step("RUN", ("a\nb",)))
    recipe = Recipe(from_template="base", steps=steps, start_command="serve", ready_command="true")
    queue(team, "app", recipe, Machine(1, 256, 20_000), max_memory_mib=1024, reuse_key="key")
    path = link(member.get(page_of(working := work())), "New build")
    assert "hunter2" not in member.get(path).text
    send_as_shown(member, path, image="ignored")
    again = work()
    assert (again.recipe, again.disk_mib, again.max_memory_mib, again.reuse_key) == (working.recipe, 20000, 1024, "key")
    send_as_shown(member, path, tags="default", force="on", memory_mib=512)
    assert ((other := work()).recipe["force"], other.memory_mib, other.reuse_key) == (True, 512, None)


def test_a_build_whose_files_are_gone_is_refused_and_leaves_nothing(team, member):
    build = queue(team, "app")
    Build.objects.update(recipe=recipes.dump(Recipe(from_archive="gone")))
    answer = send_as_shown(member, f"{page_of(build)}/builds/{build.id}/again")
    assert (answer.status_code, Build.objects.count()) == (400, 1)


def test_a_new_template_takes_a_name_in_use_only_when_told_to(team, member):
    catalogue.register_builtin("base", Stack(1))
    member.post(f"{HOME}new-template", FORM)
    work()
    for name, told in (("APP", "app:default exists"), ("base", "base is built in"), ("a/b", "cannot be a template")):
        assert told in words(member.post(f"{HOME}new-template", FORM | {"name": name}))
    assert not builds.unfinished(team).exists()
    for fields in ({"name": "app:v2"}, {"replace": "on"}):
        assert member.post(f"{HOME}new-template", FORM | fields).status_code == 303


def test_a_tag_moves_back_but_never_to_a_failed_build(team, member):
    first, second, failed = (queue(team, "app") and work(error) for error in (None, None, BuildError("no")))
    assert catalogue.resolve(team, "app") == second
    moved = member.post(f"{page_of(first)}/builds/{first.id}/tag", {"tags": "Default, good"}, follow=True)
    assert f"default (from {second.id}), good" in words(moved)
    for build, tags in ((failed, "default"), (second, "a/b"), (second, ",")):
        assert member.post(f"{page_of(first)}/builds/{build.id}/tag", {"tags": tags}).status_code == 400
    assert catalogue.resolve(team, "app") == catalogue.resolve(team, "app:good") == first
    assert AuditEntry.objects.filter(action="template.tag").count() == 1


def test_each_launch_starts_the_template_whose_page_it_is_on(team, member, play_node):
    play_node()
    generate(team, range(3))
    Template.objects.filter(id=id_of(0)).update(name="base", team=None)
    Template.objects.filter(id=id_of(1)).update(name="base")
    Template.objects.filter(id=id_of(2)).update(name=IMAGE)
    for build in Build.objects.all():
        for path in (page_of(build), f"{page_of(build)}/builds/{build.id}", f"{HOME}templates?q={build.template_id}"):
            assert send_as_shown(member, link(member.get(path), "Launch")).status_code == 303
            assert team.sandboxes.latest("created_at").build_id == build.id


def test_a_build_too_large_for_every_node_fails_without_waiting(team, member, play_node):
    room = Capped(6000, 4000, 512)
    play_node().heartbeat(pressure=Pressure(memory=room, tasks=room, disk=room))
    assert "the largest has 6000 MiB" in words(member.post(f"{HOME}new-template", FORM | {"memory_mib": 7000}))
    assert not Build.objects.exists()

    catalogue.register_builtin("base", Stack(1))
    for needs_a_sandbox in ({"steps": (Step("RUN", ("true",)),)}, {"start_command": "serve"}):
        build = queue(team, "big", Recipe(from_template="base", **needs_a_sandbox), Machine(1, 7000, 10240))
        jobs.claim_next().run(pipeline.run_build)
        build.refresh_from_db()
        assert ("No node can run a sandbox of 7000 MiB" in build.failure, build.failed_by_platform) == (True, False)

    # It may only be restarting.
    Node.objects.filter(id=play_node("larger").row.id).update(heard_at=timezone.now() - timedelta(minutes=1))
    Backend().check_fits(7000)


@pytest.fixture
def importing(team):
    """An import with a build of each status."""
    for name in ("done", "broken", "unlucky", "limited", "busy", "later-1", "later-2"):
        queue(team, name)
    work()
    work(BuildError(f"No such image {MARKUP}"))
    work(BuildOutage("The registry is down."))
    work(QuotaSpent("The registry hub is limiting our rate.", "hub", timezone.now() + timedelta(hours=2, minutes=30)))
    jobs.claim_next().log("Reading layer 2 of 5")
    queue(Team.objects.create(name="other"), "foreign")


def test_the_page_of_builds_tells_how_far_an_import_is_and_why_not_further(importing, signed_in):
    page = signed_in("viewer").get(f"{HOME}builds")
    assert "1 of 7 ready 4 to go" in words(page, "progress")
    assert "busy Base image Reading layer 2 of 5" in words(page, "builds-building")
    assert "unlucky may succeed later The registry is down." in words(page, "builds-failed")
    assert f"broken No such image {MARKUP}" in words(page, "builds-failed") and MARKUP not in page.text
    assert "1 build waits for a registry's quota. The next try is in 2h" in words(page)
    assert words(page).index("later-1") < words(page).index("later-2")
    assert "foreign" not in page.text


def test_the_overview_leads_to_failed_and_waiting_builds_until_they_are_asked_for_again(importing, team, member):
    overview = member.get(HOME)
    assert "limited" in words(member.get(link(overview, "1 build waits for a registry's quota")))
    failed = member.get(link(overview, "2 builds"))
    assert "broken" in words(failed) and "later-1" not in words(failed)
    send_as_shown(member, link(failed, "Retry"))
    queue(team, "broken")
    assert "failed" not in words(member.get(HOME), "attention")


def test_stop_cancels_the_builds_that_the_page_shows_and_no_others(importing, team, member):
    def left():
        return set(Build.objects.filter(status="building").values_list("template__name", flat=True))

    member.post(link(member.get(f"{HOME}builds?show=rate-limited"), "Stop 1 rate-limited"))
    member.post(link(member.get(f"{HOME}builds?q=ter-2"), "Stop 1 unfinished"))
    assert left() == {"busy", "later-1", "foreign"}
    assert "Builds cancelled: 2" in words(member.post(link(member.get(f"{HOME}builds"), "Stop 2"), follow=True))
    assert left() == {"foreign"}
    assert member.post(f"{HOME}cancel-builds?show=ready").status_code == 400


def test_a_queue_that_no_builder_serves_is_called_out(team, member):
    queue(team, "app")
    assert "No builder" not in words(member.get(f"{HOME}builds"))
    Build.objects.update(due_at=timezone.now() - timedelta(minutes=3))
    assert all("No builder" in words(member.get(HOME + path)) for path in ("", "builds"))


def test_the_time_left_follows_the_recent_pace(team, member):
    for number in range(15):
        queue(team, f"app-{number}")
    for _ in range(5):
        work()
    Build.objects.filter(status="ready").update(finished_at=timezone.now() - timedelta(minutes=5))
    assert "10 to go, about 10m" in words(member.get(f"{HOME}builds"))


def test_the_pages_read_no_build_that_ended_long_ago(importing, team, member):
    def cost():
        return steps_of(lambda: [member.get(HOME + path) for path in ("builds", "builds?show=failed")])

    before = cost()
    generate(team, range(1000))
    Build.objects.filter(queue=None).update(queue=team.pk)
    assert cost() - before < 500


def test_the_palette_finds_a_build_a_tagged_name_and_an_image(team, member):
    build = queue(team, "app")
    Template.objects.create(team=team, name=IMAGE, id="image")
    for text, path in ((build.id, f"{page_of(build)}/builds/{build.id}"), ("app:v1", page_of(build))):
        assert member.get(f"{HOME}jump", {"q": text}).url == path
    assert member.get(f"{HOME}jump", {"q": IMAGE}).url == f"{HOME}templates/image"
