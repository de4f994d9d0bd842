"""What the graders say about a reward, for the endings that no live test shows."""

import pytest

from aenv.rollouts import PatchTests, Step
from aenv.rollouts.tasksets.harbor import scripts


@pytest.mark.parametrize(
    ("step", "outcomes", "summary"),
    [
        (Step("", 124, "", "", 600, timed_out=True), {"a": True}, "The tests timed out after 600 s, which scores 0."),
        (Step("", 0, "", "", 1), {"a": None}, "exited with code 0, and wrote no report of any required test."),
        (Step("", 1, "", "", 1), {"a": True, "b": False, "c": None}, "Required tests that passed: 1 of 3."),
    ],
)
def test_patch_tests_sum_up_their_run(step, outcomes, summary):
    assert PatchTests("pytest", repo="/repo", must_pass=list(outcomes))._summary(step, outcomes).endswith(summary)


@pytest.mark.parametrize(
    ("report", "reward", "last_note"),
    [
        ("reward.txt: 0.5 \n", 0.5, "It wrote '0.5' to reward.txt."),
        ("reward.txt: yes\n", 0, "It wrote 'yes' to reward.txt, which is no reward and scores 0."),
        ('reward.txt: 1\nreward.json: {"reward": 0}\n', 0, "The lower reward counts."),
        (scripts.NO_REWARD, 0, "It wrote no reward file in /logs/verifier, which scores 0."),
    ],
)
def test_harbors_verifier_names_the_reward_file_that_counted(report, reward, last_note):
    assert (scripts.reward_in(report), scripts._notes_on(report)[-1]) == (reward, last_note)
