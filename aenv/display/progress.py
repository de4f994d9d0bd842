"""Progress bars. They go to standard error, and only if that is a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import TypeVar

from rich import progress
from rich.console import Console

from aenv.display.text import printable
from aenv.errors import CommandError

Item = TypeVar("Item")
Result = TypeVar("Result")


class Bar:
    def __init__(self, shown: progress.Progress, title: str, total: float | None) -> None:
        self._shown, self._task = shown, shown.add_task(printable(title), total=total)

    def advance(self, amount: float = 1) -> None:
        self._shown.advance(self._task, amount)

    def counting(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self.advance(len(piece))
            yield piece

    def move_to(self, completed: float, total: float) -> None:
        self._shown.update(self._task, completed=completed, total=total)


def is_shown() -> bool:
    return sys.stderr.isatty()


@contextmanager
def bar(title: str, total: float | None = None, *, in_bytes: bool = False, hidden: bool = False) -> Iterator[Bar]:
    amounts = [progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()]
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *(amounts if in_bytes else [progress.TaskProgressColumn()]),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=hidden or not is_shown(),
    ) as shown:
        yield Bar(shown, title, total)


def for_each(
    title: str, items: Sequence[Item], act: Callable[[Item], Result], at_once: int
) -> list[Result | CommandError]:
    """One failure does not stop the rest. The results are in the items' order."""

    def attempt(item: Item) -> Result | CommandError:
        try:
            return act(item)
        except CommandError as error:
            return error

    pool = ThreadPoolExecutor(at_once)
    try:
        with bar(title, len(items)) as shown:
            futures = [pool.submit(attempt, item) for item in items]
            for _ in as_completed(futures):
                shown.advance()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
