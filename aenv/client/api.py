"""The control API."""

import json
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from aenv import settings
from aenv.connection import Connection
from aenv.errors import CommandError, NoMatch, Refused, Unreachable

Json = dict[str, Any]

CONNECT_TIMEOUT_S = 10
# The first start at a new size boots its template, and the server has deadlines of its own.
ANSWER_TIMEOUT_S = 600
BUSY_RETRIES = 3
ID_LENGTH = 20
KEPT_ALIVE_S = 60


def segment(text: str) -> str:
    """`text` as one part of a URL's path."""
    if not text.strip("."):
        raise CommandError(f"{text!r} is not a name or an ID.")
    return quote(text, safe="", errors="replace")


def metadata_filter(metadata: Mapping[str, str]) -> str | None:
    # The server undoes the SDKs' double encoding.
    return urlencode({quote(key): quote(value) for key, value in metadata.items()}) or None


@contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL) as error:
        remedy = "For a private CA, set SSL_CERT_FILE" if _is_untrusted(error) else "Check that aenv runs there"
        raise Unreachable(f"Cannot reach {url}: {error}. {remedy}, or name another server with `aenv auth`.") from None
    except httpx.HTTPError as error:
        cause = str(error) or type(error).__name__
        raise Unreachable(f"The connection to {url} broke: {cause.rstrip('.')}. Try again.") from None


def _is_untrusted(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, ssl.SSLCertVerificationError) or _is_untrusted(error.__context__))


def refusal(status: int, body: bytes) -> Refused:
    try:
        answer = json.loads(body)
        return Refused(status, str(answer["message"]), answer.get("error_code"))
    except (ValueError, KeyError, TypeError, RecursionError):
        return Refused(status, f"The server answered {status}, and not as aenv would. Check its URL with `aenv auth`.")


class Api:
    def __init__(self, connection: Connection, timeout_s: float = ANSWER_TIMEOUT_S) -> None:
        self.connection = connection
        # This client carries no key, so that it can also serve guests and upload links.
        self.http = httpx.Client(
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, CONNECT_TIMEOUT_S)),
            limits=httpx.Limits(max_connections=None),
            trust_env=not connection.is_local,
        )

    def get(self, path: str, **query: Any) -> Any:
        return self._read(self.send("GET", path, query=query))

    def find(self, path: str) -> Json | None:
        """`get`, with None in place of a 404."""
        try:
            return self.get(path)
        except Refused as refused:
            if refused.status != 404:
                raise
            return None

    def call(self, method: str, path: str, **body: Any) -> Any:
        """Fields that are None are left out."""
        return self._read(self.send(method, path, body=None if method == "DELETE" else _given(body)))

    def pages(self, path: str, **query: Any) -> Iterator[Json]:
        while True:
            response = self.send("GET", path, query=query)
            yield from self._read(response)
            if not (token := response.headers.get("X-Next-Token")):
                return
            query["nextToken"] = token

    @contextmanager
    def streaming(self, path: str, **query: Any) -> Iterator[httpx.Response]:
        """A GET whose answer is read within the block. One that is cut short raises."""
        url, headers = self.connection.url, {"X-API-Key": self.connection.api_key}
        with reaching(url), self.http.stream("GET", url + path, params=_given(query), headers=headers) as response:
            if not response.is_success:
                raise refusal(response.status_code, response.read())
            yield response

    def sandboxes(self, metadata: Mapping[str, str], **query: Any) -> list[Json]:
        return list(self.pages("/v2/sandboxes", metadata=metadata_filter(metadata), **query))

    def sandbox_id(self, prefix: str, *, even_ended: bool = False) -> str:
        prefix = prefix.strip().lower()
        if not (prefix.isascii() and prefix.isalnum() and len(prefix) <= ID_LENGTH):
            raise NoMatch(f"{prefix!r} is not the start of a sandbox's ID. `aenv ls` lists them.")
        if len(prefix) == ID_LENGTH:
            return prefix
        found = self.get("/sandbox-ids", prefix=prefix)
        if even_ended and not found:
            found = self.get("/sandbox-ids", prefix=prefix, ended=True)
        return only_match(found, prefix, "sandbox", "aenv ls")

    def snapshot_id(self, reference: str) -> str:
        """Resolves a snapshot's name, its ID or a prefix of its ID."""
        if snapshot := self.find(f"/snapshots/{segment(reference)}"):
            return snapshot["snapshotID"]
        ids = [each["snapshotID"] for each in self.pages("/snapshots")]
        found = [each for each in ids if each.startswith(reference.lower())]
        return only_match(found, reference, "snapshot", "aenv snapshot ls")

    @contextmanager
    def keeping_alive(self, sandbox_id: str) -> Iterator[None]:
        """Postpones the sandbox's expiry for the length of the block."""
        over = threading.Event()

        def refresh() -> None:
            while not over.is_set():
                with suppress(CommandError):
                    self.call("POST", f"/sandboxes/{sandbox_id}/refreshes", duration=KEPT_ALIVE_S)
                over.wait(KEPT_ALIVE_S / 3)

        threading.Thread(target=refresh, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def send(self, method: str, path: str, *, query: Json | None = None, body: Json | None = None) -> httpx.Response:
        url, headers = self.connection.url, {"X-API-Key": self.connection.api_key}
        for retries_left in range(BUSY_RETRIES, -1, -1):
            with reaching(url):
                response = self.http.request(method, url + path, params=_given(query or {}), json=body, headers=headers)
            # After a 503 with Retry-After the server has done nothing, so a retry is safe.
            wait_s = response.headers.get("Retry-After", "")
            if response.status_code != 503 or not wait_s.isdecimal() or not retries_left:
                break
            time.sleep(min(int(wait_s), 5))
        if response.status_code == 401:
            where = "Set E2B_API_KEY to" if settings.read().api_key == headers["X-API-Key"] else "Run `aenv auth` with"
            raise Refused(401, f"{url} does not know this API key. {where} a valid one: `aenv env` prints the first.")
        if not response.is_success:
            raise refusal(response.status_code, response.content)
        return response

    def _read(self, response: httpx.Response) -> Any:
        try:
            return response.json() if response.content else None
        except ValueError:
            raise refusal(response.status_code, b"") from None


def only_match(found: list[str], prefix: str, kind: str, listing: str) -> str:
    if not found:
        raise NoMatch(f"No {kind} matches {prefix!r}. `{listing}` lists them.")
    if len(found) > 1:
        raise CommandError(f"More than one {kind} matches {prefix!r}: {', '.join(found[:5])}. Type more of the ID.")
    return found[0]


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
