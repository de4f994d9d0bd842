"""What a create and its kill ask of the database, and the shortcuts by which they ask."""

from datetime import timedelta

from django.db import connection
from django.db.models import F, Q, Value
from django.db.models.sql.compiler import SQLCompiler
from django.forms.models import model_to_dict
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from aenv_common.prepared import prepared
from aenv_common.protocol.messages import Stack
from sandboxes.lifecycle.transitions import transition
from sandboxes.models import Sandbox
from sandboxes.states import Reason, State
from templates_app import catalogue
from templates_app.models import Template


def test_a_create_and_its_kill_make_few_queries_and_build_none_of_them_anew(local, play_node, monkeypatch):
    def create_and_kill():
        made = local.post("/v2/sandboxes", {"templateID": "base"}, "application/json").json()
        assert local.delete(f"/sandboxes/{made['sandboxID']}").status_code == 204

    play_node()
    catalogue.register_builtin("base", Stack(1), cpu_count=1, memory_mib=512, disk_mib=1024)
    create_and_kill()
    built, execute = [], SQLCompiler.execute_sql
    monkeypatch.setattr(SQLCompiler, "execute_sql", lambda *call, **how: built.append(call) or execute(*call, **how))
    with CaptureQueriesContext(connection) as queries:
        create_and_kill()
    verbs = [query["sql"].split()[0] for query in queries]
    assert {verb: verbs.count(verb) for verb in verbs} == {"SELECT": 7, "INSERT": 4, "UPDATE": 4}
    assert not built
    assert Template.objects.get().spawn_count == 2


def test_a_prepared_query_gives_what_the_orm_gives_for_each_set_of_arguments(play_node):
    def whole(team_id, since):
        return Sandbox.objects.whole().filter(team=team_id, end_at__gt=since).order_by("end_at")

    def columns(team_id, since):
        return whole(team_id, since).values_list("node__heard_at", "metadata", "team", "auto_pause")

    def shown(found):
        related = [(each, each.team, each.node, each.pause_snapshot) for each in found]
        return [[row and model_to_dict(row) for row in rows] for rows in related]

    node = play_node()
    first = node.sandbox(metadata={"run": "é"}, paused_retention=timedelta(days=1), auto_pause=True)
    node.sandbox("paused")
    quick_whole, quick_columns = prepared(whole), prepared(columns)
    for since, count in ((timezone.now(), 2), (first.end_at, 1)):
        assert len(found := quick_whole(first.team_id, since)) == count
        assert shown(found) == shown(whole(first.team_id, since))
        assert quick_columns(first.team_id, since) == list(columns(first.team_id, since))
    assert quick_whole(None, timezone.now()) == []


def test_a_transition_whose_condition_fails_writes_nothing(play_node):
    now = timezone.now()
    sandbox = play_node().sandbox("paused", paused_retention=timedelta(hours=1))
    stale = Sandbox.objects.get()

    def kill_if_over_at(time, read=sandbox):
        over = Q(paused_at__lt=Value(time) - F("paused_retention")) | Q(node="another")
        return transition(read, State.KILLING, Reason.RETENTION_OVER, only_if=over, env={"kept": "no"})

    assert not kill_if_over_at(now)
    assert kill_if_over_at(now + timedelta(hours=2))
    assert not kill_if_over_at(now + timedelta(hours=2), stale)
    assert Sandbox.objects.values_list("state", "version", "env").get() == ("killing", 2, {"kept": "no"})
    assert [event.new_state for event in sandbox.events.all()] == ["killing"]
