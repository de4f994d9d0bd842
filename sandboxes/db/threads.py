"""Runs work in other threads, and closes the database connections that those threads open."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from django.conf import settings
from django.db import Error, InterfaceError, OperationalError, close_old_connections, connection

from aenv_common.api.errors import ApiError
from sandboxes.db import disk

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")

DATABASE_ERRORS = (InterfaceError, OperationalError)
WIDTH = 16
_background = ThreadPoolExecutor(WIDTH, thread_name_prefix="background")
# This process's loops whose last round failed, each with its error.
failing_loops: dict[str, str] = {}


def database_unavailable(error: Exception) -> ApiError:
    """Safe to repeat: the reconciler finishes or undoes whatever the request had begun."""
    logger.warning("The database failed: %s", " ".join(str(error).split()))
    cause = disk.FULL if disk.explains(error) else "The database is not answering."
    message = f"{cause} Sandboxes are unharmed. Try again shortly."
    return ApiError(503, message, error_code="database_unavailable", headers={"Retry-After": "2"})


def concurrently(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result | ApiError]:
    """A result for each item, in order. One item's failure does not stop the others."""

    def attempt(item: Item) -> Result | ApiError:
        try:
            return work(item)
        except ApiError as error:
            return error
        except DATABASE_ERRORS as error:
            return database_unavailable(error)
        except Exception:
            logger.exception("Work on %s failed", item)
            return ApiError(500, "aenv hit an internal error. Its log has the details.")

    def attempt_in_thread(item: Item) -> Result | ApiError:
        try:
            return attempt(item)
        finally:
            connection.close()

    if len(items) <= 1:
        return [attempt(item) for item in items]
    with ThreadPoolExecutor(WIDTH) as pool:
        return list(pool.map(attempt_in_thread, items))


def in_background(work: Callable[[], object]) -> None:
    """For work that the reconciler finishes if this process dies first."""

    def attempt() -> None:
        try:
            # The thread may have sat idle through a restart of the database.
            close_old_connections()
            work()
        except ApiError as error:
            logger.warning("Left to the reconciler: %s", error)
        except Exception:
            logger.exception("Background work failed")
        finally:
            if settings.AENV_WEB_PROCESSES > 1:
                # Or each of them would keep a connection for every thread, after one burst of expiries.
                connection.close()
            close_old_connections()

    _background.submit(attempt)


def repeat(name: str, work: Callable[[], object], every_s: float) -> None:
    """Starts a thread that calls `work` for as long as the process lives, whatever it raises."""

    def loop() -> None:
        while True:
            time.sleep(every_s)
            run_round(name, work)

    threading.Thread(target=loop, name=name, daemon=True).start()


def run_round(name: str, work: Callable[[], object]) -> None:
    try:
        work()
        failing_loops.pop(name, None)
    except Exception as error:
        problem = " ".join(str(error).split())
        if problem != failing_loops.get(name):
            expected = isinstance(error, ApiError | Error | OSError)
            logger.warning("The loop %r failed, and goes on: %s", name, problem, exc_info=not expected)
        failing_loops[name] = problem
        with suppress(Error):
            connection.close()


def polls(limit: timedelta) -> Iterator[None]:
    """Yields at once, and then after ever longer sleeps, until the limit has passed."""
    give_up_at = time.monotonic() + limit.total_seconds()
    delay_s = 0.005
    while time.monotonic() < give_up_at:
        yield
        time.sleep(delay_s)
        delay_s = min(delay_s * 1.5, 0.1)
