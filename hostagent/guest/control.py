"""The port that only the host agent uses: identity, warm-up, usage, and the export and import of changed files."""

import contextlib
import fcntl
import io
import os
import struct
import time
from collections.abc import AsyncIterator, Awaitable

from . import docker, identity, journal, launch
from .errors import Refusal
from .layout import DAEMON_RESTARTS, ON_GVISOR, PYTHON, SAVED_LAYERS
from .processes.process import tool
from .rootfs import image, layers, mounts, trust
from .rootfs.accounts import read_text
from .serving import fields, server
from .serving.server import Exchange

_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_CHANGES = (PYTHON, "-I", "-m", f"{__package__}.changes")
# Another Python takes longer to start than such a tar to unpack. A longer one would leave the daemon larger.
_MAX_OWN_TAR_BYTES = 1 << 18


async def _init(exchange: Exchange) -> None:
    await introduce(exchange)
    await docker.start_once()
    exchange.respond_json({"counts": counts()})


async def introduce(exchange: Exchange) -> fields.Message:
    """Carries out the host agent's introduction, and returns it."""
    order = await exchange.read_json()
    _set_clock(order)
    mounts.repair()
    # gVisor refuses this and does not need it: it uses the host's random numbers.
    with contextlib.suppress(OSError):
        _reseed(fields.binary(order, "entropy"))
    # Connections from before the capture have no peer any more, and a process that streams to one would block.
    if not order["keep_parked"]:
        server.drop_connections(keep=exchange.connection.transport)
    adopt(order)
    return order


async def _clock(exchange: Exchange) -> None:
    """For a guest that was slow to wake, and so took its introduction's time too late."""
    _set_clock(await exchange.read_json())
    exchange.respond_empty()


def _set_clock(order: fields.Message) -> None:
    # gVisor uses the host's clock.
    if not ON_GVISOR:
        with contextlib.suppress(OSError):
            time.clock_settime_ns(time.CLOCK_REALTIME, order["time_ns"])


def adopt(order: fields.Message) -> None:
    if order["sandbox_id"] != identity.current.sandbox_id:
        journal.drain()
    names = ("sandbox_id", "template_id", "user", "workdir")
    env = fields.variables(order, "env")
    identity.adopt(identity.Identity(**{name: fields.text(order, name) for name in names}, env=env))
    try:
        trust.install(fields.text(order, "ca_certificates"))
    except OSError as error:
        journal.record("warn", f"Could not add the extra certificate authorities: {error}")


async def _mount(exchange: Exchange) -> None:
    layers.attach(await exchange.read_json(), "/")
    exchange.respond_empty()


def counts() -> fields.Message:
    # On gVisor the host agent kills what outgrows the memory, and counts it.
    kills = "" if ON_GVISOR else read_text("/proc/vmstat").partition("\noom_kill ")[2].partition("\n")[0]
    return {"daemon_restarts": DAEMON_RESTARTS, "out_of_memory_kills": int(kills or 0)}


def _reseed(entropy: bytes) -> None:
    # A command may have put a FIFO there.
    fd = os.open("/dev/urandom", os.O_WRONLY | os.O_NONBLOCK)
    try:
        fcntl.ioctl(fd, _ADD_ENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
        fcntl.ioctl(fd, _RESEED)
    finally:
        os.close(fd)


async def _launch(exchange: Exchange) -> None:
    order = await exchange.read_json()
    await launch.launch(fields.text(order, "start_command"), fields.text(order, "ready_command"), order["timeout_s"])
    exchange.respond_empty()


async def _status(exchange: Exchange) -> None:
    exchange.respond_json(status())


def status() -> fields.Message:
    mounts.repair()
    rows = (line.split() for line in read_text("/proc/meminfo").splitlines())
    memory = {row[0]: int(row[1]) << 10 for row in rows}
    disk = os.statvfs("/")
    return {
        "memory_used_bytes": memory["MemTotal:"] - memory["MemAvailable:"],
        "memory_total_bytes": memory["MemTotal:"],
        "memory_cache_bytes": memory["Cached:"],
        "disk_used_bytes": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
        "disk_total_bytes": disk.f_blocks * disk.f_frsize,
        "events": journal.drain(),
        "counts": counts(),
        "parks": True,
        "introduced": bool(identity.current.sandbox_id),
    }


async def _sync(exchange: Exchange) -> None:
    os.sync()
    exchange.respond_empty()


async def _export_changes(exchange: Exchange) -> None:
    def pass_on(channel: str, data: bytes) -> Awaitable[None] | None:
        if channel == "stdout":
            exchange.write(data)
        return exchange.back_pressure()

    saved = [] if exchange.query.get("saved") == "no" else [f"/proc/1/root{folder}" for folder in SAVED_LAYERS]
    async with tool(*_CHANGES, "export", *saved) as exporter:
        exchange.start(200, [("Content-Type", "application/x-tar")])
        exporter.listeners.append(pass_on)
    exchange.end()


async def _apply_by_tool(start: bytes, rest: AsyncIterator[bytes]) -> None:
    async with tool(*_CHANGES, "apply", inputs=["stdin"]) as importer:
        # The importer stops reading at the archive's end or at an error, and its exit code tells which.
        with contextlib.suppress(Refusal):
            await importer.write("stdin", start)
            async for chunk in rest:
                await importer.write("stdin", chunk)
        importer.close_input("stdin")


async def _apply_changes(exchange: Exchange) -> None:
    chunks, start = exchange.chunks(), bytearray()
    async for chunk in chunks:
        start += chunk
        if len(start) > _MAX_OWN_TAR_BYTES:
            await _apply_by_tool(bytes(start), chunks)
            break
    else:
        # Only a guest that boots from a capture pays for loading this.
        from . import changes

        changes.apply("/", io.BytesIO(start))
    image.prepare()
    trust.repair()
    exchange.respond_empty()


ROUTES: dict[str, server.Handler] = {
    "POST /init": _init,
    "POST /clock": _clock,
    "POST /mounts": _mount,
    "POST /launch": _launch,
    "GET /status": _status,
    "POST /sync": _sync,
    "GET /changes": _export_changes,
    "POST /changes": _apply_changes,
}
handle = server.router(ROUTES)
