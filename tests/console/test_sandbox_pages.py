"""The list and a sandbox's buttons, in this process, on a node that the test plays."""

import csv
import html
import io
import json
import re
from datetime import timedelta
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection
from django.utils import timezone

from aenv_common.api.spreadsheets import as_text
from aenv_common.protocol import messages
from sandboxes import bulk, lifecycle, snapshots
from sandboxes.lifecycle.transitions import after
from sandboxes.models import BulkJob, MemoryKill, Sandbox, Team
from templates_app.models import Build, Status, Tag, Template

BASE = "/console/t/local/"


@pytest.fixture
def node(play_node):
    return play_node()


@pytest.fixture
def member(signed_in):
    return signed_in("member")


def rows_in(page):
    return re.findall(r'id="row-(\w+)"', page.text)


def matches(client, query):
    page = client.get(f"{BASE}sandboxes", {"q": query})
    assert page.status_code == 200
    return set(rows_in(page))


def address_in(page, pattern):
    return html.unescape(re.search(pattern, page.text)[1])


def start(reference):
    return lifecycle.create(Team.objects.get(name="local"), reference, lifecycle.Options(timeout_s=300))


def test_a_poll_follows_the_query_and_marks_what_changed_among_held_rows(node, member):
    joins, leaves, stays = node.sandbox("paused"), node.sandbox(), node.sandbox()
    page = member.get(f"{BASE}sandboxes", {"q": "state:running"})
    lifecycle.resume(joins, 300)
    lifecycle.pause(leaves)

    assert rows_in(member.get(address_in(page, 'data-poll="(.*?)"'))) == [stays.id, joins.id]
    held = member.get(address_in(page, 'data-held-poll="(.*?)"'))
    assert rows_in(held) == [stays.id, leaves.id]
    assert re.findall(r'id="row-(\w+)" class="unmatched"', held.text) == [leaves.id]
    assert "no longer matches" in held.text and ">1 new<" in held.text


def test_a_group_opens_with_the_sort_and_the_pinned_columns(node, member):
    node.sandbox("ended", end_reason="crashed", metadata={"run": "a"})
    page = member.get(f"{BASE}sandboxes", {"group": "metadata.run", "sort": "-cpu", "pin": ["run", "task"]})
    assert address_in(page, 'href="([^"]+)" data-main') == f"{BASE}sandboxes?q=run%3Da&sort=-cpu&pin=run&pin=task"
    assert address_in(page, 'class="bad" href="(.*?)"').endswith("state%3Afailed&sort=-cpu&pin=run&pin=task")


def test_the_query_takes_the_words_that_the_list_shows(node, member):
    killed, full = node.sandbox("ended", end_reason="requested"), node.sandbox("ended", end_reason="out_of_memory")
    assert matches(member, "reason:killed") == matches(member, "reason:requested") == {killed.id}
    assert matches(member, 'reason:"out of memory"') == {full.id}
    assert matches(member, "state:hibernated") == set()
    assert 'q=reason%3Akilled" data-main>killed<' in member.get(f"{BASE}sandboxes?group=reason").text


def test_kills_for_memory_are_found_from_the_list_also_after_the_end(node, member):
    hit, _ = node.sandbox("ended", end_reason="requested"), node.sandbox()
    MemoryKill.objects.bulk_create(MemoryKill(sandbox=hit, node=node.row, at=after(-90), count=n) for n in (1, 2))
    page = member.get(f"{BASE}sandboxes")
    assert re.findall(r">(\d+) OOM<", page.text) == ["3"]
    chip = address_in(page, 'href="([^"]+)"[^>]*><span class="bad">with OOM kills</span><b>1<')
    assert rows_in(member.get(chip)) == [hit.id]
    assert [matches(member, query) for query in ("oom<1m", "oom<2m")] == [set(), {hit.id}]
    assert "3 processes were killed" in member.get(f"{BASE}sandboxes/{hit.id}").text


def test_exported_metadata_reads_back_exactly_and_is_no_formula(node, member):
    metadata = {"a": "x;-5", "b;=c": ";;+1; @d;\uff1d1", "e": '\\;"=1', "f": "=1\n=2\t-3", "g": "a;b"}
    node.sandbox(metadata=metadata)
    (row,) = csv.DictReader(io.StringIO(member.get(f"{BASE}export").content.decode("utf-8-sig")))
    assert json.loads(row["metadata"]) == metadata
    assert as_text(row["metadata"]) == row["metadata"] and "a;b" in row["metadata"]


