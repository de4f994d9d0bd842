import asyncio
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from aenv.rollouts import Move, Run, Task, Tree, best_first
from tests.rollouts.support import leftovers, recorded

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples" / "repair"


def test_best_first_follows_the_score_keeps_to_its_budget_and_prunes(gvisor):
    async def total(fork):
        return sum(map(int, (await fork.sandbox.files.read("sum")).split()))

    async def broken(episode):
        raise RuntimeError("no such move")

    async def propose(node):
        return [Move("two", "echo 2 >> sum"), Move("one", "echo 1 >> sum"), Move("broken", broken)]

    async def main():
        async with Run() as run:
            tree = await Tree.plant(run, Task("sum", files={"sum": ""}, grader=total, grade_with_processes=True))
            best = await best_first(tree, propose, target=100, max_moves=4, beam=1)
            assert [row["snapshotID"] for row in leftovers(gvisor)] == [best.checkpoint.snapshot_id]
            with pytest.raises(ValueError, match="pruned"):
                await tree.expand(tree.root, [])
            return run.id, tree.render()

    run_id, drawn = asyncio.run(main())
    assert drawn.splitlines() == [
        "sum  0",
        "├─ two  2",
        "│  └─ two  4  <- best",
        "├─ one  1",
        "└─ broken  policy failure: no such move",
    ]
    records = {record["id"]: record for record in recorded(gvisor, run_id)}
    moves = {(records.get(each["parentID"], {}).get("move"), each["move"], each["reward"]) for each in records.values()}
    assert moves == {(None, "sum", 0), ("sum", "two", 2), ("two", "two", 4), ("sum", "one", 1), ("sum", "broken", None)}
    assert {record["group"] for record in records.values()} == {"tree-1"}


@pytest.mark.timeout(1500)
def test_the_example_repairs_its_repository_and_measures_both_ways(tmp_path, soak):
    example = shutil.copytree(EXAMPLE, tmp_path / "repair")
    if not soak:
        # The example's set-up is slow on purpose, and each candidate patch adds three branches.
        for path, costly, cheap in (
            ("project/make_table.py", "400_000", "1000"),
            ("repair.py", '"count one fewer"', "#"),
        ):
            (example / path).write_text((example / path).read_text().replace(costly, cheap))
    done = subprocess.run([sys.executable, example / "repair.py"], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert re.search(r"─ .*  1  <- best", done.stdout)
    assert "+        while number % prime == 0:" in done.stdout
    assert "+    return TABLE[: limit + 1].count(1)\n" in done.stdout
    assert re.search(r"checkpoints: +[0-9.]+ s\nRepeating the set-up for each: +[0-9.]+ s", done.stdout)
