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


def leftovers(instance):
    """The sandboxes and snapshots of all runs."""
    with instance.client() as api:
        sandboxes = [row for row in api.get("/v2/sandboxes").json() if "run_id" in row["metadata"]]
        snapshots = [row for row in api.get("/snapshots").json() if any(n.startswith("run-") for n in row["names"])]
    return sandboxes + snapshots
