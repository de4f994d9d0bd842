"""An Inspect task on its E2B sandbox provider. A script stands in for the model, and one of its answers is wrong."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import solver
from inspect_ai.util import sandbox


@solver
def run_the_input():
    async def solve(state, generate):
        await sandbox().exec(["bash", "-c", f"xargs -n1 </srv/numbers.txt | {state.input_text} >/tmp/sorted.txt"])
        return state

    return solve


@scorer(metrics=[accuracy()])
def file_matches():
    async def score(state, target):
        answer = " ".join((await sandbox().read_file("/tmp/sorted.txt")).split())
        return Score(value=CORRECT if answer == target.text else INCORRECT, answer=answer)

    return score


@task
def sorting():
    samples = [Sample(input=command, target="2 10 33") for command in ("sort -n", "sort")]
    return Task(dataset=samples, solver=run_the_input(), scorer=file_matches(), sandbox=("e2b", "Dockerfile"))
