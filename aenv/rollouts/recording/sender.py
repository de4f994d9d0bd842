"""Posts a run's records in batches, from a thread of its own, so that no answer of the server's holds up training."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal

import httpx

from aenv.client.api import refusal
from aenv.connection import Connection
from aenv.rollouts.failures import describe
from aenv.rollouts.recording.records import as_json

logger = logging.getLogger(__name__)
State = Literal["running", "finished", "interrupted"]

MAX_QUEUED_BYTES = 64 << 20
# The server takes 1 MiB and 200 rollouts in a post.
MAX_BATCH_BYTES = 1000 << 10
MAX_BATCH_RECORDS = 200
# How long a record waits for others to share its post.
LINGER_S = 1.0
# The server shows a run as silent after ten minutes without a post.
HEARTBEAT_S = 60.0
POST_TIMEOUT_S = 20.0
# Long enough in all for a server to restart. While someone waits for the records, only the first two are used.
RETRY_WAITS_S = (0.1, 0.5, 2.0, 4.0, 8.0)
HURRIED_RETRIES = 2
_POLL_S = 0.005


class Sender:
    """Any thread may call it. Only `flush` and `flush_blocking` wait."""

    def __init__(self, connection: Connection, run_id: str, about_run: Mapping[str, Any]) -> None:
        self._connection, self._run_id, self._about_run = connection, run_id, about_run
        self._changed = threading.Condition()
        # A batch stays at the front until it has been sent or dropped.
        self._queue = deque[bytes]()
        self._queued_bytes = 0
        self._state: State = "running"
        self._is_started = self._is_hurried = False
        self._warned: set[str] = set()
        # Nothing more will be sent.
        self.is_stopped = False

    @property
    def is_finished(self) -> bool:
        return self._state != "running"

    def start(self) -> None:
        """Tells the server of the run, and from then on that it is alive."""
        with self._changed:
            if not self._is_started and not self.is_stopped:
                threading.Thread(target=self._serve, name=f"aenv-{self._run_id}", daemon=True).start()
                self._is_started = True

    def add(self, record: bytes) -> bool:
        """False if the record is dropped."""
        self.start()
        with self._changed:
            if self.is_stopped:
                return False
            if has_room := self._queued_bytes + len(record) <= MAX_QUEUED_BYTES:
                self._queue.append(record)
                self._queued_bytes += len(record)
                self._changed.notify()
        if not has_room:
            self.warn_of_loss("The server takes them more slowly than they come")
        return has_room

    def finish(self, state: State) -> None:
        """Sends what is left, and then the run's last state."""
        with self._changed:
            if self._state == "running":
                self._state = state
            self.is_stopped |= not self._is_started
            self._changed.notify()

    async def flush(self, deadline_s: float) -> None:
        while self._hurry() and time.monotonic() < deadline_s:
            await asyncio.sleep(_POLL_S)

    def flush_blocking(self, deadline_s: float) -> None:
        while self._hurry() and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)

    def stop(self) -> None:
        """Gives up what has not been sent."""
        if self._stop():
            self.warn_of_loss("The server had not taken them when the run ended")

    def warn_of_loss(self, cause: str) -> None:
        self.warn_once("loss", f"Some rollouts of {self._run_id} are not recorded. {cause.rstrip('.')}.")

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning("%s Rewards are not affected, and this is said only once.", message)

    def _hurry(self) -> bool:
        """Whether anything is still to be sent."""
        with self._changed:
            if self.is_stopped or (not self._queue and self._state == "running"):
                return False
            if not self._is_hurried:
                self._is_hurried = True
                self._changed.notify()
            return True

    def _stop(self) -> int:
        """Returns how many records were dropped."""
        with self._changed:
            self.is_stopped, dropped = True, len(self._queue)
            self._queue.clear()
            self._changed.notify()
            return dropped

    def _serve(self) -> None:
        try:
            with httpx.Client(
                base_url=self._connection.url,
                headers={"X-API-Key": self._connection.api_key, "Content-Type": "application/json"},
                timeout=POST_TIMEOUT_S,
                trust_env=not self._connection.is_local,
                # Loading the certificates takes more CPU than recording a whole group, and plain HTTP needs none.
                verify=not self._connection.url.startswith("http://"),
            ) as http:
                quiet_s = 0.0
                while batch := self._next_batch(quiet_s):
                    self._deliver(http, *batch)
                    self._remove(*batch)
                    quiet_s = HEARTBEAT_S
        except Exception as error:
            self.warn_of_loss(f"Recording has stopped: {describe(error)}")
        finally:
            self._stop()

    def _is_urgent(self) -> bool:
        return self.is_stopped or self._is_hurried or self.is_finished

    def _next_batch(self, quiet_s: float) -> tuple[list[bytes], State] | None:
        """It is empty if no record comes in `quiet_s`."""

        def is_full() -> bool:
            return len(self._queue) >= MAX_BATCH_RECORDS or self._queued_bytes >= MAX_BATCH_BYTES

        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_urgent(), quiet_s)
            self._changed.wait_for(lambda: is_full() or self._is_urgent(), LINGER_S)
            if self.is_stopped:
                return None
            records: list[bytes] = []
            size = 0
            for record in self._queue:
                if (size := size + len(record)) > MAX_BATCH_BYTES or len(records) == MAX_BATCH_RECORDS:
                    return records, "running"
                records.append(record)
            return records, self._state

    def _remove(self, records: list[bytes], state: State) -> None:
        with self._changed:
            if not self.is_stopped:
                for _ in records:
                    self._queued_bytes -= len(self._queue.popleft())
                self._is_hurried &= bool(self._queue)
                self.is_stopped = state != "running"

    def _deliver(self, http: httpx.Client, records: list[bytes], state: State) -> None:
        """The server skips a record that it has, so a post whose answer was lost can be repeated."""
        body = b'%s,"rollouts":[%s]}' % (as_json({**self._about_run, "state": state})[:-1], b",".join(records))
        for retries, wait_s in enumerate((*RETRY_WAITS_S, None)):
            trouble, may_pass = self._post(http, body)
            if not may_pass or wait_s is None or self._rest(wait_s, is_needed=retries < HURRIED_RETRIES):
                break
        if trouble and records:
            self.warn_of_loss(trouble)

    def _rest(self, wait_s: float, *, is_needed: bool) -> bool:
        """Waits before another try. True if there is to be none."""
        with self._changed:
            return self._changed.wait_for(lambda: self.is_stopped if is_needed else self._is_urgent(), wait_s)

    def _post(self, http: httpx.Client, body: bytes) -> tuple[str | None, bool]:
        """What went wrong, and whether that may pass."""
        try:
            response = http.post(f"/runs/{self._run_id}/rollouts", content=body)
        except httpx.HTTPError as error:
            return f"The server did not answer: {describe(error)}", True
        if response.is_success:
            if reason := _why_not_kept(response):
                self.warn_once("keep", f"A final state of {self._run_id} is not kept. {reason}")
            return None, False
        status, refused = response.status_code, refusal(response.status_code, response.content)
        # A server from before runs were recorded has no such route.
        if refused.error_code == "recording_off" or status in (404, 405):
            logger.info("The server records no runs.")
            self._stop()
            return None, False
        is_transient = response.is_server_error or (status in (408, 409, 429) and refused.error_code != "records_full")
        return str(refused), is_transient


def _why_not_kept(response: httpx.Response) -> str | None:
    try:
        return str(response.json()["notKept"][0]["reason"])
    except (ValueError, LookupError, TypeError):
        return None
