"""Tries a new instance as a user would: through the E2B SDK and the gateway."""

import os
import secrets
import time
from contextlib import ExitStack

from e2b import Sandbox
from e2b.exceptions import RateLimitException, ServiceBusyException

from aenv.connection import Connection
from aenv.errors import CommandError

TIMEOUT_S = 60


def self_check(connection: Connection, timeout_scale: float) -> str:
    """Returns what was done and how long it took."""
    # The user's shell may point the SDK at another server, or at a proxy.
    for name in [name for name in os.environ if name.startswith("E2B_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(connection.environment())
    try:
        return _create_run_and_fork(int(TIMEOUT_S * timeout_scale))
    except (RateLimitException, ServiceBusyException) as error:
        return f"left out, for lack of room ({error})"
    except Exception as error:
        raise CommandError(f"The self-check failed: {type(error).__name__}: {error}") from error


def _create_run_and_fork(timeout_s: int) -> str:
    word = secrets.token_hex(8)
    with ExitStack() as sandboxes:
        began = time.monotonic()
        parent = Sandbox.create("base", timeout=timeout_s, request_timeout=timeout_s, metadata={"aenv": "self-check"})
        sandboxes.callback(parent.kill)
        created = time.monotonic()
        parent.commands.run(f"echo {word} > word", timeout=timeout_s)
        ran = time.monotonic()
        [child] = parent.fork(count=1, timeout=timeout_s)
        if isinstance(child, Exception):
            raise child
        sandboxes.callback(child.kill)
        forked = time.monotonic()
        inherited = child.commands.run("cat word", timeout=timeout_s).stdout.strip()
        if inherited != word:
            raise ValueError(f"the parent wrote {word!r}, and its fork read {inherited[:40]!r}")
    return (
        f"created a sandbox in {created - began:.2f} s, ran a command in {ran - created:.2f} s, "
        f"forked it in {forked - ran:.2f} s"
    )
