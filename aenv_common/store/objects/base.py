"""What every object store offers."""

import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from aenv_common.store.errors import StorageError, StoreUnavailable

RETRY_DELAYS_S = (0.1, 0.4, 1.5, 4.0)
# No attempt starts later than this, so that a store that hangs fails about as soon as one that refuses.
RETRY_WINDOW_S = 20
CONNECT_TIMEOUT_S = 5
READ_TIMEOUT_S = 30
MAX_DELETED_AT_ONCE = 1000

_KEY = re.compile(r"(packs|chunks|layers|samples|claims|hints|collection|tallies)/[0-9a-z][0-9a-z.-]{0,127}")

T = TypeVar("T")
R = TypeVar("R")


class Listed(NamedTuple):
    name: str
    size: int
    modified_s: float
    # Changes whenever the object is replaced.
    stamp: str


class ObjectStore(ABC):
    """Objects under keys `<kind>/<name>`. Safe to share between threads.

    A write is atomic, and is seen by every read or listing that starts after it returns. Collection relies on that.
    """

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """The object, or None if there is none."""

    @abstractmethod
    def get_range(self, key: str, start: int, end: int) -> bytes | None:
        """As much of `[start, end)` as the object has, or None if there is no object. The range is not empty."""

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def put(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Delete up to `MAX_DELETED_AT_ONCE` objects. One that is already gone is no error."""

    @abstractmethod
    def list(self, kind: str) -> Iterator[Listed]:
        """The objects of one kind. Whatever else someone has put among them is left out."""


def is_key(key: str) -> bool:
    return _KEY.fullmatch(key) is not None


def check_key(key: str) -> str:
    if not is_key(key):
        raise StorageError(f"{key!r} is not a key of the object store.")
    return key


def overlapped(work: Callable[[T], R], items: Collection[T], at_once: int = 16) -> list[R]:
    """`work` for each item, several at a time, since a store is slow to answer. Stops at the first failure."""
    if len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(work, items))


def with_retries(where: str, attempt: Callable[[], T], transient: tuple[type[Exception], ...]) -> T:
    """Call `attempt` until it raises none of the `transient` errors, for a few seconds."""
    give_up_at = time.monotonic() + RETRY_WINDOW_S
    attempts = 0
    while True:
        attempts += 1
        try:
            return attempt()
        except transient as error:
            if attempts > len(RETRY_DELAYS_S) or time.monotonic() > give_up_at:
                raise StoreUnavailable(
                    f"The object store at {where} is unavailable after {attempts} attempts ({error}). "
                    "Check that it is running and can be reached, then try again."
                ) from error
        time.sleep(RETRY_DELAYS_S[attempts - 1] * random.uniform(0.7, 1))
