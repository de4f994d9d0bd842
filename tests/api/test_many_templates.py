"""What a request costs does not depend on how many templates there are. benchmarks/templates.py has the times."""

import random
import re
from itertools import pairwise

import pytest
from django.db import connection
from django.utils import timezone

from sandboxes.models import Snapshot, Status, Team
from sandboxes.upkeep import cleanup
from templates_app import builds, cache
from templates_app.api import browsing
from templates_app.console import browsing as console
from templates_app.models import Build, CachedStage, Tag, Template
from tests.api.support import refusal
from tests.support.catalogues import IMAGE, Visitor, generate, id_of, name_of


@pytest.fixture
def team(local):
    return Team.objects.get(name="local")


@pytest.fixture
def visitor(team):
    return Visitor(team)


def steps_of(call):
    """How many instructions SQLite runs for it. Unlike a time, that is the same in every run."""
    steps = []
    connection.connection.set_progress_handler(lambda: steps.append(None), 1)
    try:
        call()
    finally:
        connection.connection.set_progress_handler(None, 1)
    return len(steps)


def walk(visitor, **query):
    while True:
        response = visitor.get("/v2/templates", **query)
        yield from (row["templateID"] for row in response.json())
        if "X-Next-Token" not in response.headers:
            return
        query["nextToken"] = response.headers["X-Next-Token"]


def shown(page):
    return re.findall(r"data-main>([^<]+)<", page.text)


def test_no_request_reads_more_rows_when_there_are_more_templates(team, visitor, play_node):
    node = play_node()
    generate(team, range(400), node.row)
    calls = visitor.calls(250) | {"settling builds": builds.settle, "heartbeat": node.heartbeat}
    for call in calls.values():
        call()
    before = {title: steps_of(call) for title, call in calls.items()}
    generate(team, range(400, 900), node.row)
    generate(Team.objects.create(name="other"), range(900, 1400), node.row)
    grown = {title: steps_of(call) - before[title] for title, call in calls.items()}
    # Reading the team's new rows would take over 2,000 steps. A heartbeat varies by some hundreds.
    assert {title: steps for title, steps in grown.items() if steps > 1200} == {}


def test_the_consoles_list_only_counts_the_other_templates_and_the_clean_up_reads_no_cold_one(team, visitor, play_node):
    generate(team, range(200), play_node().row)
    calls = [lambda: visitor.page("templates"), cleanup.clean_up]
    before = [steps_of(call) for call in calls]
    generate(team, range(200, 1200))
    listing, cleaning = (steps_of(call) - steps for call, steps in zip(calls, before, strict=True))
    # Counting a row in an index takes 3 steps, and reading it 9.
    assert listing < 6 * 1000
    assert cleaning < 500


def test_pages_hold_each_own_and_built_in_template_once_in_order(team, visitor):
    generate(team, range(30))
    generate(Team.objects.create(name="other"), range(30, 35))
    Template.objects.filter(id__in=map(id_of, range(0, 30, 4))).update(team=None)
    Template.objects.filter(id__in=map(id_of, range(7, 18))).update(created_at=timezone.now())
    expected = [*sorted(map(id_of, range(7, 18)), reverse=True), *map(id_of, [*range(29, 17, -1), *range(6, -1, -1)])]
    for limit in (1, 4, 30):
        assert list(walk(visitor, limit=limit)) == expected


