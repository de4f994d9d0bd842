import json

from aenv.rollouts import HiddenTests, Task

ANSWER = Task(
    "answer",
    setup="od -An -N12 -tx1 /dev/urandom > token",
    prompt="Write 42 to the file `answer`.",
    grader=HiddenTests("sh check.sh", files={"check.sh": '[ "$(cat answer)" = 42 ]'}),
)


def make_task(name="answer"):
    assert name == ANSWER.name
    return ANSWER


def recorded(instance, run_id):
    """The run's rollouts with their transcripts, oldest first."""
    with instance.client() as api:
        return [json.loads(line) for line in api.get(f"/runs/{run_id}/export").raise_for_status().text.splitlines()]


def leftovers(instance):
    """The sandboxes and snapshots of all runs."""
    with instance.client() as api:
        sandboxes = [row for row in api.get("/v2/sandboxes").json() if "run_id" in row["metadata"]]
        snapshots = [row for row in api.get("/snapshots").json() if any(n.startswith("run-") for n in row["names"])]
    return sandboxes + snapshots