def test_a_snapshots_tag_is_shown_and_searched_also_after_it_has_moved(node, member):
    origin = node.sandbox()

    def take(tag):
        snapshots.give_name(origin.team, taken := node.snapshot(origin), "ckpt", tag)
        return taken

    first, _ = take("v1"), take("v2")
    one, two = start("ckpt:v1"), start("ckpt:v2")
    take("v1")
    (fork,) = lifecycle.fork(one, 1, 300)
    assert matches(member, "template:ckpt:v1") == matches(member, f"template:{first.id}:default") == {one.id, fork.id}
    assert matches(member, "template:ckpt -template:CKPT:v1") == {two.id}
    assert matches(member, "-template:ckpt:v1") == {origin.id, two.id}
    for path in ("sandboxes", f"sandboxes/{fork.id}", f"sandboxes/{fork.id}/preview"):
        assert ">ckpt:v1<" in member.get(BASE + path).text
    assert "cannot say <code>template:ckpt:v1<" in member.get(f"{BASE}sandboxes?q=template:ckpt:v1").text

    Sandbox.objects.update(template_tag=None)
    migration = import_module("sandboxes.migrations.0019_tags_and_services")
    migration.fill_in_tags(apps, SimpleNamespace(connection=connection))
    assert dict(Sandbox.objects.exclude(template_tag=None).values_list("id", "template_tag")) == {two.id: "v2"}


def test_a_templates_tag_is_the_one_that_was_asked_for(node, member):
    template = Template.objects.create(team=Team.objects.get(name="local"), name="task")
    build = Build.objects.create(template=template, status=Status.READY, root={"size": 1})
    Tag.objects.bulk_create(Tag(template=template, name=name, build=build) for name in ("default", "v1"))
    plain, tagged = start("task"), start("task:v1")
    image = node.sandbox(template_name="docker://python:3.12-RC")
    assert (plain.started_from, tagged.started_from) == ("task", "task:v1")
    assert matches(member, "template:task:v1") == {tagged.id}
    assert matches(member, "template:task:default") == {plain.id}
    assert matches(member, "template:task") == matches(member, f"template:task:{build.id}") == {plain.id, tagged.id}
    assert matches(member, "template:docker://python:3.12-RC") == {image.id}


def hours_left(sandbox):
    sandbox.reload()
    assert sandbox.state == "running"
    return round((sandbox.end_at - timezone.now()) / timedelta(hours=1))


@pytest.mark.parametrize(("left_s", "hours"), [(24 * 3600, 24), (60, 1), (-60, 1)])
def test_resume_gives_back_the_time_that_was_left_and_at_least_an_hour(node, member, left_s, hours):
    alone, among_many = (node.sandbox("paused", end_at=after(left_s - 7200)) for _ in range(2))
    Sandbox.objects.update(paused_at=after(-7200))
    node.staged["PUT /sandboxes"] = messages.Refusal(messages.Cause.NODE_FULL, "Full.")
    assert "notice error" in member.post(f"{BASE}sandboxes/{alone.id}/resume", follow=True).text
    node.staged.clear()
    member.post(f"{BASE}sandboxes/{alone.id}/resume")
    bulk._apply(BulkJob(team=alone.team, action="resume", timeout_s=3600), among_many.id)
    assert [hours_left(alone), hours_left(among_many)] == [hours, hours]


def test_a_button_leads_back_to_its_tab_as_it_was(node, member):
    one = f"{BASE}sandboxes/{node.sandbox(services=['main', 'db']).id}"
    header = member.get(address_in(member.get(f"{one}/terminal?service=db"), 'data-poll="(.*?)"'))
    extended = member.post(address_in(header, 'href="([^"]+/extend[^"]*)"'), {"timeout_s": 3600})
    paused = member.post(address_in(header, 'action="([^"]+/pause[^"]*)"'))
    assert extended.url == paused.url == f"{one}/terminal?service=db"


def test_only_a_stack_has_services_and_only_its_own(node, member):
    plain, stack = node.sandbox(), node.sandbox(services=["main", "db"])
    assert [">Services<" in member.get(f"{BASE}sandboxes/{each.id}").text for each in (plain, stack)] == [False, True]
    assert "No services" in member.get(f"{BASE}sandboxes/{plain.id}/services").text
    for tab in ("services", "terminal"):
        refused = member.get(f"{BASE}sandboxes/{stack.id}/{tab}", {"service": ".."})
        assert refused.status_code == 404 and "Its services: main, db." in refused.text
    assert member.post(f"{BASE}sandboxes/{stack.id}/services/stop", {"service": ".."}).status_code == 400
    assert not [call for call in node.calls if "services" in call]


def test_a_mount_names_its_build_and_links_to_it_while_that_exists(node, member):
    template = Template.objects.create(team=Team.objects.get(name="local"), name="kit")
    build = Build.objects.create(template=template)
    mount = {"path": "/opt/kit", "source": "kit:v1", "writable": False, "template_id": template.id}
    one = f"{BASE}sandboxes/{node.sandbox(mounts=[mount | {'build_id': str(build.id)}]).id}"
    link, words = f'/builds/{build.id}">kit:v1<', f"Build {str(build.id)[:8]}, read-only"
    assert link in member.get(one).text
    template.delete()
    assert link not in member.get(one).text and words in member.get(one).text