def test_a_prefix_is_text_and_finds_only_what_the_team_may_list(team, visitor):
    generate(team, range(8, 120))
    generate(Team.objects.create(name="other"), range(8))
    Template.objects.filter(id=id_of(9)).update(team=None)
    start = name_of(0)[:-1]
    assert list(walk(visitor, prefix=start.upper(), limit=1)) == [id_of(9), id_of(8)]
    assert list(walk(visitor, idPrefix=id_of(9)[:9])) == [id_of(9)]
    assert list(walk(visitor, idPrefix=id_of(7)[:9])) == []
    assert visitor.get("/template-names", prefix=start).json() == [name_of(8), name_of(9)]
    assert visitor.get("/template-names").json() == [name_of(number) for number in range(8, 108)]
    Template.objects.filter(id=id_of(10)).update(name=IMAGE)
    assert visitor.get("/template-names", prefix=IMAGE[:-1]).json() == [IMAGE]
    for odd in ("%", "task_", "é", "~"):
        assert visitor.get("/template-names", prefix=odd).json() == list(walk(visitor, prefix=odd)) == []


def test_the_unpaged_list_is_whole_or_refused(team, visitor, monkeypatch):
    monkeypatch.setattr(browsing, "MAX_UNPAGED", 120)
    generate(team, range(120))
    assert len(visitor.get("/templates").json()) == 120
    generate(team, [120])
    assert "GET /v2/templates" in refusal(visitor.api.get("/templates"), 400)


def test_the_console_pages_searches_and_suggests(team, visitor, monkeypatch):
    monkeypatch.setattr(console, "MAX_MATCHES", 105)
    generate(team, range(130))
    generate(Team.objects.create(name="other"), range(130, 140))
    Template.objects.filter(id=id_of(101)).update(team=None)
    assert shown(visitor.page("templates", page=2)) == [name_of(number) for number in range(100, 130)]
    for search in ("IMAGE-13:", id_of(13), name_of(13)[2:]):
        assert shown(found := visitor.page("templates", q=search)) == [name_of(13)]
        assert "Only the first" not in found.text and f"new-sandbox?template={name_of(13)}" in found.text
    assert shown(found := visitor.page("templates", q="task", page=2)) == [name_of(each) for each in range(100, 105)]
    assert "Only the first 105 matches" in found.text

    Tag.objects.filter(template=id_of(129)).delete()
    suggested = visitor.page("new-sandbox/suggestions", template=name_of(120)[:-1]).text
    assert re.findall('value="(.*?)"', suggested) == [name_of(number) for number in range(120, 129)]


def test_the_clean_up_discards_the_warm_ups_of_builds_that_are_gone_failed_or_long_untagged(team, play_node):
    generate(team, range(6), play_node().row)
    Template.objects.filter(id=id_of(0)).delete()
    Build.objects.filter(template=id_of(1)).update(status="error")
    Tag.objects.filter(template__in=[id_of(2), id_of(3)]).delete()
    Snapshot.objects.filter(id=id_of(3)).update(created_at=timezone.now())
    Snapshot.objects.filter(id=id_of(4)).update(platform="another")
    cleanup.clean_up()
    assert set(Snapshot.objects.filter(status=Status.READY).values_list("id", flat=True)) == {id_of(3), id_of(5)}


def test_the_clean_up_takes_many_warm_ups_a_part_at_a_time(team, play_node, monkeypatch):
    monkeypatch.setattr(cleanup, "WARM_UPS_A_TURN", 4)
    monkeypatch.setattr(cleanup, "random", random.Random(0))
    generate(team, range(10), play_node().row)
    Template.objects.exclude(id__in=map(id_of, range(4))).delete()
    counts = [10]
    for _ in range(20):
        cleanup.clean_up()
        counts.append(Snapshot.objects.filter(status=Status.READY).count())
    assert counts[-1] == 4 and max(before - after for before, after in pairwise(counts)) <= 4


def test_a_deletion_takes_the_cached_stages_that_no_other_template_uses(team, visitor):
    generate(team, range(3))
    second, third = (CachedStage.objects.get(templates=id_of(number)) for number in (1, 2))
    second.templates.add(id_of(0))
    assert visitor.api.delete(f"/templates/{name_of(0)}").status_code == 204
    assert set(CachedStage.objects.all()) == {second, third}
    assert cache.referenced_layers() == {f"file-{second.key}", f"file-{third.key}"}
