"""Which hosts a pull may contact.

A team chooses the registry, and the registry chooses where tokens and layers come from. So the check sits in the
transport, where it sees every request, and the address that was checked is the address that is dialled. A proxy is
asked for that address too, since it might resolve the name to another. It gets only the names that the operator listed.
"""

import base64
import ipaddress
import socket
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpcore
import httpx
from django.conf import settings

from templates_app.errors import BuildError, BuildOutage

REMEDY = "The operator can allow it in AENV_PRIVATE_REGISTRIES."
_PROXY_REMEDY = ". To give the proxy the name, the operator can list its domain in AENV_PROXY_DOMAINS"
NAT64 = ipaddress.ip_network("64:ff9b::/96")


def origin(address: str) -> httpx.URL:
    return httpx.URL(address if "://" in address else f"https://{address}")


def is_listed(url: httpx.URL, listed: Iterable[str]) -> bool:
    """An entry is `[http://]host[:port]`, and the port may be `*`."""
    for entry in listed:
        allowed = origin(entry.removesuffix(":*"))
        if (allowed.scheme, allowed.host) == (url.scheme, url.host) and (entry[-1] == "*" or allowed.port == url.port):
            return True
    return False


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not address.is_multicast


class GuardedTransport(httpx.BaseTransport):
    """Allows only public addresses over HTTPS, and the origins that the operator listed."""

    def __init__(self, listed: Iterable[str]) -> None:
        self._listed = list(listed)
        context = _tls_context()
        self._public, self._listed_secure, self._listed_plain = (
            httpcore.ConnectionPool(context, keepalive_expiry=5, network_backend=backend)
            for backend in (_Dialler(is_listed=False), _Dialler(is_listed=True), httpcore.SyncBackend())
        )

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        if is_listed(url, self._listed):
            pool = self._listed_secure if url.scheme == "https" else self._listed_plain
        elif url.scheme == "https":
            pool = self._public
        else:
            raise BuildError(f"The pull leads to {url.netloc.decode()}, which does not use HTTPS. {REMEDY}")
        target = httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
        sent = httpcore.Request(
            request.method, target, headers=request.headers.raw, content=request.read(), extensions=request.extensions
        )
        with _as_httpx_errors():
            answer = pool.handle_request(sent)
        return httpx.Response(answer.status, headers=answer.headers, stream=_Body(answer))

    def close(self) -> None:
        for pool in (self._public, self._listed_secure, self._listed_plain):
            pool.close()


class _Body(httpx.SyncByteStream):
    def __init__(self, answer: httpcore.Response) -> None:
        self._answer = answer

    def __iter__(self) -> Iterator[bytes]:
        with _as_httpx_errors():
            yield from self._answer.iter_stream()

    def close(self) -> None:
        self._answer.close()


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except (httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException) as error:
        raise httpx.TransportError(str(error) or "timed out") from error


class _Dialler(httpcore.NetworkBackend):
    """Opens the connections for HTTPS. TLS and the pool know only the host's name, whatever is dialled here."""

    def __init__(self, *, is_listed: bool) -> None:
        self._is_listed = is_listed

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, local_address: Any = None, socket_options: Any = None
    ) -> httpcore.NetworkStream:
        proxy = _proxy_for(host, port)

        def dial(target: str) -> httpcore.NetworkStream:
            if proxy:
                return _tunnel(proxy, target, port, timeout)
            return httpcore.SyncBackend().connect_tcp(target, port, timeout)

        if self._is_listed or (proxy and _is_within(host, settings.AENV_PROXY_DOMAINS)):
            return dial(host)
        *others, last = _public_addresses(host, port, _PROXY_REMEDY if proxy else "")
        for address in others:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return dial(address)
        try:
            return dial(last)
        except httpcore.ConnectError as error:
            raise httpcore.ConnectError(f"{error}, for {host}{_PROXY_REMEDY if proxy else ''}") from error


def _public_addresses(host: str, port: int, remedy: str) -> list[str]:
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError) as error:
        raise httpcore.ConnectError(f"the name {host} does not resolve{remedy}") from error
    if not all(map(is_public, addresses)):
        shown = _authority(host, port).removesuffix(":443")
        raise BuildError(f"The pull leads to {shown}, which is not a public address. {REMEDY}")
    return addresses


def _is_within(host: str, domains: Iterable[str]) -> bool:
    return any(f".{host}".endswith(f".{domain}") for domain in domains)


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _proxy_for(host: str, port: int) -> httpx.URL | None:
    """As in Docker, NO_PROXY holds domains, addresses and networks, and loopback is always dialled directly."""
    if not settings.HTTPS_PROXY:
        return None
    exempt = ["localhost", "127.0.0.0/8", "::1", *(entry.removeprefix("*.") for entry in settings.NO_PROXY)]
    if "*" in exempt or proxy_bypass_environment(_authority(host, port), {"no": ",".join(exempt)}):
        return None
    for entry in exempt:
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return None
    with suppress(httpx.InvalidURL):
        proxy = httpx.URL(settings.HTTPS_PROXY if "://" in settings.HTTPS_PROXY else f"http://{settings.HTTPS_PROXY}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise BuildOutage("The server's HTTPS_PROXY is not an http or https URL. Have the operator correct or unset it.")


def _tunnel(proxy: httpx.URL, target: str, port: int, timeout_s: float | None) -> httpcore.NetworkStream:
    """httpcore's own proxy support would check the certificate against `target`, which may be an address."""
    authority = _authority(target, port)
    headers = [("Host", authority)]
    if proxy.userinfo:
        login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
        headers.append(("Proxy-Authorization", f"Basic {login}"))
    url = httpcore.URL(scheme=proxy.raw_scheme, host=proxy.raw_host, port=proxy.port, target=authority)
    timeouts = dict.fromkeys(("connect", "read", "write"), timeout_s)
    connection = httpcore.HTTPConnection(url.origin, _tls_context())
    try:
        answer = connection.handle_request(
            httpcore.Request("CONNECT", url, headers=headers, extensions={"timeout": timeouts})
        )
    except (httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException) as error:
        raise httpcore.ConnectError(f"the proxy in HTTPS_PROXY failed ({error or 'timed out'})") from error
    if answer.status // 100 != 2:
        connection.close()
        raise httpcore.ConnectError(f"the proxy in HTTPS_PROXY answered {answer.status} when asked for {authority}")
    return answer.extensions["network_stream"]


def _tls_context() -> ssl.SSLContext:
    extra = settings.AENV_EXTRA_CA_FILE
    return _load_authorities(extra, extra and extra.stat().st_mtime_ns)


@cache
def _load_authorities(extra_ca_file: Path | None, _version: int | None) -> ssl.SSLContext:
    """This takes more CPU than all the rest of a small pull."""
    context = ssl.create_default_context()
    if extra_ca_file:
        context.load_verify_locations(extra_ca_file)
    return context
