"""Repairs a small repository by searching over candidate patches in forks. It needs no model and no network.

eval "$(aenv env)" && python examples/repair/repair.py
"""

import asyncio
import re
import time
from pathlib import Path

from aenv.rollouts import Episode, HiddenTests, Move, Node, Run, Step, Task, Tree, best_first, set_up

HERE = Path(__file__).parent
CONCURRENCY = 2
# What a model might propose: a name, the text to find, and what to put in its place. One of these is wrong.
PATCHES = {
    "search from the next number": ('b"\\1", number)', 'b"\\1", number + 1)'),
    "count one further": ("[:limit]", "[: limit + 1]"),
    "count one fewer": (".count(1)", ".count(1) - 1"),
    "divide repeatedly": ("if number % prime", "while number % prime"),
}


def share_passed(step: Step) -> float:
    verdicts = re.findall(r" \.\.\. (ok|FAIL|ERROR)$", step.stderr, re.MULTILINE)
    return verdicts.count("ok") / len(verdicts) if verdicts else 0.0


TASK = Task(
    "primes",
    files={f"project/{path.name}": path.read_bytes() for path in (HERE / "project").glob("*.py")},
    setup="cd project && git init -q && git add . && python3 make_table.py",
    internet=False,
    # A patch starts no process that could watch the tests, so the grader's fork need not boot afresh.
    grade_with_processes=True,
    grader=HiddenTests(
        "cd project && python3 -m unittest -v check_primes",
        files={"project/check_primes.py": (HERE / "hidden" / "check_primes.py").read_bytes()},
        score=share_passed,
    ),
)


async def apply(episode: Episode, patch: str) -> None:
    source = await episode.sandbox.files.read("project/primes.py")
    await episode.write({"project/primes.py": source.replace(*PATCHES[patch])})


async def propose(node: Node) -> list[Move]:
    applied = {each.name for each in node.path}
    return [Move(name, lambda episode, name=name: apply(episode, name)) for name in PATCHES if name not in applied]


async def from_scratch(run: Run, node: Node) -> float:
    """The same branch without checkpoints: a new sandbox, the set-up, and every patch on the way."""
    async with run.slots, set_up(run, TASK) as episode:
        for each in node.path:
            await apply(episode, each.name)
        return await TASK.grader(episode)


async def main() -> None:
    async with Run("repair-example", concurrency=CONCURRENCY) as run:
        started_s = time.monotonic()
        tree = await Tree.plant(run, TASK)
        best = await best_first(tree, propose)
        forked_s = time.monotonic() - started_s
        print(tree.render(), end="\n\n")
        async with run.episode(best.checkpoint) as repaired:
            print((await repaired.run("git -C project diff --unified=0")).stdout, flush=True)

        nodes = list(tree.root.walk())
        started_s = time.monotonic()
        scores = await asyncio.gather(*(from_scratch(run, node) for node in nodes))
        repeated_s = time.monotonic() - started_s

    print(f"{len(nodes)} branches, {CONCURRENCY} at a time. The best passes {best.score:.0%} of the tests.")
    print(f"Forking from checkpoints:      {forked_s:5.1f} s")
    print(f"Repeating the set-up for each: {repeated_s:5.1f} s, {repeated_s / forked_s:.1f} times as long")
    if scores != [node.score for node in nodes]:
        raise SystemExit(f"The two ways disagree. From scratch, the scores were {scores}.")


if __name__ == "__main__":
    asyncio.run(main())
