"""What the pages of runs say, in this process. test_runs_browser.py follows a real run."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from sandboxes.console.views.runs import figures, filters, trees
from sandboxes.models import Rollout, Sandbox
from sandboxes.runs.sums import Sums
from tests.console.reading import words
from tests.support.examples import examples
from tests.support.records import HOSTILE, failed, post, scored

RUN = "/console/t/local/runs/r"


@pytest.fixture
def visit(signed_in):
    viewer = signed_in("viewer")

    def get(path, **query):
        answer = viewer.get(RUN + path, query)
        assert answer.status_code == 200, answer.text
        return answer

    return get


def test_the_broken_tasks_come_first_and_each_column_sorts(local, visit):
    rewards = {"easy": [1, 1], "mixed": [0, 1, 1], "hard": [0, 0]}
    post(local, *(scored(f"{task}{n}", each, task) for task, all_ in rewards.items() for n, each in enumerate(all_)))
    post(local, failed("f", "task", "missing", durationS=9))

    def tasks(**query):
        return re.findall(r'rollouts\?task=(\w+)"', visit("", **query).text)

    assert tasks() == tasks(sort="-reward")[::-1] == ["missing", "hard", "mixed", "easy"]
    assert tasks(sort="name") == ["easy", "hard", "missing", "mixed"]
    assert [tasks(sort=f"-{name}")[0] for name in ("rollouts", "failures", "time")] == ["mixed", "missing", "missing"]
    assert (tasks(always=0), tasks(always=1), tasks(q="MI")) == (["hard"], ["easy"], ["missing", "mixed"])
    assert re.search("missing never scored .* hard always 0 .* mixed 0.667 .* easy always 1", words(visit("")))


def test_the_palette_opens_a_run_by_its_id_or_the_newest_of_a_name(local, signed_in):
    for key in ("older", "r"):
        post(local, run=key, name="GRPO 42")
    for text in ("r", "GRPO 42"):
        assert signed_in("viewer").get("/console/t/local/jump", {"q": text}).url == RUN


def test_a_run_makes_as_many_queries_with_many_rollouts_as_with_few(local, signed_in):
    viewer = signed_in("viewer")

    def queries_after(numbers):
        post(local, *(scored(f"n{n}", n % 2, f"task-{n // 2}", group="g", durationS=1) for n in numbers))
        post(local, run=f"another-{numbers.stop}")
        with CaptureQueriesContext(connection) as queries:
            for path in ("/console/t/local/runs", RUN, f"{RUN}/rollouts", f"{RUN}/groups/g", f"{RUN}/rollouts/n0"):
                assert viewer.get(path).status_code == 200
        return len(queries)

    assert queries_after(range(2)) == queries_after(range(2, 150))


def test_markup_and_escape_codes_stay_text_on_every_page(local, visit):
    step = {"command": HOSTILE, "stdout": HOSTILE, "stderr": HOSTILE, "service": HOSTILE}
    details = {"steps": [step], "grading": step, "patch": HOSTILE} | {
        name: [HOSTILE] for name in ("notes", "broken", "leftOut")
    }
    root = scored("a", 0, HOSTILE, group="tree", move=HOSTILE, **details)
    child = failed("b", "policy", HOSTILE, HOSTILE, group="tree", parentID="a", move=HOSTILE)
    post(local, root, child, failed("c", message=HOSTILE, group="g"), name=HOSTILE, harness=HOSTILE[:64])
    pages = [visit(path) for path in ("", "/rollouts", "/groups/tree", "/groups/g")]
    for page in [*pages, visit("/rollouts/a", beside="b"), visit("/rollouts", task=HOSTILE)]:
        assert "&lt;b id=injected&gt; \\x1b[2J" in page.text
        assert not re.search("<b id=injected|<img src=x|[\x1b\x07\u202e]", page.text)


def test_a_failure_reads_as_no_reward_and_steps_keep_their_numbers_around_a_gap(local, visit):
    steps = [{"command": name} for name in ("first", "second", "last")]
    post(local, failed("a", steps=steps, stepsLeftOut=7))
    page = words(visit("/rollouts/a"))
    assert "No reward: a platform failure" in page
    assert re.search("Steps 10 1 first .* 2 second .* 7 steps from about here were not recorded. 10 last", page)


def test_a_copy_of_a_kept_state_is_no_part_of_the_run(local, play_node, signed_in):
    node, member = play_node(), signed_in("member")
    snapshot = node.snapshot(node.sandbox(metadata={"run_id": "r"}))
    post(local, scored("a", 0, keep={"snapshotID": snapshot.id, "seconds": 60}), scored("b", 0))
    answer = member.post(f"{RUN}/rollouts/a/open-a-copy")
    copy = Sandbox.objects.get(source=snapshot)
    assert (answer.url, copy.metadata) == (f"/console/t/local/sandboxes/{copy.id}/terminal", {"copy_of": "r/a"})

    assert local.delete(f"/templates/{snapshot.id}").status_code == 204
    for key in "ab":
        assert "was not kept, or its time is over" in member.post(f"{RUN}/rollouts/{key}/open-a-copy", follow=True).text
    assert Sandbox.objects.filter(source=snapshot).count() == 1


@pytest.mark.parametrize(
    ("value", "text"), [(1.0, "1"), (2 / 3, "0.667"), (0.99999, "0.99999"), (1e-9, "1e-09"), (-1234.5, "-1234.5")]
)
def test_a_reward_is_never_rounded_to_a_whole_number(value, text):
    assert filters.reward(value) == text


def test_the_trend_weighs_each_rollout_alike_and_leaves_failures_out():
    many_right, one_wrong = Sums({"rewarded": 3, "reward": 3}), Sums({"unrewarded": 1, "platform": 9})
    assert figures.trend_of([many_right, one_wrong] * 5)[:3] == [1, 0.75, 0.75]


def test_a_patchs_lines_are_coloured_by_their_place_as_well_as_their_sign():
    patch = "diff --git a/x b/x\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n--- gone\n+<b>\n same\ndiff --git a/y b/y\n--- a/y"
    kinds = re.findall(r'class="(\w*)"', filters.coloured(patch))
    assert kinds == ["header", "hunk", "removed", "added", "", "header"]


@examples(100)
@given(st.lists(st.integers(-1, 12), min_size=1, max_size=12))
def test_any_parents_draw_each_node_once_below_its_parent(parents):
    nodes = [Rollout(key=str(number), parent_key=str(parent)) for number, parent in enumerate(parents)]
    lines, above = trees.lines_of(nodes), []
    assert sorted(line.rollout.key for line in lines) == sorted(node.key for node in nodes)
    assert sum(line.descent for line in lines) == 0
    for line in lines:
        above[line.depth :] = [line.rollout.key]
        assert line.depth == 0 or above[-2] == line.rollout.parent_key


def test_a_deep_search_goes_on_from_where_its_page_is_cut(local, visit):
    post(local, *(scored(f"n{n}", n, group="tree", parentID=f"n{n - 1}") for n in range(trees.MAX_DEPTH + 3)))
    deepest = f"n{trees.MAX_DEPTH + 2}"
    assert deepest not in visit("/groups/tree").text
    (cut,) = re.findall(r'\?from=(\w+)">Go deeper', visit("/groups/tree").text)
    assert f"{deepest} reward {trees.MAX_DEPTH + 2} best" in words(visit("/groups/tree", **{"from": cut}))
