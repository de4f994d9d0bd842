"""Pulling from a registry, by the OCI distribution protocol.

skopeo would do this too, but it follows redirects and token addresses wherever a registry points, and cannot be told
not to. See reach.py.
"""

import hashlib
import io
import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx
from django.conf import settings
from django.utils import timezone
from msgspec import Struct

from templates_app import queues
from templates_app.builder.imaging.tree import Budget
from templates_app.builder.sources import logins, manifests, oci, partials
from templates_app.builder.sources.reach import GuardedTransport, is_listed, origin
from templates_app.builder.sources.references import DOCKER_HUB, Reference, registry_name
from templates_app.errors import BuildError, BuildOutage, QuotaSpent

MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
RETRY_DELAYS_S = (0.5, 2)
TIMEOUT = httpx.Timeout(60, connect=10)
MAX_REDIRECTS = 8
# A worker sits out a Retry-After of up to this long, and is given back for a longer one.
SHORT_WAIT_S = 2
LONGEST_WAIT_S = 24 * 3600
# A body this small is read to its end, so that its connection serves the next request.
SMALL_BODY_BYTES = 16 << 10

Result = TypeVar("Result")


class _Transient(Exception):
    """A failure that is worth a retry."""


class _Limited(_Transient):
    """An answer of 429."""

    def __init__(self, response: httpx.Response, *, is_manifest_get: bool) -> None:
        self.wait_s = retry_after_s(response.headers)
        self.is_manifest_get = is_manifest_get


class _Token(Struct):
    token: str = ""
    access_token: str = ""


