"""Where the instance listens, and the names that clients reach it by."""

import errno
import re
import socket
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from cryptography import x509

from aenv.errors import CommandError
from aenv_site.gateway.tls import server_context

HTTPS_PORT = 443
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN = re.compile(rf"(?P<name>(?:{_LABEL}\.)*{_LABEL})(?::(?P<port>[0-9]{{1,5}}))?")


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path


@dataclass(frozen=True)
class Endpoint:
    # One for each gateway, all on one port. The kernel deals new connections out among them.
    public: tuple[socket.socket, ...]
    # On loopback and never with TLS, so that this machine's node needs neither the name nor the certificate.
    local: socket.socket
    url: str
    domain: str
    tls: Tls | None

    @property
    def local_url(self) -> str:
        return f"http://127.0.0.1:{self.local.getsockname()[1]}"

    @property
    def is_exposed(self) -> bool:
        return self.tls is None and not ip_address(self.public[0].getsockname()[0]).is_loopback

    @classmethod
    def open(cls, host: str, port: int, domain: str | None, tls: Tls | None, gateways: int) -> Self:
        public = _listen_together(host, port, gateways)
        address, port = public[0].getsockname()[:2]
        if tls is None or domain is None:
            # Browsers and curl send every name below `localhost` to loopback, with no DNS to set up.
            domain = domain or f"localhost:{port}"
            url = f"http://{_dialable(address)}:{port}"
        else:
            if ":" not in domain and port != HTTPS_PORT:
                domain = f"{domain}:{port}"
            url = f"https://api.{domain}"
        return cls(public, _listen("127.0.0.1", 0), url, domain, tls)


def check_domain(domain: str | None) -> str | None:
    if domain is None:
        return None
    parts = _DOMAIN.fullmatch(domain.strip().lower())
    if parts is None or not 0 < int(parts["port"] or HTTPS_PORT) < 65536:
        raise CommandError(
            f"--domain {domain!r} is not a DNS name. Give it like sandboxes.example.org or sandboxes.example.org:8443, "
            "with no scheme and no `*.`."
        )
    return parts[0]


def check_tls(certificate: Path | None, key: Path | None, domain: str | None) -> Tls | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None or domain is None:
        raise CommandError("TLS needs all three of --tls-cert, --tls-key and --domain.")
    for flag, path in (("--tls-cert", certificate), ("--tls-key", key)):
        if not path.is_file():
            raise CommandError(f"{flag} names {path}, which is not a file.")
    try:
        server_context(certificate, key)
        leaf = x509.load_pem_x509_certificates(certificate.read_bytes())[0]
    except (ssl.SSLError, OSError, ValueError) as error:
        raise CommandError(
            f"Cannot use {certificate} with {key}: {error}. "
            "Give a PEM certificate chain, and the PEM key that belongs to it, without a password."
        ) from error
    names = [
        name.lower()
        for extension in leaf.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value.get_values_for_type(x509.DNSName)
    ]
    if (wildcard := f"*.{domain.partition(':')[0]}") not in names:
        raise CommandError(
            f"{certificate} is for {', '.join(names) or 'no DNS name'}, and every sandbox has a name of its own. "
            f"Get a certificate for {wildcard}, or change --domain."
        )
    if leaf.not_valid_after_utc < datetime.now(UTC):
        raise CommandError(f"{certificate} expired on {leaf.not_valid_after_utc:%Y-%m-%d}. Renew it.")
    return Tls(certificate.absolute(), key.absolute())


def _listen_together(host: str, port: int, count: int) -> tuple[socket.socket, ...]:
    # First alone, because with SO_REUSEPORT we would share the port with another instance instead of being refused.
    alone = _listen(host, port)
    if count == 1:
        return (alone,)
    with alone:
        port = alone.getsockname()[1]
    return tuple(_listen(host, port, reuse_port=True) for _ in range(count))


def _listen(host: str, port: int, *, reuse_port: bool = False) -> socket.socket:
    try:
        # IPv4 first, so that `localhost` means what the printed URL says.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        dual = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, reuse_port=reuse_port, dualstack_ipv6=dual
        )
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise CommandError(
                f"Port {port} on {host} is in use. Stop what listens there, or choose another with --port."
            ) from error
        raise CommandError(f"Cannot listen on {host!r}: {error}. Give --host an address of this machine.") from error


def _dialable(address: str) -> str:
    parsed = ip_address(address)
    if parsed.is_unspecified:
        return "127.0.0.1"
    return f"[{address}]" if parsed.version == 6 else address
