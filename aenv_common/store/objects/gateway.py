"""The control plane's object store, as a node that cannot reach it directly sees it."""

import http.client
from collections.abc import Iterator, Sequence
from urllib.parse import SplitResult

from aenv_common.store.errors import StorageError, StoreUnavailable
from aenv_common.store.objects.base import READ_TIMEOUT_S, Listed, ObjectStore, check_key, with_retries

_NO_COLLECTION = "A node may only read and write objects. Collect on the control plane."


class GatewayStore(ObjectStore):
    def __init__(self, url: SplitResult, token: str | None) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._idle: list[http.client.HTTPConnection] = []

    def get(self, key: str) -> bytes | None:
        return self._request("GET", key)

    def get_range(self, key: str, start: int, end: int) -> bytes | None:
        return self._request("GET", key, query=f"?start={start}&end={end}")

    def exists(self, key: str) -> bool:
        return self._request("HEAD", key) is not None

    def put(self, key: str, data: bytes) -> None:
        self._request("PUT", key, data)

    def delete(self, keys: Sequence[str]) -> None:
        raise StorageError(_NO_COLLECTION)

    def list(self, kind: str) -> Iterator[Listed]:
        raise StorageError(_NO_COLLECTION)

    def _request(self, method: str, key: str, body: bytes | None = None, query: str = "") -> bytes | None:
        path = f"{self._url.path.rstrip('/')}/{check_key(key)}{query}"
        where = self._url.geturl()

        def attempt() -> bytes | None:
            status, answer = self._exchange(method, path, body)
            if status < 300:
                return answer
            if status == 404 and method != "PUT":
                return None
            reason = f"status {status}: {answer[:300].decode(errors='replace')}"
            if status >= 500 or status == 429:
                raise http.client.HTTPException(reason)
            raise StoreUnavailable(f"The object store at {where} refused this node with {reason}")

        return with_retries(where, attempt, (OSError, http.client.HTTPException))

    def _exchange(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        try:
            connection = self._idle.pop()
        except IndexError:
            kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
            connection = kind(self._url.netloc, timeout=READ_TIMEOUT_S)
        try:
            connection.request(method, path, body, self._headers)
            response = connection.getresponse()
            answer = response.read()
        except BaseException:
            # The other connections have been idle for longer. Trying each of them would use up the retries.
            stale, self._idle = self._idle, []
            for each in (connection, *stale):
                each.close()
            raise
        self._idle.append(connection)
        return response.status, answer