class Registry(ExitStack):
    """One repository, for one team. `check` is called as bytes arrive, and may raise to end the pull."""

    def __init__(
        self, reference: Reference, login: logins.Login | None, team_id: Any, blobs: Path, check: Callable[[], None]
    ) -> None:
        super().__init__()
        self._reference, self._team_id, self._check = reference, team_id, check
        # A team's blobs are its own: naming a digest in a manifest is no proof of access to it.
        self._blobs = blobs / str(team_id)
        mirrors = {registry_name(name): url for name, url in settings.AENV_REGISTRY_MIRRORS.items()}
        home = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
        try:
            plain = is_listed(origin(f"http://{home}"), settings.AENV_PRIVATE_REGISTRIES)
            base = origin(mirrors.get(reference.registry) or (f"http://{home}" if plain else home))
        except httpx.InvalidURL as error:
            raise BuildError(f"{reference.registry} is not a registry's address: {error}.") from error
        self._host = base.netloc.decode()
        self._repository = f"{base.path}/{reference.repository}".replace("//", "/").strip("/")
        self._url = base.copy_with(path=f"/v2/{self._repository}/")
        if login is None and settings.AENV_REGISTRY_AUTH_FILE:
            login = logins.from_file(settings.AENV_REGISTRY_AUTH_FILE, registry_name(self._host))
        self._login = login
        self._authorization: dict[str, str] = {}
        transport = GuardedTransport([*settings.AENV_PRIVATE_REGISTRIES, *mirrors.values()])
        self._client = self.enter_context(
            httpx.Client(transport=transport, timeout=TIMEOUT, trust_env=False, headers={"Accept-Encoding": "identity"})
        )

    def image(self) -> oci.Image:
        """Raises `QuotaSpent`, as the other methods may, if the registry wants us to come back later."""
        self._heed_hold(of_manifests=False)
        if not manifests.was_fetched(self._team_id, self._reference):
            self._heed_hold(of_manifests=True)
        # This is also the check that the team still has access.
        confirmed = self._with_retries(self._current_digest)
        return oci.select_image(self, self._manifest(self._reference.version, confirmed), str(self._reference))

    def manifest(self, digest: str) -> bytes:
        """A member of the index that the reference names."""
        return self._manifest(digest, digest)

    def blob(self, descriptor: oci.Descriptor) -> IO[bytes]:
        """The file has no name, so closing it frees its space."""
        Budget().spend_bytes(descriptor.size)
        with partials.resuming(self._blobs, descriptor.digest) as file:
            download = partial(self._download_rest, descriptor, file)
            if file.seek(0, os.SEEK_END):
                self._with_retries(download, file.tell)
                # What an earlier build left may not have survived a power cut.
                with suppress(BuildError):
                    oci.check_digest(file, descriptor.digest)
                    return file
                file.truncate(file.seek(0))
            self._with_retries(download, file.tell)
            oci.check_digest(file, descriptor.digest)
            return file

    def _current_digest(self) -> str | None:
        """None if a HEAD does not tell. The GET then gives the manifest, or the reason why not."""
        version = self._reference.version
        response = self._request("HEAD", f"manifests/{version}")
        _discard(response)
        self._raise_if_transient(response)
        digest = version if oci.is_digest(version) else response.headers.get("Docker-Content-Digest", "")
        return digest if response.status_code == 200 and oci.is_digest(digest) else None

    def _manifest(self, version: str, digest: str | None) -> bytes:
        content = manifests.find(self._team_id, digest) if digest else None
        if digest is None or content is None:
            self._heed_hold(of_manifests=True)
            content = self._with_retries(partial(self._download_manifest, version))
            digest = version if oci.is_digest(version) else f"sha256:{hashlib.sha256(content).hexdigest()}"
        manifests.keep(self._team_id, self._reference._replace(version=version), digest, content)
        return content

    def _download_manifest(self, version: str) -> bytes:
        path, body = f"manifests/{version}", io.BytesIO()
        with closing(self._request("GET", path)) as response:
            self._raise_for_status(response, path)
            self._copy(response, body, oci.MAX_DOCUMENT_BYTES)
        if oci.is_digest(version):
            oci.check_digest(body, version)
        return body.getvalue()

    def _download_rest(self, descriptor: oci.Descriptor, into: IO[bytes]) -> None:
        path, have = f"blobs/{descriptor.digest}", into.tell()
        if have and have >= descriptor.size:
            return
        with closing(self._request("GET", path, {"Range": f"bytes={have}-"} if have else {})) as response:
            status = response.status_code
            if not have or status not in (206, 416):
                self._raise_for_status(response, path)
                into.truncate(into.seek(0))
            elif status == 416 or not response.headers.get("Content-Range", "").startswith(f"bytes {have}-"):
                into.truncate(into.seek(0))
                raise _Transient("it did not send the range that was asked for")
            self._copy(response, into, descriptor.size)
        # Without a length, a cut looks like the end. And a server may send less than the range asked for.
        if into.tell() < descriptor.size and (status == 206 or "Content-Length" not in response.headers):
            raise _Transient("the download ended early")

    def _with_retries(self, attempt: Callable[[], Result], progress: Callable[[], int] = lambda: 0) -> Result:
        """An attempt that gets further than any before it does not count as a failure."""
        delays_s, furthest = iter(RETRY_DELAYS_S), progress()
        while True:
            try:
                return attempt()
            except _Limited as error:
                delay_s = next(delays_s, None)
                if delay_s is None or (error.wait_s or 0) > SHORT_WAIT_S:
                    until = None if error.wait_s is None else timezone.now() + timedelta(seconds=error.wait_s)
                    raise self._quota_spent(error.is_manifest_get, until) from None
                time.sleep(error.wait_s or delay_s)
            except (httpx.HTTPError, httpx.InvalidURL, _Transient) as error:
                if progress() > furthest:
                    delays_s, furthest = iter(RETRY_DELAYS_S), progress()
                elif (delay_s := next(delays_s, None)) is None:
                    raise BuildOutage(f"The registry {self._host} could not be used: {error}.") from error
                else:
                    time.sleep(delay_s)
            self._check()

    def _heed_hold(self, *, of_manifests: bool) -> None:
        """Spares the registry a request that it has just refused to another build."""
        if until := queues.held_until(self._team_id, self._quota(of_manifests)):
            raise self._quota_spent(of_manifests, until)

    def _quota(self, of_manifests: bool) -> str:
        """A spent quota of manifests still leaves HEADs and blobs, which are all that a known image needs."""
        user = self._login and self._login.user
        return hashlib.sha256(repr((self._host, user, of_manifests)).encode()).hexdigest()

    def _quota_spent(self, of_manifests: bool, until: datetime | None) -> QuotaSpent:
        remedy = "A larger plan for the login" if self._login else "A login"
        return QuotaSpent(
            f"The registry {self._host} is limiting our rate, and the build goes on when it allows. "
            f"{remedy}, or a mirror in AENV_REGISTRY_MIRRORS, may lift the limit.",
            self._quota(of_manifests),
            until,
        )

    def _request(self, method: str, path: str, headers: dict[str, str] | None = None) -> httpx.Response:
        def send() -> httpx.Response:
            all_headers = {"Accept": ", ".join(MANIFEST_TYPES), **self._authorization, **(headers or {})}
            return self._send(self._client.build_request(method, f"{self._url}{path}", headers=all_headers))

        response = send()
        # The login is never sent to a host that we were redirected to.
        if response.status_code == 401 and response.url.netloc == self._url.netloc:
            _discard(response)
            self._log_in(response.headers.get("WWW-Authenticate", ""))
            response = send()
        return response

    def _send(self, request: httpx.Request) -> httpx.Response:
        """Follows redirects without keeping their bodies, which httpx would hold in memory."""
        for _ in range(MAX_REDIRECTS):
            response = self._client.send(request, stream=True)
            if response.next_request is None:
                return response
            _discard(response)
            request = response.next_request
        raise BuildError(f"The registry {self._host} redirects without end.")

    def _copy(self, response: httpx.Response, into: IO[bytes], limit_bytes: int) -> None:
        room_bytes = limit_bytes - into.tell()
        for piece in response.iter_raw():
            self._check()
            if (room_bytes := room_bytes - len(piece)) < 0:
                raise BuildError(f"The registry {self._host} sent more than the {limit_bytes} bytes expected.")
            into.write(piece)

    def _log_in(self, challenge: str) -> None:
        fields = dict(re.findall(r'(\w{1,20})="([^"]*)"', challenge[:4096]))
        basic = {"Authorization": self._login.header} if self._login else {}
        if not challenge.lower().startswith("bearer ") or "realm" not in fields:
            self._authorization = basic
            return
        asked = {"service": fields.get("service", ""), "scope": f"repository:{self._repository}:pull"}
        if self._login and self._login.user == logins.TOKEN_USER:
            form = {**asked, "grant_type": "refresh_token", "refresh_token": self._login.secret, "client_id": "aenv"}
            request = self._client.build_request("POST", fields["realm"], data=form)
        else:
            request = self._client.build_request(
                "GET", httpx.URL(fields["realm"]).copy_merge_params(asked), headers=basic
            )
        body = io.BytesIO()
        with closing(self._send(request)) as response:
            self._raise_for_status(response, "a token")
            self._copy(response, body, oci.MAX_DOCUMENT_BYTES)
        answer = oci.parse(body.getvalue(), _Token, f"The token from {self._host}")
        token = answer.token or answer.access_token
        if not re.fullmatch(r"[!-~]+", token):
            raise BuildError(f"The registry {self._host} gave no usable token.")
        self._authorization = {"Authorization": f"Bearer {token}"}

    def _raise_for_status(self, response: httpx.Response, path: str) -> None:
        status, (_, repository, version) = response.status_code, self._reference
        if status == 200:
            return
        if status in (401, 403) and self._login:
            raise BuildError(
                f"The registry {self._host} refused the login for {repository}. "
                "Check the user name, the password and the repository's name."
            )
        if status in (401, 403):
            raise BuildError(
                f"The registry {self._host} wants a login for {repository}, or has no such repository. "
                "Check the name, or pass a user name and password to from_image."
            )
        if status == 404 and path == f"manifests/{version}":
            kind = "digest" if oci.is_digest(version) else "tag"
            raise BuildError(f"The registry {self._host} has no {kind} {version!r} of {repository}. Check both names.")
        self._raise_if_transient(response, is_manifest_get=path.startswith("manifests/"))
        raise BuildError(f"The registry {self._host} answered {status} when asked for {path} of {repository}.")

    def _raise_if_transient(self, response: httpx.Response, *, is_manifest_get: bool = False) -> None:
        if response.status_code == 429:
            raise _Limited(response, is_manifest_get=is_manifest_get)
        # 501 is how a server says that it has no HEAD.
        if response.status_code == 408 or (response.status_code >= 500 and response.status_code != 501):
            raise _Transient(f"it answered {response.status_code}")


def _discard(response: httpx.Response) -> None:
    length = response.headers.get("Content-Length", "")
    with closing(response):
        if response.request.method == "HEAD" or (re.fullmatch("[0-9]{1,9}", length) and int(length) < SMALL_BODY_BYTES):
            for _ in response.iter_raw():
                pass


def retry_after_s(headers: httpx.Headers) -> float | None:
    """The header holds a number of seconds, or a date. None if it is missing, unreadable or gives no wait."""
    text = headers.get("Retry-After", "").strip()
    try:
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            wait_s = float(text)
        else:
            moment = parsedate_to_datetime(text)
            wait_s = (moment.replace(tzinfo=moment.tzinfo or UTC) - timezone.now()).total_seconds()
    except (ValueError, OverflowError):
        return None
    return min(wait_s, LONGEST_WAIT_S) if wait_s > 0 else None
