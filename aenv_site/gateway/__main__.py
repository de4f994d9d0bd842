"""`python -m aenv_site.gateway`, on sockets that the launcher holds, so that a restart refuses no connection."""

import argparse
import asyncio
import signal
import socket
from pathlib import Path

from aenv_site.startup import fast_imports, name_settings_module

name_settings_module()
with fast_imports():
    import django
    import uvloop
    from aiohttp import web

    django.setup()  # The application imports Django's models.
    from aenv_common.connections import serving
    from aenv_common.relay import SERVER_OPTIONS
    from aenv_site.gateway.app import is_from_a_node, make_app
    from aenv_site.gateway.processes import shared
    from aenv_site.gateway.processes.certificate import renewing_context


async def serve(arguments: argparse.Namespace) -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    shared.join(arguments.shared_fd)
    runner = web.AppRunner(make_app(arguments.web_socket), shutdown_timeout=arguments.grace_s, **SERVER_OPTIONS)
    tls = renewing_context(arguments.tls_cert, arguments.tls_key) if arguments.tls_cert else None
    listeners = {socket.socket(fileno=arguments.public_fd): tls, socket.socket(fileno=arguments.local_fd): None}
    async with serving(runner, listeners, is_from_a_node):
        await stopping.wait()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m aenv_site.gateway", description=__doc__)
    parser.add_argument("--public-fd", type=int, required=True, help="a listening socket for clients")
    parser.add_argument("--local-fd", type=int, required=True, help="one without TLS, for this machine's node")
    parser.add_argument("--shared-fd", type=int, required=True, help="the file in memory that all gateways have")
    parser.add_argument("--web-socket", required=True, help="the unix socket of the first web process")
    parser.add_argument("--tls-cert", type=Path)
    parser.add_argument("--tls-key", type=Path)
    parser.add_argument("--grace-s", type=float, default=0.2, help="how long open requests may go on after SIGTERM")
    uvloop.run(serve(parser.parse_args()))


main()
