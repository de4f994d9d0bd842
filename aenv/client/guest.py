"""Runs processes in a sandbox. It does not use the E2B SDK, which would decode their output as text."""

import base64
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import httpx
from connectrpc.errors import ConnectError

from aenv.client import rpc
from aenv.client.api import Api, Json
from aenv.client.tools import BUSYBOX
from aenv.errors import CommandError, Refused

ENVD_PORT = 49983
SERVICE_HEADER = "X-Aenv-Service"
MAX_INPUT_BYTES = 512 << 10
MAX_SCRIPT_OUTPUT_BYTES = 64 << 10
KEEPALIVE_S = 20
# E2B's protocol names the signal that ended a process only in words. These are Linux's numbers for them.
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


def checked_service(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
        raise CommandError(f"{name!r} cannot name a service. `aenv services ID` lists a sandbox's.")
    return name


class Guest:
    """A sandbox's guest daemon. Its answers are untrusted: the sandbox's root user can forge them."""

    def __init__(self, api: Api, access: Json, service: str | None = None) -> None:
        """In a Compose stack, it is the daemon of `service`, or else of the main one."""
        self.api, self.id = api, access["sandboxID"]
        self._client = rpc.client(api.http, api.connection.sandbox_url or api.connection.url)
        self._headers = {
            "E2b-Sandbox-Id": self.id,
            "E2b-Sandbox-Port": str(ENVD_PORT),
            "X-Access-Token": access["envdAccessToken"],
            "Accept-Encoding": "identity",
            "Keepalive-Ping-Interval": str(KEEPALIVE_S),
        }
        if service is not None:
            self._headers[SERVICE_HEADER] = checked_service(service)

    @classmethod
    def of_running(cls, api: Api, prefix: str, service: str | None = None) -> "Guest":
        detail = api.get(f"/sandboxes/{api.sandbox_id(prefix)}")
        if detail["state"] == "paused" and not detail["lifecycle"]["autoResume"]:
            raise CommandError(f"Sandbox {detail['sandboxID']} is paused. Run `aenv resume {prefix}` first.")
        return cls(api, detail, service)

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
            return rpc.head(process.checked_stdout(), MAX_SCRIPT_OUTPUT_BYTES)

    def call(self, method: str, **request: Any) -> Json:
        with self._explaining_errors():
            return self._client.execute_unary(request=request, method=rpc.method(method), headers=self._headers)

    def malformed(self) -> CommandError:
        return CommandError(f"Sandbox {self.id} sent a malformed answer. See `aenv logs {self.id}`.")

    def lost(self) -> CommandError:
        try:
            state = self.api.get(f"/sandboxes/{self.id}")["state"]
        except CommandError as error:
            return error
        if state == "paused":
            return CommandError(f"Sandbox {self.id} was paused. `aenv connect {self.id}` resumes it.")
        return CommandError(f"The connection to sandbox {self.id} broke. See `aenv logs {self.id}`, and try again.")

    def _events(self, method: str, request: Json, user: str | None) -> Generator[Json]:
        login = {"Authorization": "Basic " + base64.b64encode(f"{user}:".encode()).decode()} if user else {}
        with self._explaining_errors():
            yield from self._client.execute_server_stream(
                request=request, method=rpc.method(method), headers=self._headers | login
            )

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except ConnectError as error:
            match error.__cause__:
                case None:
                    raise Refused(400, f"Sandbox {self.id} refused: {error.message!s:.500}") from None
                case Refused(status=502) | httpx.HTTPError():
                    raise self.lost() from None
                case CommandError() as cause:
                    raise cause from None
            raise self.malformed() from None


def _exit_code(end: Json) -> int:
    """As a shell would report it."""
    code = int(end.get("exitCode", 0))
    return code if code >= 0 else 128 + SIGNALS.get(end.get("status", "").removeprefix("signal: "), 127)


class Process:
    def __init__(self, guest: Guest, events: Generator[Json]) -> None:
        self._guest, self._events = guest, events
        self.exit_code: int | None = None
        try:
            self._selector = {"pid": int(next(events)["event"]["start"]["pid"])}
        except (StopIteration, *MALFORMED):
            raise guest.malformed() from None

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Pieces of `stdout`, `stderr` or `pty`. After the last, `exit_code` is set."""
        try:
            for message in self._events:
                event = message.get("event", {})
                for channel, encoded in event.get("data", {}).items():
                    yield channel, base64.b64decode(encoded)
                if "end" in event:
                    self.exit_code = _exit_code(event["end"])
                    return
        except MALFORMED:
            raise self._guest.malformed() from None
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
        """Sends `SIGTERM` or `SIGKILL` to the process and its children, if they still run."""
        with suppress(CommandError):
            self._guest.call("SendSignal", process=self._selector, signal=f"SIGNAL_{name}")

    def close(self) -> None:
        """Stops listening, and kills the process if it has not ended."""
        self._events.close()
        if self.exit_code is None:
            self.signal("SIGKILL")
