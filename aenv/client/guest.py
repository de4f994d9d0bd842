"""Processes in a sandbox. The SDK would decode their output as text, so this speaks the guest's protocol itself."""

import base64
import json
import struct
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import httpx

from aenv.client.api import CONNECT_TIMEOUT_S, Api, Json, reaching, refusal
from aenv.errors import CommandError, Refused

BUSYBOX = "/.aenv/bin/busybox"
ENVD_PORT = 49983
FRAME_HEADER = struct.Struct(">BI")
MAX_FRAME_BYTES = 4 << 20
MAX_INPUT_BYTES = 512 << 10
MAX_ANSWER_BYTES = 64 << 10
KEEPALIVE_S = 20
SILENCE_LIMIT_S = 120
# As Linux numbers them, by the words that the guest has for them.
SIGNALS = {
    "hangup": 1,
    "interrupt": 2,
    "quit": 3,
    "illegal instruction": 4,
    "aborted": 6,
    "bus error": 7,
    "floating point exception": 8,
    "killed": 9,
    "segmentation fault": 11,
    "broken pipe": 13,
    "terminated": 15,
}
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class Guest:
    """Whatever it sends back is taken as hostile."""

    def __init__(self, api: Api, access: Json) -> None:
        self.api, self.id = api, access["sandboxID"]
        self._url = api.connection.sandbox_url or api.connection.url
        self._headers = {
            "E2b-Sandbox-Id": self.id,
            "E2b-Sandbox-Port": str(ENVD_PORT),
            "X-Access-Token": access["envdAccessToken"],
            "Accept-Encoding": "identity",
        }

    @classmethod
    def of_running(cls, api: Api, prefix: str) -> "Guest":
        detail = api.get(f"/sandboxes/{api.sandbox_id(prefix)}")
        if detail["state"] == "paused" and not detail["lifecycle"]["autoResume"]:
            raise CommandError(f"Sandbox {detail['sandboxID']} is paused. Run `aenv resume {prefix}` first.")
        return cls(api, detail)

    def start(
        self,
        argv: Sequence[str],
        *,
        user: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> "Process":
        config = {"cmd": argv[0], "args": argv[1:], "envs": env or {}, "cwd": cwd or ""}
        return Process(self, self._events("Start", {"process": config, "stdin": True, **options}, user))

    def attach(self, tag: str) -> "Process | None":
        if not any(
            isinstance(each, dict) and each.get("tag") == tag for each in self.call("List").get("processes", [])
        ):
            return None
        return Process(self, self._events("Connect", {"process": {"tag": tag}}, None))

    def script(self, script: str, *arguments: str, user: str | None) -> bytes:
        """Runs a script that relies on no tool of the image, and returns what it prints."""
        argv = [BUSYBOX, "sh", "-euc", f"box={BUSYBOX}\n{script}", "sh", *arguments]
        with closing(self.start(argv, user=user, cwd="/", stdin=False)) as process:
            return _head(process.checked_stdout())

    def call(self, method: str, **request: Any) -> Json:
        # Input waits for as long as the process does not read it.
        timeout = httpx.Timeout(None if method == "SendInput" else SILENCE_LIMIT_S, connect=CONNECT_TIMEOUT_S)
        url = f"{self._url}/process.Process/{method}"
        with (
            reaching(self._url),
            self.api.http.stream("POST", url, json=request, headers=self._headers, timeout=timeout) as response,
        ):
            body = _head(response.iter_raw(), MAX_FRAME_BYTES)
        if not response.is_success:
            raise self._refusal(response.status_code, body)
        try:
            return dict(json.loads(body))
        except MALFORMED:
            raise self.broken() from None

    def broken(self) -> CommandError:
        return CommandError(f"Sandbox {self.id} sent a malformed answer. See `aenv logs {self.id}`.")

    def lost(self) -> CommandError:
        try:
            state = self.api.get(f"/sandboxes/{self.id}")["state"]
        except CommandError as error:
            return error
        if state == "paused":
            return CommandError(f"Sandbox {self.id} was paused. `aenv connect {self.id}` resumes it.")
        return CommandError(f"The connection to sandbox {self.id} broke. See `aenv logs {self.id}`, and try again.")

    def _refusal(self, status: int, body: bytes) -> CommandError:
        return self.lost() if status == 502 else refusal(status, body)

    def _events(self, method: str, request: Json, user: str | None) -> Generator[Json]:
        headers = self._headers | {
            "Content-Type": "application/connect+json",
            "Keepalive-Ping-Interval": str(KEEPALIVE_S),
        }
        if user:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{user}:".encode()).decode()
        message = json.dumps(request).encode()
        url, body = f"{self._url}/process.Process/{method}", FRAME_HEADER.pack(0, len(message)) + message
        try:
            with self.api.http.stream("POST", url, content=body, headers=headers, timeout=SILENCE_LIMIT_S) as response:
                if not response.is_success:
                    raise self._refusal(response.status_code, _head(response.iter_raw()))
                for frame in _frames(response.iter_raw()):
                    if "error" in frame:
                        raise Refused(400, f"Sandbox {self.id} refused: {frame['error']['message']!s:.500}")
                    yield dict(frame.get("event", {}))
        except httpx.HTTPError:
            raise self.lost() from None
        except MALFORMED:
            raise self.broken() from None


class Process:
    def __init__(self, guest: Guest, events: Generator[Json]) -> None:
        self._guest, self._events = guest, events
        self.exit_code: int | None = None
        try:
            self._selector = {"pid": int(next(events)["start"]["pid"])}
        except (StopIteration, *MALFORMED):
            raise guest.broken() from None

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Pieces of `stdout`, `stderr` or `pty`. After the last, `exit_code` is set as a shell would set it."""
        try:
            for event in self._events:
                for channel, encoded in event.get("data", {}).items():
                    yield channel, base64.b64decode(encoded)
                if "end" in event:
                    code, status = int(event["end"].get("exitCode", 0)), event["end"].get("status", "")
                    self.exit_code = code if code >= 0 else 128 + SIGNALS.get(status.removeprefix("signal: "), 127)
                    return
        except MALFORMED:
            raise self._guest.broken() from None
        raise self._guest.lost()

    def checked_stdout(self) -> Iterator[bytes]:
        """Raises, with the end of stderr, if the process fails."""
        complaints = b""
        for channel, data in self.output():
            if channel == "stdout":
                yield data
            else:
                complaints = (complaints + data)[-500:]
        if self.exit_code:
            cause = "; ".join(complaints.decode(errors="replace").strip().splitlines())
            raise CommandError(f"In sandbox {self._guest.id}: {cause or f'exit status {self.exit_code}'}")

    def send(self, data: bytes, channel: str = "stdin") -> None:
        for at in range(0, len(data), MAX_INPUT_BYTES):
            encoded = base64.b64encode(data[at : at + MAX_INPUT_BYTES]).decode()
            self._guest.call("SendInput", process=self._selector, input={channel: encoded})

    def feed(self, pieces: Iterable[bytes]) -> None:
        """Sends all of stdin and closes it. A process may end, or close it, before it has read everything."""
        with suppress(Refused):
            for piece in pieces:
                self.send(piece)
            self._guest.call("CloseStdin", process=self._selector)

    def resize(self, columns: int, rows: int) -> None:
        self._guest.call("Update", process=self._selector, pty={"size": {"cols": columns, "rows": rows}})

    def signal(self, name: str) -> None:
        """`SIGTERM` or `SIGKILL`, to it and its children, if they are still there."""
        with suppress(CommandError):
            self._guest.call("SendSignal", process=self._selector, signal=f"SIGNAL_{name}")

    def close(self) -> None:
        """Stops listening, and kills it if it has not ended."""
        self._events.close()
        if self.exit_code is None:
            self.signal("SIGKILL")


def _head(pieces: Iterable[bytes], limit_bytes: int = MAX_ANSWER_BYTES) -> bytes:
    taken = b""
    for piece in pieces:
        taken += piece
        if len(taken) > limit_bytes:
            break
    return taken[:limit_bytes]


def _frames(pieces: Iterable[bytes]) -> Iterator[Json]:
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        while len(buffer) >= FRAME_HEADER.size:
            end = FRAME_HEADER.size + FRAME_HEADER.unpack_from(buffer)[1]
            if end > MAX_FRAME_BYTES:
                raise ValueError("oversized frame")
            if len(buffer) < end:
                break
            frame = json.loads(buffer[FRAME_HEADER.size : end])
            del buffer[:end]
            yield frame
