"""Each gateway takes up a renewed certificate by itself, so that none is left serving the old one."""

import logging
import ssl
from contextlib import suppress
from pathlib import Path

from aenv_site.gateway.tls import server_context

log = logging.getLogger(__name__)


def renewing_context(certificate: Path, key: Path) -> ssl.SSLContext:
    def stamps() -> list[int]:
        return [path.stat().st_ctime_ns for path in (certificate, key)]

    loaded = stamps()
    first = newest = server_context(certificate, key)

    def at_handshake(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        nonlocal loaded, newest
        # A file may be missing for a moment while it is replaced.
        with suppress(OSError):
            if (found := stamps()) != loaded:
                loaded = found
                try:
                    newest = server_context(certificate, key)
                except OSError as error:
                    log.warning("Cannot use %s with %s, so the old certificate stays: %s", certificate, key, error)
        connection.context = newest

    first.sni_callback = at_handshake
    return first
