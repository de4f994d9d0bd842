"""Whatever a rollout holds, its record fits the server's form."""

import json
import tracemalloc

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from aenv.rollouts import Failure, InfrastructureError, Rollout, SetupError, Step, Timings
from aenv.rollouts.recording import records
from aenv.rollouts.recording.results import Place
from tests.rollouts.mock_server import validated

awkward = st.text(st.sampled_from('a "\\\n\0\x1b\x7fé\u2028😀\ud800\udfff') | st.characters(), max_size=6)


def repeated(strategy, *counts):
    return st.builds(lambda part, count: part * count, strategy, st.sampled_from(counts))


names = repeated(awkward, 1, 1, 100)
texts = repeated(awkward, 1, 1, 100, 100_000)
lines = repeated(st.lists(texts, max_size=2), 1, 1, 300)
numbers = st.floats() | st.floats(0, 100) | st.integers(0, 10**15)
flags = st.booleans()
steps = st.builds(Step, texts, st.integers(), texts, texts, numbers, flags, flags, st.none() | names)
errors = st.builds(lambda kind, text: kind(text), st.sampled_from([KeyError, SetupError, InfrastructureError]), texts)
rollouts = st.builds(
    Rollout,
    index=st.integers(),
    reward=st.none() | numbers,
    failure=st.none() | st.builds(Failure, st.sampled_from(["infrastructure", "policy", "grader"]), errors),
    transcript=repeated(st.lists(steps, max_size=3), 1, 1, 20, 1100),
    sandbox_id=st.none() | names,
    duration_s=numbers,
    timings=st.builds(Timings, *[st.none() | numbers] * 4),
    id=names.filter(bool),
    grading=st.none() | steps,
    patch=st.none() | texts,
    left_out=lines,
    broken=lines,
    notes=lines,
)


def taken(rollout, task="task", place=None):
    (record,) = validated(b'{"rollouts":[%s]}' % records.encode(task, rollout, place or Place()))["rollouts"]
    return record


@seed(1)
@settings(max_examples=40, deadline=None, database=None)
@given(rollouts, names, st.builds(Place, *[st.none() | names] * 3))
def test_any_rollout_fits_the_form(rollout, task, place):
    record = taken(rollout, task, place)
    assert len(record["steps"]) + record.get("stepsLeftOut", 0) == len(rollout.transcript)


@seed(1)
@settings(max_examples=50, deadline=None, database=None)
@given(st.lists(names, min_size=2, max_size=2, unique=True))
def test_different_names_make_different_ids(pair):
    assert len({records.KEY.fullmatch(records.as_key(name))[0] for name in pair}) == 2


def test_what_fits_is_recorded_whole():
    transcript = [Step(f"echo {number}", 0, "x" * 100, "", 0.5) for number in range(1000)]
    record = taken(Rollout(0, 1.0, transcript=transcript, id="1", patch="+" * 50_000))
    assert [(step["command"], step["stdout"]) for step in record["steps"]] == [
        (s.command, s.stdout) for s in transcript
    ]
    assert len(record["patch"]) == 50_000 and "stepsLeftOut" not in record


def test_one_flood_takes_no_room_from_the_other_steps_and_keeps_both_ends():
    transcript = [Step("ls", 0, "a" * 2000, "", 0), Step("yes", 0, f"first{'y' * 10**7}last", "", 0)]
    short, flood = taken(Rollout(0, 1.0, transcript=transcript, id="1"))["steps"]
    assert short["stdout"] == "a" * 2000
    assert flood["stdout"].startswith("first") and flood["stdout"].endswith("last") and len(flood["stdout"]) > 200_000
    assert "characters left out]" in flood["stdout"]


def test_a_transcript_of_gigabytes_keeps_its_ends_and_is_never_copied():
    output = "é" * 10**7
    transcript = [Step(str(number), 0, output, output, 0) for number in range(5000)]
    rollout = Rollout(0, 0.0, transcript=transcript, id="1", patch=output, notes=["Why."])
    tracemalloc.start()
    try:
        encoded = records.encode("task", rollout, Place())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    record = json.loads(encoded)
    half = len(record["steps"]) // 2
    assert [int(step["command"]) for step in record["steps"]] == [*range(half), *range(5000 - half, 5000)]
    assert half >= 25 and record["notes"] == ["Why."] and peak_bytes < 8 << 20
