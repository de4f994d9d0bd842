"""A template's warm-up: runs its start and ready commands and prepares the daemon for the snapshot."""

import asyncio
import contextlib
import gc
import os
import socket

from . import docker, envd, identity, journal
from .envd.connect import frame
from .errors import Code, Refusal
from .layout import RUN_DIR
from .processes.process import Process, Tail, describe_exit
from .rootfs.image import PATH_CARRIER
from .serving import fields, server

# If the image has this file, the default Python kernel is started and runs it.
PRELOAD_FILE = "/etc/aenv/preload.py"
_POLL_S = 0.25
# With no ready command, how long a start command gets to show that it fails at once.
_GRACE_S = 1


async def launch(start_command: str, ready_command: str, timeout_s: float) -> None:
    outputs: dict[str, Tail] = {}
    try:
        async with asyncio.timeout(timeout_s):
            await docker.before_start_command(start_command, timeout_s / 2)
            await _start_service(start_command, ready_command, outputs)
            if os.path.exists(PRELOAD_FILE):
                from .interpreter import contexts

                await contexts.preload(PRELOAD_FILE)
    except TimeoutError:
        tails = "".join(f"\nOutput of the {name} command:\n{tail}" for name, tail in outputs.items() if str(tail))
        raise Refusal(Code.COMMAND_FAILED, f"the template was not ready after {timeout_s:g} s{tails}") from None
    except Refusal as refusal:
        raise Refusal(Code.COMMAND_FAILED, refusal.message) from None
    await _rehearse()
    journal.drain()
    gc.collect()
    # A garbage collection would write to every object, and so give each restored guest its own copy of every page.
    gc.freeze()


def _shell(command: str, output: Tail) -> Process:
    user = identity.account()
    env = identity.environment(user, {})
    env[PATH_CARRIER] = env["PATH"]
    process = Process(["/bin/bash", "-l", "-c", command], user=user, cwd=identity.default_directory(user), env=env)
    process.listeners.append(output.take)
    return process


async def _start_service(start_command: str, ready_command: str, outputs: dict[str, Tail]) -> None:
    service = _shell(start_command, outputs.setdefault("start", Tail())) if start_command else None

    def check_service() -> None:
        if service and service.exited.done() and (code := service.exited.result()):
            service.flush("stdout", "stderr")
            raise Refusal(Code.COMMAND_FAILED, f"the start command failed ({describe_exit(code)}):\n{outputs['start']}")

    if service and not ready_command:
        await asyncio.wait([service.exited], timeout=_GRACE_S)
    while ready_command:
        outputs["ready"] = Tail()
        probe = _shell(ready_command, outputs["ready"])
        while not (await asyncio.wait([probe.exited], timeout=_POLL_S))[0]:
            check_service()
        if probe.exited.result() == 0:
            break
        check_service()
        await asyncio.sleep(_POLL_S)
    check_service()


async def _rehearse() -> None:
    """Serve the common requests once, so that their code and the shell's files are in memory at the capture."""
    path = f"{RUN_DIR}/rehearsal"
    start = frame(fields.encode({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", "echo"]}, "stdin": False}))
    form = b'--x\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\ntext\r\n--x--\r\n'
    for request, media_type, body in (
        ("POST /process.Process/Start", "application/connect+json", start),
        (f"POST /files?path={path}", "multipart/form-data; boundary=x", form),
        (f"GET /files?path={path}", "text/plain", b""),
        ("POST /filesystem.Filesystem/Stat", "application/json", fields.encode({"path": path})),
        ("POST /filesystem.Filesystem/Remove", "application/json", fields.encode({"path": path})),
    ):
        ours, theirs = socket.socketpair()
        await asyncio.get_running_loop().connect_accepted_socket(lambda: server.Connection(envd.handle), theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        head = (
            f"{request} HTTP/1.1\r\nHost: guest\r\nConnection: close\r\nConnect-Timeout-Ms: 30000\r\n"
            f"Content-Type: {media_type}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        with contextlib.closing(writer):
            writer.write(head.encode() + body)
            await reader.read()
