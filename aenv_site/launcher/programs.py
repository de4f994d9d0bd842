"""The processes that make up an instance."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from django.conf import settings

from aenv_common.protocol.messages import RuntimeName
from aenv_site.gateway.processes import shared, sockets_beside
from aenv_site.launcher.endpoint import Endpoint
from aenv_site.launcher.folder import DataFolder
from aenv_site.launcher.settings import inherited_by_node
from aenv_site.launcher.supervisor import Program

GATEWAY, WEB, WORKER, BUILDER, NODE, BUILTINS = "gateway", "web", "worker", "builder", "node", "builtins"
# With -P, a folder that the user happens to be in cannot supply modules to a process that runs as root.
PYTHON = (sys.executable, "-P", "-u", "-m")
CONCURRENT_BUILDS = 4


def gateways(folder: DataFolder, endpoint: Endpoint, request_grace_s: float = 0.2) -> list[Program]:
    local, memory = endpoint.local.fileno(), shared.create()
    argv = [*PYTHON, "aenv_site.gateway", f"--local-fd={local}", f"--shared-fd={memory}"]
    argv += [f"--web-socket={folder.web_socket}", f"--grace-s={request_grace_s}"]
    if endpoint.tls is not None:
        argv += [f"--tls-cert={endpoint.tls.certificate}", f"--tls-key={endpoint.tls.key}"]
    return [
        Program(
            GATEWAY,
            [*argv, f"--public-fd={public.fileno()}"],
            number=number,
            fds=(public.fileno(), local, memory),
            grace_s=request_grace_s + 5,
        )
        for number, public in enumerate(endpoint.public, 1)
    ]


def web_processes(folder: DataFolder) -> list[Program]:
    """Each binds its own socket, so that a gateway is refused by one that is not running, and turns to another."""
    return [
        Program(WEB, [*PYTHON, "aenv_site.launcher.web", path], number=number)
        for number, path in enumerate(sockets_beside(folder.web_socket, settings.AENV_WEB_PROCESSES), 1)
    ]


def workers() -> list[Program]:
    """Builds have a worker to themselves, so that no expiry waits behind one."""
    env = {
        **os.environ,
        "C_FORCE_ROOT": "1",
        "PYTHONWARNINGS": "ignore:You're running the worker with superuser",
        # Django's checks would load the whole API, which no worker serves.
        "CELERY_SKIP_CHECKS": "1",
    }
    worker = [*PYTHON, "aenv_site.workers", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    # Celery would wait for its tasks. Each is safe to cut short, so they get no time.
    return [
        Program(WORKER, [*worker, "--beat"], env, grace_s=0),
        Program(BUILDER, [*worker, "--queues=builds", f"--concurrency={CONCURRENT_BUILDS}"], env, grace_s=0),
    ]


def node_environment(
    folder: DataFolder, endpoint: Endpoint, runtime: RuntimeName, parts: Path, emulate: bool
) -> dict[str, str]:
    env = inherited_by_node()
    env.setdefault("AENV_NODE_NAME", "local")
    env |= {
        "AENV_NODE_DIR": str(folder.node),
        "AENV_CONTROL_URL": endpoint.local_url,
        "AENV_JOIN_TOKEN": settings.AENV_JOIN_TOKEN,
        "AENV_RUNTIME": runtime,
        "AENV_PARTS_DIR": str(parts),
        "AENV_STORE_URL": settings.AENV_STORE_URL,
    }
    if emulate:
        # The emulated host sees none of this machine's folders, and so reaches the store through the gateway.
        del env["AENV_STORE_URL"]
    return env


def node(env: Mapping[str, str], emulate: bool) -> Program:
    return Program(NODE, [*PYTHON, "aenv_site.emulation" if emulate else "hostagent"], env, grace_s=90, cleans_up=True)


def builtins(names: list[str], on_finish: Callable[[bool], None]) -> Program:
    argv = ["nice", "--adjustment=15", *PYTHON, "aenv_site.launcher.builtins_job", *names]
    return Program(BUILTINS, argv, on_finish=on_finish)
