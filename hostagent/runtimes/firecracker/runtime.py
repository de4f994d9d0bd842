"""Firecracker microVMs, each in its own jail. A capture holds only the pages and blocks changed since the last."""

import asyncio
import os
import shutil
import stat
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from aenv_common.protocol.messages import Capture, Cause, RuntimeName, Stack
from aenv_common.store.space import require_free_space
from hostagent.config import Config, tightest
from hostagent.errors import Refused
from hostagent.host import linux, paging
from hostagent.host.commands import COMMAND_TIMEOUT_S, CommandFailed, exited, in_time, run
from hostagent.host.facts import host_memory
from hostagent.network.addresses import GUEST_LINK, GUEST_MAC
from hostagent.runtimes.base import MIB, Bare, Cell, Ending
from hostagent.runtimes.deadline import Deadline
from hostagent.runtimes.firecracker import balloon, console
from hostagent.runtimes.firecracker.api import FirecrackerApi, is_listening
from hostagent.runtimes.firecracker.compaction import Compactor
from hostagent.runtimes.firecracker.preloading import Preloader
from hostagent.storage.client import Storage

_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet reboot=k panic=1 pci=off i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd "
    "audit=0 cryptomgr.notests "
    # A restored guest finds that time has jumped, and would report that at length as a hang.
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1 "
    # Each of these would write to pages that then belong to one child alone, and to every later capture.
    "init_on_alloc=0 transparent_hugepage=madvise page_alloc.shuffle=0 "
    # DAMON drops page cache that has lain unused for a minute, once over half of the memory is taken.
    "damon_reclaim.enabled=Y damon_reclaim.min_age=60000000 damon_reclaim.skip_anon=Y "
    "damon_reclaim.sample_interval=500000 damon_reclaim.aggr_interval=10000000 "
    "damon_reclaim.wmarks_high=600 damon_reclaim.wmarks_mid=500 damon_reclaim.wmarks_low=20 "
    "damon_reclaim.wmarks_interval=30000000"
)
# In the order in which the guest finds them.
_DRIVES = ("tools", "root", "disk")
# No drive can be added to a running guest. So each slot for a mount is a drive, with this empty file until it is used.
_VACANT = "vacant"
# How long the daemon gets to write out the guest's files before init is asked to.
_DAEMON_ALLOWANCE_S = 2


