"""The overview and the nodes' pages tell what refuses starts, and what was killed for memory."""

from datetime import timedelta

import msgspec
import pytest
from django.utils import timezone

from aenv_common.protocol.changes import Reporter
from aenv_common.protocol.messages import Capped, Lease, Pressure, Reading, ReportChanges, SandboxStatus
from sandboxes.models import MemoryKill, Node, Sandbox, Team
from tests.console.reading import HOME, link, words
from tests.support.catalogues import generate, name_of
from tests.support.waiting import wait_until

AT_EASE = {"memory": Capped(6144, 3584, 512), "tasks": Capped(24576, 21024, 1024), "disk": Capped(40960, 14336, 4096)}


@pytest.fixture
def node(play_node):
    played = play_node()
    played.heartbeat(pressure=Pressure(**AT_EASE))
    played.sandbox()
    return played


@pytest.fixture
def attention(signed_in):
    return lambda who="viewer", path="": words(signed_in(who).get(HOME + path), "attention")


def test_a_drain_that_refuses_every_start_needs_attention(local, node, signed_in, attention):
    assert attention().startswith("Needs attention Nothing.")
    generate(Team.objects.get(), [0])
    signed_in("operator").post(f"{HOME}nodes/{node.row.id}/drain")
    assert "Every start is refused Every node that answers is draining. Tell an operator." in attention()
    assert local.post("/v2/sandboxes", {"templateID": name_of(0)}, "application/json").status_code == 503

    signed_in("operator").post(f"{HOME}nodes/{node.row.id}/undrain")
    assert "Every start" not in attention()
    assert "Starts that no node could take" in attention() and "1 node draining" in attention()
    assert "1 start that no node could take" in attention("operator")


def test_a_team_without_sandboxes_is_told_too(attention):
    assert "No node is connected" in attention()


def test_a_spent_quota_and_a_full_node_need_attention(node, attention):
    Team.objects.update(max_sandboxes=1)
    node.heartbeat(max_sandboxes=1)
    assert "1 of 1 sandboxes are in use" in attention() and "at its maximum of sandboxes" in attention()


def test_a_node_that_holds_none_of_a_teams_sandboxes_concerns_only_operators(node, play_node, attention):
    Node.objects.filter(id=play_node("b").row.id).update(heard_at=timezone.now() - timedelta(hours=1))
    assert "Node b" not in attention() and "silent Node b Last heard from at" in attention("operator")


def test_the_overview_counts_the_sandboxes_that_expired_in_the_period(node, signed_in):
    ended = [
        node.sandbox("ended", end_reason=reason, ended_at=timezone.now() - timedelta(minutes=minutes)).id
        for reason, minutes in (("expired", 5), ("expired", 90), ("requested", 5))
    ]
    overview = (viewer := signed_in("viewer")).get(HOME)
    assert "Expired 1 in 1h" in words(overview)
    assert [each in viewer.get(link(overview, "Expired")).text for each in ended] == [True, False, False]


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"memory": Capped(6144, 500, 512)}, "short of memory, so it takes no new sandboxes."),
        ({"displaced": 3}, "Sandboxes hibernated for their memory: 3."),
        ({"tasks": Capped(24576, 10, 1024), "held": 2}, "threads, so it takes no new sandboxes. Sandboxes held"),
        ({"disk": Capped(40960, -5, 4096)}, "short of disk space"),
        ({"crowded": True}, "short of CPU"),
    ],
)
def test_pressure_shows_while_it_lasts(node, attention, changes, told):
    node.heartbeat(pressure=Pressure(**AT_EASE | changes))
    for who, path in (("viewer", ""), ("operator", "nodes"), ("operator", f"nodes/{node.row.id}")):
        assert told in attention(who, path)
    node.heartbeat(pressure=Pressure(**AT_EASE))
    assert "Nothing." in attention()


def test_caps_show_what_a_start_may_take_and_nothing_that_is_unknown(node, signed_in):
    def shown():
        return words(signed_in("operator").get(f"{HOME}nodes"), "pressure")

    assert "a none 3 GiB left of 6 GiB 20,000 left of 24,576 10 GiB left of 40 GiB none 0" in shown()
    node.heartbeat(pressure=Pressure(**AT_EASE, queued=4), memory_floor_mib=3072)
    assert "1 GiB left of 6 GiB" in shown() and "4 queued" in shown()
    Node.objects.update(heard_at=timezone.now() - timedelta(hours=1))
    assert shown().endswith("a \N{EN DASH} It is not answering. \N{EN DASH} \N{EN DASH}")
    node.heartbeat()
    assert "has reported no caps" in shown()


def test_a_nodes_tile_leads_to_each_teams_own_sandboxes(node, signed_in):
    foreign = [node.sandbox().id for _ in range(2)]
    Sandbox.objects.filter(id__in=foreign).update(team=Team.objects.create(name="other"))
    node.sandbox(hidden=True)
    node.heartbeat()
    operator = signed_in("operator")
    page = operator.get(link(operator.get(f"{HOME}nodes"), "4 sandboxes"))
    assert "local 1 0 0 1 0 B 0 other 2 0 0 0 0 B 0" in words(page, "teams")
    listed = operator.get(link(page, "2")).text
    assert all(each in listed for each in foreign)


def test_each_kill_for_memory_counts_once_and_outlasts_its_sandbox(node, play_node, signed_in, attention):
    victim, spared, reporter = node.sandbox().id, node.sandbox().id, Reporter()

    def beat(kills, version=1):
        statuses = (SandboxStatus(victim, version, out_of_memory_kills=kills), SandboxStatus(spared, 1))
        message = reporter.heartbeat(node.report(sandboxes=statuses, pressure=Pressure(**AT_EASE, queued=kills)), 0)
        if message:
            granted = msgspec.json.decode(node.send(message).content, type=Lease)
            reporter.answered(msgspec.structs.replace(granted, may_skip=2))
        return message

    beat(0)
    assert (beat(0), type(beat(2)), node.row.pressure.queued) == (None, ReportChanges, 2)
    beat(3)
    reporter = Reporter()
    beat(3)
    beat(1, version=2)
    play_node("b").heartbeat(sandboxes=(SandboxStatus(spared, 1, out_of_memory_kills=9),))
    assert list(MemoryKill.objects.order_by("id").values_list("count", flat=True)) == [2, 1, 1]

    Sandbox.objects.filter(id=victim).update(state="ended", end_reason="requested", ended_at=timezone.now())
    node.heartbeat(sandboxes=())
    assert "4 processes killed for memory In 1 sandbox." in attention()
    listed = (viewer := signed_in("viewer")).get(link(viewer.get(HOME), "killed for memory")).text
    assert (victim in listed, spared in listed) == (True, False)
    MemoryKill.objects.update(at=timezone.now() - timedelta(hours=2))
    assert "killed for memory" not in attention()


def test_the_readings_of_an_earlier_host_agent_still_decode():
    assert msgspec.json.decode(b'["a", false, 1, 0.5, 0]', type=Reading).out_of_memory_kills == 0


@pytest.mark.slow
def test_a_real_node_reports_its_caps_and_a_kill_for_memory(crew):
    with crew.create() as sandbox:
        sandbox.commands.run("""python -c "a = [b'x' * (50 << 20) for _ in range(30)]"; true""")
        wait_until(lambda: "killed for memory" in words(crew.get("viewer", ""), "attention"), 60, "the overview")
    assert words(crew.get("operator", "nodes"), "pressure").count(" left of ") == 3
