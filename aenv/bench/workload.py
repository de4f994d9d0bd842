"""A synthetic agent's work: groups forked from one set-up, which edit a project and run its tests."""

import math
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self, TypeVar

from e2b import Sandbox

from aenv.bench.stopwatch import create, fork, run

T = TypeVar("T")

SEED = 1
GROUP_SIZE = 4
SERVICE_MIB = 64
STEP_TIMEOUT_S = 60
# Of the pauses' logarithm. Nine in ten then last from 0.4 to 2 times their mean.
PAUSE_SIGMA = 0.5

# The code under test is Python's own, so that no download is needed.
SET_UP = """set -e
mkdir project && cd project
library=$(python -c 'import os; print(os.path.dirname(os.__file__))')
for name in difflib fractions pickletools statistics; do cp "$library/$name.py" "our_$name.py"; done
cat > test_examples.py <<END
import doctest, pathlib
def load_tests(loader, tests, pattern):
    tests.addTests(doctest.DocTestSuite(path.stem) for path in sorted(pathlib.Path().glob("our_*.py")))
    return tests
END
"""
SERVICE = f"python -c 'import os, signal; held = os.urandom({SERVICE_MIB} << 20); print(flush=True); signal.pause()'"
EDIT = """import random, unittest, our_difflib, our_statistics
class Edit(unittest.TestCase):
    def test_a_diff_restores_both_sides(self):
        draw = random.Random({seed})
        old = [f"{{draw.random()}}\\n" for _ in range(5000)]
        new = [line for line in old if draw.random() > 0.002]
        delta = list(our_difflib.ndiff(old, new))
        self.assertTrue([list(our_difflib.restore(delta, side)) for side in (1, 2)] == [old, new])
    def test_variance_ignores_a_shift(self):
        data = random.Random({seed}).choices(range(1000), k=10000)
        self.assertEqual(our_statistics.variance(data), our_statistics.variance([each + 7 for each in data]))
"""
RUN_TESTS = "cd project && python -B -m unittest"


@dataclass(frozen=True)
class Size:
    cpu_count: int
    memory_mib: int


@dataclass(frozen=True)
class Step:
    seconds: float
    error: Exception | None = None


def uninterrupted(work: Callable[[], T]) -> T:
    """Ctrl-C takes effect when `work` has ended. A create that was cut short would leave a sandbox of unknown ID."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def set_up_group(cleanup: ExitStack, size: Size) -> list[Sandbox]:
    parent = create(cleanup, cpu_count=size.cpu_count, memory_mb=size.memory_mib)
    run(parent, SET_UP)
    service = parent.commands.run(SERVICE, background=True, timeout=0)
    next(iter(service))
    service.disconnect()
    return [parent, *fork(cleanup, parent, GROUP_SIZE - 1)]


def take_step(sandbox: Sandbox, draw: random.Random) -> float:
    """Returns its seconds. The SDK raises if a test fails."""
    began_s = time.perf_counter()
    sandbox.files.write("project/test_edit.py", EDIT.format(seed=draw.getrandbits(32)))
    sandbox.commands.run(RUN_TESTS, timeout=STEP_TIMEOUT_S)
    return time.perf_counter() - began_s


def time_steps_alone(size: Size, count: int) -> list[float]:
    """The sandboxes of one group take turns, so each has had a pause, and no step overlaps another."""
    draw = random.Random(SEED)
    with ExitStack() as cleanup:
        group = uninterrupted(lambda: set_up_group(cleanup, size))
        return [take_step(group[number % GROUP_SIZE], draw) for number in range(count)]


class Crowd:
    """Sandboxes that each take a step, pause for the model, and take another."""

    def __init__(self, size: Size, mean_pause_s: float) -> None:
        # In the order in which they ended.
        self.steps: list[Step] = []
        self._size = size
        self._mean_pause_s = mean_pause_s
        self._groups: list[tuple[threading.Event, ExitStack]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def resize(self, count: int) -> None:
        # One kill that fails must not prevent the others.
        with ExitStack() as leaving:
            while len(self._groups) * GROUP_SIZE > count:
                over, cleanup = self._groups.pop()
                over.set()
                leaving.push(cleanup)
        while len(self._groups) * GROUP_SIZE < count:
            uninterrupted(self._add_group)

    def _add_group(self) -> None:
        over = threading.Event()
        with ExitStack() as cleanup:
            for number, sandbox in enumerate(set_up_group(cleanup, self._size), len(self._groups) * GROUP_SIZE):
                draw = random.Random(f"{SEED} {number}")
                player = threading.Thread(target=self._play, args=(sandbox, draw, over), daemon=True)
                player.start()
                cleanup.callback(player.join)
                cleanup.callback(over.set)
            self._groups.append((over, cleanup.pop_all()))

    def _play(self, sandbox: Sandbox, draw: random.Random, over: threading.Event) -> None:
        # Each starts at some point of a pause, as in a run that has gone on for a while.
        pause_s = draw.uniform(0, self._mean_pause_s)
        while not over.wait(pause_s):
            try:
                self.steps.append(Step(take_step(sandbox, draw)))
            except Exception as error:
                self.steps.append(Step(math.inf, error))
            pause_s = self._mean_pause_s * draw.lognormvariate(-(PAUSE_SIGMA**2) / 2, PAUSE_SIGMA)
