"""`aenv serve`: one replica of a cluster's control plane. It keeps nothing that another replica would miss."""

import logging
import signal
import threading
from collections.abc import Collection
from pathlib import Path

from django.conf import settings as django_settings
from django.db import Error as DatabaseError
from django.db import connection

from aenv.connection import Connection
from aenv_common.store.objects import open_store
from aenv_site.launcher import preflight, programs, settings
from aenv_site.launcher.commands import explained
from aenv_site.launcher.endpoint import Endpoint, check_domain, check_tls
from aenv_site.launcher.folder import DataFolder
from aenv_site.launcher.programs import GATEWAY, WORKER
from aenv_site.launcher.supervisor import Supervisor
from sandboxes.db.threads import repeat

logger = logging.getLogger("aenv.serve")

API = "api"
REQUEST_GRACE_S = 20
POLL_INTERVAL_S = 2


@explained()
def serve(
    *,
    data_dir: Path,
    port: int,
    host: str,
    domain: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    roles: Collection[str],
) -> None:
    settings.check_shared()
    domain = check_domain(domain)
    tls = check_tls(tls_cert, tls_key, domain)
    preflight.raise_file_limit()
    folder = DataFolder(data_dir.resolve())
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    endpoint = Endpoint.open(host, port, domain, tls, settings.gateway_count()) if API in roles else None
    settings.set_up_django(folder.path, endpoint.domain if endpoint else None)
    # Refuses a bad URL now, and not at the first request.
    open_store(django_settings.AENV_STORE_URL)

    supervisor = Supervisor(folder, logger.warning, log_files=False)
    try:
        if not _wait_for_database(stopping):
            return
        if endpoint:
            from aenv_site.launcher import control

            control.check_connection_limit(len(endpoint.public), logger.warning)
            supervisor.start(*programs.gateways(folder, endpoint, REQUEST_GRACE_S), *programs.web_processes(folder))
            _connection_to(endpoint).save(folder.path)
        supervisor.start(*(program for program in programs.workers() if program.kind in roles))
        logger.info("Serving %s%s", ", ".join(roles), f" at {endpoint.url}" if endpoint else "")
        if WORKER in roles:
            repeat("warming base", _warm_base, POLL_INTERVAL_S)
        stopping.wait()
    finally:
        if endpoint:
            # So that new clients are refused, and go to another replica, while the gateways finish open requests.
            for listener in endpoint.public:
                listener.close()
        supervisor.stop(GATEWAY)
        supervisor.stop_all()
        folder.remove_run_folder()


def _connection_to(endpoint: Endpoint) -> Connection:
    url = f"https://api.{endpoint.domain}" if django_settings.AENV_BEHIND_PROXY else endpoint.url
    return Connection(url, endpoint.domain, "")


def _wait_for_database(stopping: threading.Event) -> bool:
    """Returns False if stopped first. A newer release's migrations are accepted, which allows rolling upgrades."""
    from aenv_site.launcher import control

    last_problem = None
    while not stopping.is_set():
        try:
            if control.is_being_restored():
                problem = "a restore into it is unfinished"
            elif control.needs_migrating():
                problem = "it has yet to be migrated. Run `aenv init`"
            else:
                return True
        except DatabaseError as error:
            problem = " ".join(str(error).split())
        finally:
            connection.close()
        if problem != last_problem:
            logger.warning("Waiting for the database: %s", problem)
        last_problem = problem
        stopping.wait(POLL_INTERVAL_S)
    return False


def _warm_base() -> None:
    """Boots `base` once for each platform, so that no user's create has to. `/health` waits for this."""
    from sandboxes.lifecycle import warmup
    from sandboxes.models import Node
    from templates_app import catalogue

    base = catalogue.resolve(None, "base")
    for node in {node.platform: node for node in Node.objects.accepting()}.values():
        warmup.warm_snapshot(base, warmup.machine_of(base), [node])
