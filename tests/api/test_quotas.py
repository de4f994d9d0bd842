"""A team's tally is always what its sandboxes add up to."""

import random
from importlib import import_module

from django.apps import apps
from django.db import connection

from sandboxes.models import Sandbox, Team
from sandboxes.states import State
from sandboxes.teams import quotas
from tests.api.test_many_templates import steps_of


def used(team, excluding=None):
    return [quota.used for quota in quotas.quotas_of(team, excluding)]


def test_the_tally_follows_any_write_and_an_upgrade_counts_what_is_there(play_node):
    node, dice = play_node(), random.Random(0)
    teams, names = [Team.objects.get(), Team.objects.create(name="other")], []
    choices = {"state": State.values, "hidden": [False, False, True], "cpu_count": [1, 8], "memory_mib": [128, 4096]}

    def check(excluding=None):
        for team in teams:
            own = Sandbox.objects.of(team)
            left_out = excluding if own.filter(id=excluding).exists() else None
            counted = [each for each in own if each.state in quotas.COUNTED and each.id != left_out]
            true = [len(counted), sum(each.cpu_count for each in counted), sum(each.memory_mib for each in counted)]
            assert used(team, left_out) == true

    for step in range(100):
        column = dice.choice([*choices, "team"])
        change = {column: dice.choice(choices.get(column, teams))}
        if step % 4 == 0:
            names.append(node.sandbox(dice.choice(["starting", "running", "ended"])).id)
        elif step % 11 == 0:
            Sandbox.objects.filter(id=dice.choice(names)).delete()
        else:
            Sandbox.objects.filter(id__in=dice.choices(names, k=3)).update(**change)
        check(dice.choice([None, *names]))

    node.sandbox()
    with connection.cursor() as cursor:
        cursor.execute("DROP TABLE sandboxes_tally")
        for event in ("insert", "update", "delete"):
            cursor.execute(f"DROP TRIGGER tally_{event}")
    import_module("sandboxes.migrations.0015_quota_tally").install(apps, connection.schema_editor())
    check()
    assert used(teams[0])[0]


def test_a_check_reads_no_more_for_a_larger_team(play_node):
    node, team = play_node(), Team.objects.get()
    node.sandbox()
    few = steps_of(lambda: used(team))
    for _ in range(30):
        node.sandbox()
    assert steps_of(lambda: used(team)) <= few
