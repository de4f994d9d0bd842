"""Gets templates ready for a program that runs on asyncio, which may ask for thousands at once."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import islice

from aenv.building.importing import POLLED_AT_ONCE, Importable
from aenv.building.submitting import POLL_S, Builder, Result, why_queued
from aenv.client.api import Api, Json
from aenv.connection import Connection
from aenv.errors import CommandError

logger = logging.getLogger(__name__)


class Preparer:
    """Its methods raise `CommandError`. However many builds are waited for, one request at a time asks about them."""

    def __init__(self, connection: Connection, at_once: int, patience_s: float) -> None:
        self._connection, self._patience_s = connection, patience_s
        # A submit lasts as long as a Dockerfile's earlier stages, which must hold up neither the event loop's own
        # threads nor the quick requests.
        self._slow, self._quick = ThreadPoolExecutor(at_once + 1), ThreadPoolExecutor(2)
        self._questions: deque[tuple[str, asyncio.Future[Json]]] = deque()
        self._poller: asyncio.Task[None] | None = None
        self._last_reason: str | None = None

    @cached_property
    def _builder(self) -> Builder:
        return Builder(Api(self._connection), quiet=True, background=True, patience_s=self._patience_s)

    async def submit(self, source: Importable) -> Json:
        """Queues the build behind the team's other ones."""
        return await asyncio.wrap_future(self._slow.submit(source.submit, self._builder))

    async def wait_for(self, source: Importable) -> None:
        submitted = await self.submit(source)
        if submitted["status"] == "ready":
            return
        await self._call(partial(self._builder.api.call, "POST", "/builds/hurry", buildIDs=[submitted["buildID"]]))
        last_queued_s = time.monotonic()
        while (state := await self._next_state(submitted["buildID"]))["status"] == "building":
            if "queued" in state:
                last_queued_s = time.monotonic()
            if time.monotonic() - last_queued_s > (source.running_limit_s or math.inf):
                raise CommandError(f"{source.name} is still building. `aenv template watch {source.name}` follows it.")
            if (reason := why_queued(state)) and reason != self._last_reason:
                self._last_reason = reason
                logger.warning("%s: %s", source.name, reason)
        if state["status"] != "ready":
            # This raises the failure, in the source's own terms.
            await self._call(partial(source.follow, self._builder, submitted))

    def close(self) -> None:
        """The closed client ends each thread at its next request. The server builds on."""
        if self._poller:
            self._poller.cancel()
        for _, answer in self._questions:
            answer.cancel()
        for pool in (self._slow, self._quick):
            pool.shutdown(wait=False, cancel_futures=True)
        if "_builder" in vars(self):
            self._builder.api.http.close()

    async def _call(self, call: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._quick.submit(self._builder.patiently, call))

    async def _next_state(self, build_id: str) -> Json:
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._questions.append((build_id, answer))
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._answer_questions())
        return await answer

    async def _answer_questions(self) -> None:
        while self._questions:
            await asyncio.sleep(POLL_S)
            ids = [build_id for build_id, _ in islice(self._questions, POLLED_AT_ONCE)]
            failure, states = None, []
            try:
                states = await self._call(partial(self._builder.api.get, "/builds", buildIDs=",".join(set(ids))))
            except Exception as error:
                failure = error
            by_id = {state["buildID"]: state for state in states}
            for build_id, answer in [self._questions.popleft() for _ in ids]:
                if answer.cancelled():
                    continue
                if failure:
                    answer.set_exception(failure)
                else:
                    # A build that is missing went with its template.
                    answer.set_result(by_id.get(build_id, {"status": "error"}))