class Firecracker:
    name = RuntimeName.FIRECRACKER
    part_names: tuple[str, ...] = ("firecracker", "jailer", "vmlinux", "initramfs", "tools.erofs")
    # Mostly room for the page cache of the files that it maps and writes.
    overhead_mib = 192
    max_host_tasks = 256
    idle_cpu_cores = 0.0
    may_fail_to_restore = False

    def __init__(self, config: Config, storage: Storage) -> None:
        self._config = config
        self._storage = storage
        self._compactor = Compactor(storage)
        self._preloader = Preloader(storage)
        self._apis: dict[str, FirecrackerApi] = {}
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        # The read-only drives of each cell.
        self._images: dict[str, dict[str, Path]] = {}

    async def spawn(self, cell: Cell) -> int:
        part = cell.shape.part
        tools, root, firecracker, jailer = await self._storage.provide(
            cell.holder, opened=[part("tools.erofs"), cell.shape.root], plain=[part("firecracker"), part("jailer")]
        )
        # The jailer names the jail after the program, and wants "firecracker" in that name.
        os.link(firecracker, cell.folder / "firecracker.bin")
        uid = str(cell.slot.uid)
        argv = [
            *(str(jailer), "--id", cell.name, "--exec-file", str(cell.folder / "firecracker.bin")),
            *("--uid", uid, "--gid", uid, "--chroot-base-dir", str(cell.folder / "jail")),
            *("--netns", str(cell.slot.router.path), "--", "--api-sock", "/api.sock", "--level", "Error"),
        ]
        (cell.folder / "jail").mkdir()
        # Firecracker would sync each snapshot while its guest is paused. Ours have checksums, and go to the store.
        await self._run(cell, argv, _jail(cell) / "api.sock", syncing=False)
        # Move the socket out of the jail before a guest could take Firecracker over and swap it for a link.
        (_jail(cell) / "api.sock").rename(cell.folder / "api.sock")
        self._apis[cell.name] = FirecrackerApi(cell, self._config.timeout_scale)
        # Ask for the version now: a cell for a pool has no caller waiting yet.
        await self._apis[cell.name].version()
        self._images[cell.name] = {"tools": tools, "root": root, _VACANT: _make_vacant(cell)}
        return cell.record.pid

    async def attach_mounts(self, cell: Cell, *, running: bool) -> None:
        images = _mounted(cell)
        files = dict(zip(images, await self._storage.provide(cell.holder, opened=images.values()), strict=True))
        if not running:
            self._images[cell.name] |= files
            return
        await _show_in_jail(cell, files)
        for name in files:
            await self._apis[cell.name].call("PATCH", f"/drives/{name}", drive_id=name, path_on_host=name)

    async def boot(self, cell: Cell, disk_from: Capture | None) -> None:
        machine, call = cell.shape.machine, self._apis[cell.name].call
        disk = disk_from.files["disk"] if disk_from else await self._blank_disk(cell)
        kernel, initramfs = await self._storage.provide(
            cell.holder, plain=map(cell.shape.part, ("vmlinux", "initramfs"))
        )
        await self._attach(cell, disk, {"vmlinux": kernel, "initramfs": initramfs})
        await call(
            "PUT",
            "/machine-config",
            vcpu_count=machine.cpu_count,
            mem_size_mib=machine.memory_mib,
            track_dirty_pages=True,
        )
        max_processes = min(self._config.max_processes, machine.memory_mib)
        arguments = f"{_KERNEL_ARGUMENTS} AENV_RUNTIME=firecracker AENV_PIDS_MAX={max_processes}"
        await call("PUT", "/boot-source", kernel_image_path="vmlinux", initrd_path="initramfs", boot_args=arguments)
        for name in (*_DRIVES, *map(_slot_drive, range(cell.shape.mount_slots))):
            await call(
                "PUT",
                f"/drives/{name}",
                drive_id=name,
                path_on_host=name if name in (*_DRIVES, *_mounted(cell)) else _VACANT,
                is_root_device=False,
                is_read_only=name != "disk",
                io_engine="Async" if self._config.io_uring else "Sync",
            )
        await call("PUT", "/network-interfaces/eth0", iface_id="eth0", host_dev_name=GUEST_LINK, guest_mac=GUEST_MAC)
        await balloon.install(self._apis[cell.name], free_page_reporting=self._config.free_page_reporting)
        await call("PUT", "/actions", action_type="InstanceStart")
        cell.record.memory = Stack(machine.memory_mib * MIB)
        up = cell.guest.wait_until_up()
        await (Deadline(cell, self._config.timeout_scale).wait(up) if disk_from else up)
        await self._limit_disk(cell)

    async def restore(self, cell: Cell, capture: Capture) -> None:
        self._preloader.begin(capture.files["memory"])
        # Firecracker maps the memory file privately, so all who restore one capture share its unchanged pages.
        memory, state = await self._storage.provide(
            cell.holder, opened=[capture.files["memory"]], plain=[capture.files["state"]]
        )
        await self._attach(cell, capture.files["disk"], {"memory": memory, "state": state})
        await self._apis[cell.name].load_snapshot()
        cell.record.memory = capture.files["memory"]
        await self._limit_disk(cell)
        await self._compactor.notice(cell.name, cell.record.memory)

    async def capture(self, cell: Cell, holder: str, *, memory: bool, stop: bool) -> dict[str, Stack]:
        # The limit would hold up the sync, and a snapshot would take it along to nodes that have none.
        await self._limit_disk(cell, lifted=True)
        if memory:
            require_free_space(cell.folder, cell.cgroup.held_bytes())
        else:
            await self._sync(cell)
        await self._apis[cell.name].pause()
        try:
            below = await self._snapshot(cell) if memory else None
            # Seal the disk after the snapshot, which waits for the writes that were under way.
            files = {"disk": await self._storage.seal_disk(cell.holder)}
            if not stop:
                await self.carry_on(cell)
            if memory:
                files["state"] = await self._storage.add_layer(_take_from_jail(cell, "new-state"), None, holder)
                files["memory"] = await self._add_memory(cell, below)
            return files
        except BaseException:
            for folder in (_jail(cell), cell.folder):
                for name in ("new-state", "new-memory"):
                    (folder / name).unlink(missing_ok=True)
            raise

    def files_alone(self, capture: Capture) -> dict[str, Stack]:
        """The disk lacks what the guest had yet to write to it."""
        return {}

    def expect_restore(self, capture: Capture) -> None:
        # The delay lets the pause's own answer leave first.
        self._preloader.begin(capture.files["memory"], 0.02 * self._config.timeout_scale)

    async def carry_on(self, cell: Cell) -> None:
        await self._apis[cell.name].call("PATCH", "/vm", state="Resumed")
        await self._limit_disk(cell)

    async def repair(self, cell: Cell) -> None:
        if console.shows_a_halt(cell):
            await cell.cgroup.kill()
        else:
            console.interrupt_init(cell)

    def watch_memory(self, cell: Cell) -> None:
        """The guest's kernel has its own out-of-memory killer."""

    def ending(self, cell: Cell) -> Ending:
        # Firecracker exits with 0 when its guest resets the machine. An adopted process's status cannot be read.
        process = self._children.get(cell.name)
        reset = process.poll() == 0 if process else console.shows_an_end(cell)
        return Ending(by_guest=reset or console.shows_a_halt(cell), out_of_memory=cell.cgroup.ran_out_of_memory())

    async def adopt(self, cell: Cell) -> None:
        self._apis[cell.name] = FirecrackerApi(cell, self._config.timeout_scale)
        await self.carry_on(cell)
        await balloon.deflate(self._apis[cell.name])

    async def reclaim(self, cell: Cell) -> None:
        await balloon.squeeze(self._apis[cell.name], cell, self._config.timeout_scale)
        await self._storage.flush_disk(cell.holder)
        await asyncio.to_thread(paging.drop_cache, f"/proc/{cell.record.pid}/root/disk")
        if host_memory().swap_free_mib:
            await paging.page_out(cell.record.pid)

    async def bare(self, cell: Cell, capture: Capture) -> Bare:
        stacks = {**capture.files, **_mounted(cell), "root": capture.root, "tools": capture.parts["tools.erofs"]}
        _make_vacant(cell)
        for name, stack in {**stacks, "firecracker": capture.parts["firecracker"]}.items():
            file = await self._storage.plain(stack, cell.holder)
            if name == "disk":
                await run(["cp", "--sparse=always", file, cell.folder / name])
            else:
                (cell.folder / name).symlink_to(file)

        async def restore() -> None:
            argv = ["nsenter", f"--net={cell.slot.router.path}", "./firecracker", "--api-sock", "api.sock"]
            await self._run(cell, argv, cell.folder / "api.sock", syncing=True)
            self._apis[cell.name] = FirecrackerApi(cell, self._config.timeout_scale)
            await self._apis[cell.name].load_snapshot()

        async def snapshot() -> None:
            await self._apis[cell.name].pause()
            await self._apis[cell.name].create_snapshot(whole=False)
            await self.carry_on(cell)

        return Bare(restore, snapshot)

    async def release(self, cell: Cell) -> None:
        self._images.pop(cell.name, None)
        if api := self._apis.pop(cell.name, None):
            await api.close()
        if (process := self._children.pop(cell.name, None)) and process.poll() is None:
            async with in_time("Firecracker's end", COMMAND_TIMEOUT_S):
                await exited(process.pid)
            process.wait()
        await self._compactor.forget(cell.name)

    async def close(self) -> None:
        await self._preloader.close()

    async def written_bytes(self, cells: Sequence[Cell]) -> dict[Cell, int]:
        written = await self._storage.written_bytes(cell.holder for cell in cells)
        return {cell: written[cell.holder] for cell in cells if cell.holder in written}

    def memory_to_restore_mib(self, capture: Capture) -> int:
        # Pages are loaded only when the guest touches them.
        return 0

    async def _limit_disk(self, cell: Cell, *, lifted: bool = False) -> None:
        if mib_s := tightest(self._config.max_disk_mib_s, cell.record.disk_mib_s):
            await self._apis[cell.name].limit_drive("disk", 0 if lifted else mib_s * MIB)

    async def _sync(self, cell: Cell) -> None:
        scale = self._config.timeout_scale
        deadline = Deadline(cell, scale)

        async def by_daemon_or_init() -> None:
            with suppress(Refused, TimeoutError):
                async with asyncio.timeout(_DAEMON_ALLOWANCE_S * scale):
                    return await cell.guest.sync()
            # The daemon may only be slow, and the first release's init does not answer.
            ways = [
                asyncio.create_task(cell.guest.sync()),
                asyncio.create_task(console.sync_through_init(cell, deadline, scale)),
            ]
            try:
                for way in asyncio.as_completed(ways):
                    with suppress(Refused):
                        return await way
            finally:
                for task in ways:
                    task.cancel()

        await deadline.wait(by_daemon_or_init())

    async def _run(self, cell: Cell, argv: list[str], api_socket: Path, *, syncing: bool) -> None:
        def start() -> subprocess.Popen[bytes]:
            if not syncing:
                linux.skip_call("fsync")
            with cell.console.open("ab") as log, console.open_keyboard(cell) as keyboard:
                return subprocess.Popen(
                    cell.cgroup.wrap(argv),
                    stdin=keyboard,
                    stdout=log,
                    stderr=log,
                    env={},
                    cwd=cell.folder,
                    start_new_session=True,
                )

        process = self._children[cell.name] = await linux.in_own_thread(start)
        cell.record.pid = process.pid
        async with in_time("Firecracker's start", COMMAND_TIMEOUT_S * self._config.timeout_scale):
            while not is_listening(api_socket):
                if process.poll() is not None:
                    raise CommandFailed(f"Firecracker did not start: {cell.console_tail()}")
                await asyncio.sleep(0.001 * self._config.timeout_scale)

    async def _snapshot(self, cell: Cell) -> Stack | None:
        """Write the stopped guest's state into its jail, and return the memory that the new pages are based on."""
        # A snapshot forgets which pages were dirty. If it is then lost, only a full one can follow.
        below, cell.record.memory = cell.record.memory, None
        try:
            cell.save()
        except OSError:
            cell.record.memory = below
            raise
        (_jail(cell) / "new-memory").unlink(missing_ok=True)
        await self._apis[cell.name].create_snapshot(whole=below is None)
        return below

    async def _add_memory(self, cell: Cell, below: Stack | None) -> Stack:
        shorter = below and await self._compactor.shorten(below)
        memory = await self._storage.add_layer(_take_from_jail(cell, "new-memory"), shorter, cell.holder)
        cell.record.memory = memory
        cell.save()
        if shorter != below:
            await self._storage.hold(cell.holder, [*cell.stacks(), memory], upload=False)
        await self._compactor.notice(cell.name, memory)
        return memory

    async def _blank_disk(self, cell: Cell) -> Stack:
        path = cell.folder / "blank"
        with path.open("wb") as file:
            file.truncate(cell.shape.machine.disk_mib * MIB)
        # A hole reads as zeros, so nothing needs clearing.
        options = "lazy_itable_init=1,lazy_journal_init=1,nodiscard"
        await run(
            ["mkfs.ext4", "-q", "-b", "4096", "-m", "0", "-O", "sparse_super2,^resize_inode", "-E", options, path]
        )
        return await self._storage.add_layer(path, None, cell.holder)

    async def _attach(self, cell: Cell, disk: Stack, others: dict[str, Path]) -> None:
        """Show the guest's files in the jail, under the names that every snapshot knows them by."""
        files = {**self._images[cell.name], "disk": await self._storage.create_disk(disk, cell.holder), **others}
        await _show_in_jail(cell, files)


def _slot_drive(slot: int) -> str:
    return f"mount{slot}"


def _mounted(cell: Cell) -> dict[str, Stack]:
    """The images of its mounts, by the name of their drives and files."""
    return {_slot_drive(slot): mount.image for slot, mount in enumerate(cell.record.mounts)}


def _make_vacant(cell: Cell) -> Path:
    path = cell.folder / _VACANT
    path.touch()
    path.chmod(0o444)
    return path


async def _show_in_jail(cell: Cell, files: dict[str, Path]) -> None:
    await linux.in_own_thread(lambda: linux.bind_into(cell.record.pid, {f"/{name}": files[name] for name in files}))


def _jail(cell: Cell) -> Path:
    return cell.folder / "jail" / "firecracker.bin" / cell.name / "root"


def _take_from_jail(cell: Cell, name: str) -> Path:
    path = (_jail(cell) / name).rename(cell.folder / name)
    if not stat.S_ISREG(path.lstat().st_mode):
        raise Refused(Cause.FAILED, "Firecracker wrote something other than a file.")
    shutil.chown(path, 0, 0)
    return path
