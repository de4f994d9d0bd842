"""gVisor: a kernel in user space, for hosts without hardware virtualisation. Each capture is a full copy."""

import asyncio
import json
import os
import random
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from aenv_common.protocol.messages import Capture, RuntimeName, Stack
from aenv_common.store.space import require_free_space
from hostagent.config import Config
from hostagent.host import linux
from hostagent.host.commands import COMMAND_TIMEOUT_S, CommandFailed, exited, in_time, run
from hostagent.host.facts import host_memory
from hostagent.runtimes.base import MIB, Bare, Cell, Ending, memory_limit_mib
from hostagent.runtimes.deadline import Overloaded, wait_for_runtime
from hostagent.runtimes.dozing import Dozer
from hostagent.runtimes.gvisor import files, saved
from hostagent.runtimes.gvisor.control import Control
from hostagent.runtimes.gvisor.disk_limit import DiskLimit
from hostagent.runtimes.gvisor.images import MountedImages
from hostagent.runtimes.gvisor.memory import MemoryGuard
from hostagent.runtimes.gvisor.releases import KNOWN_VERSIONS
from hostagent.storage.client import Storage

_MOUNT_POINTS = (".aenv", "dev", "disk", "lower", "merged", "proc", "sys", "tmp")
# These are rights inside the sandbox, whose root is as free as on a machine of its own.
_CAPABILITY_NAMES = (
    "AUDIT_WRITE CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL MKNOD NET_ADMIN "
    "NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_ADMIN SYS_CHROOT SYS_NICE SYS_PTRACE SYS_RESOURCE"
)
_CAPABILITIES = [f"CAP_{name}" for name in _CAPABILITY_NAMES.split()]
# Each guest process is a host process too, and counts against the sandbox's memory.
_MIB_PER_PROCESS = 2


class Gvisor:
    name = RuntimeName.GVISOR
    part_names: tuple[str, ...] = ("runsc", "tools.erofs")
    overhead_mib = 96
    # Until it dozes, its kernel wakes every fraction of a millisecond to tune itself.
    idle_cpu_cores = 0.05
    may_fail_to_restore = True

    def __init__(self, config: Config, storage: Storage, images: MountedImages, disk_limit: DiskLimit) -> None:
        self._config = config
        self._storage = storage
        self._images = images
        self._disk_limit = disk_limit
        self._versions: dict[Stack, str] = {}
        self._last_traffic: dict[str, tuple[int, int]] = {}
        self._guards: dict[str, MemoryGuard] = {}
        self._controls: dict[str, Control] = {}
        # Generous, because gVisor dies when the host refuses it a thread. The guest's own limit is set inside.
        self.max_host_tasks = 4 * config.max_processes + 1024

    async def spawn(self, cell: Cell) -> int:
        await self._lay_out(cell)
        pid = await self._create(cell)
        cell.dozer = Dozer(pid, cell.cgroup)
        self._guard_memory(cell, pid)
        return pid

    async def attach_mounts(self, cell: Cell, *, running: bool) -> None:
        await _show(cell, {str(slot): folder for slot, folder in enumerate(await self._acquire_mounts(cell))})

    async def boot(self, cell: Cell, disk_from: Capture | None) -> None:
        if disk_from:
            await self._attach_saved(cell, disk_from)
        await _run_with_own_mounts(cell, self._command(cell, "start"), _hide_network_settings)
        self._controls[cell.name].attach()
        await cell.guest.wait_until_up()
        if disk_from:
            await self._load(cell, disk_from)
        self._disk_limit.apply(cell.cgroup, cell.record.disk_mib_s)

    async def restore(self, cell: Cell, capture: Capture) -> None:
        await self._attach_saved(cell, capture)
        await self._load(cell, capture)
        self._disk_limit.apply(cell.cgroup, cell.record.disk_mib_s)

    async def capture(self, cell: Cell, holder: str, *, memory: bool, stop: bool) -> dict[str, Stack]:
        cell.rouse()
        folder = cell.folder / "capture"
        folder.mkdir()
        try:
            self._disk_limit.lift(cell.cgroup, cell.record.disk_mib_s)
            if memory:
                directly = await self._is_known_release(cell)
                # A checkpoint resets the guest's connections without always telling the other end.
                async with cell.guest.parked(), self._guards[cell.name].saving_or_loading():
                    await self._checkpoint(cell, folder, directly=directly)
            else:
                control, runsc_exec = self._controls[cell.name], self._command(cell, "exec")[:-1]
                async with self._guards[cell.name].headroom():
                    await files.export(cell, control, folder / saved.CHANGES, runsc_exec, self._config.timeout_scale)
            if not stop:
                await self.carry_on(cell)
            if not memory:
                _, root = await self._acquire_images(cell)
                await saved.share(cell, folder, [*reversed(await self._acquire_saved(cell)), root])
            # A capture holds everything, most of which the one before it held too.
            earlier = cell.inherited.difference(*(stack.layers for stack in cell.stacks()))
            paths = sorted(folder.iterdir())
            added = {path.name: await self._storage.add_layer(path, None, holder, earlier) for path in paths}
            return saved.named(cell.record.saved) | added
        finally:
            await asyncio.to_thread(shutil.rmtree, folder)

    def files_alone(self, capture: Capture) -> dict[str, Stack]:
        return saved.files_alone(capture)

    def expect_restore(self, capture: Capture) -> None:
        """Nothing to do: the capture's files have just been written, so they are in the page cache."""

    async def carry_on(self, cell: Cell) -> None:
        """A checkpoint leaves the guest running, but without its limit on the disk."""
        self._disk_limit.apply(cell.cgroup, cell.record.disk_mib_s)

    async def repair(self, cell: Cell) -> None:
        cell.rouse()
        # The cell may have been released meanwhile.
        with suppress(CommandFailed, Overloaded, KeyError):
            # Unlike Linux, gVisor lets a guest stop its init.
            for number in (signal.SIGCONT, signal.SIGINT):
                await self._controls[cell.name].send_signal(number, 1)

    def watch_memory(self, cell: Cell) -> None:
        self._guards[cell.name].look_closely()

    def ending(self, cell: Cell) -> Ending:
        if cell.cgroup.passed_own_limit() or self._guards[cell.name].was_just_at_its_limit():
            return Ending(by_guest=True, out_of_memory=True)
        # To the kernel, an init whose host process was killed has merely exited.
        host_ran_out = cell.cgroup.ran_out_of_memory()
        init_exited = self._controls[cell.name].init_has_exited()
        return Ending(by_guest=init_exited and not host_ran_out, out_of_memory=host_ran_out)

    async def adopt(self, cell: Cell) -> None:
        cell.dozer = Dozer(cell.record.pid, cell.cgroup, dozing=True)
        cell.rouse()
        self._guard_memory(cell, cell.record.pid)
        control = self._controls[cell.name]
        async with self._guards[cell.name].saving_or_loading():
            control.attach()
            await control.resume_if_left_paused()
        await files.carry_on(cell, control)
        await self.carry_on(cell)
        # The guest may still hold connections that the previous host agent opened.
        self._last_traffic[cell.name] = (-1, -1)
        await self._acquire_images(cell)
        await self._acquire_mounts(cell)
        await self._acquire_saved(cell)
        shutil.rmtree(cell.folder / "capture", ignore_errors=True)

    async def reclaim(self, cell: Cell) -> None:
        # gVisor returns freed pages by itself. The rest can leave memory only for swap.
        if host_memory().swap_free_mib:
            await asyncio.to_thread(cell.cgroup.reclaim)

    async def bare(self, cell: Cell, capture: Capture) -> Bare:
        await self._lay_out(cell)
        await self._link(capture, cell.folder, cell.holder)
        await self._acquire_mounts(cell)
        (cell.folder / "capture").mkdir()

        async def restore() -> None:
            cell.record.pid = await self._create(cell)
            if capture.mounts:
                await self.attach_mounts(cell, running=False)
            await self._attach_saved(cell, capture)
            await wait_for_runtime(
                cell, self._config.timeout_scale, "a restore", self._restore(cell, cell.folder), moves_memory=True
            )

        return Bare(restore, lambda: self._checkpoint(cell, cell.folder / "capture", directly=False))

    async def release(self, cell: Cell) -> None:
        self._last_traffic.pop(cell.name, None)
        if guard := self._guards.pop(cell.name, None):
            await guard.close()
        if control := self._controls.pop(cell.name, None):
            await control.close()
        await self._images.release(cell.name)

    async def close(self) -> None:
        await self._images.stop_lingering()

    async def written_bytes(self, cells: Sequence[Cell]) -> dict[Cell, int]:
        written = {}
        for cell in cells:
            with suppress(FileNotFoundError):
                written[cell] = _written_bytes(cell)
        return written

    def memory_to_restore_mib(self, capture: Capture) -> int:
        size_bytes = sum(stack.size for stack in saved.files_to_load(capture).values())
        return min(capture.machine.memory_mib, size_bytes // MIB)

    def _guard_memory(self, cell: Cell, kernel_pid: int) -> None:
        cell.kernel_pid = kernel_pid
        control = self._controls[cell.name] = Control(cell, self._config.timeout_scale)
        self._guards[cell.name] = MemoryGuard(
            cell,
            control,
            usual_bytes=memory_limit_mib(cell.shape.machine, self.overhead_mib) * MIB,
            max_processes=self._max_processes(cell),
            host_reserve_mib=self._config.memory_reserve_mib,
        )

    def _max_processes(self, cell: Cell) -> int:
        return min(self._config.max_processes, cell.shape.machine.memory_mib // _MIB_PER_PROCESS)

    async def _lay_out(self, cell: Cell) -> None:
        (cell.folder / "runsc").symlink_to(await self._storage.plain(cell.shape.part("runsc"), cell.holder))
        tools, root = await self._acquire_images(cell)
        for name in _MOUNT_POINTS:
            (cell.run_folder / "root" / name).mkdir(parents=True)
        (cell.run_folder / "proc").mkdir()
        if cell.shape.mount_slots:
            (cell.run_folder / "root" / "layers").mkdir()
            (cell.run_folder / "layers").mkdir()
        (cell.folder / "disk").mkdir()
        (cell.run_folder / "config.json").write_text(json.dumps(self._spec(cell, tools, root)))
        (cell.run_folder / "meminfo").write_text(f"MemTotal: {cell.shape.machine.memory_mib << 10} kB\n")

    async def _create(self, cell: Cell) -> int:
        cpus = os.sched_getaffinity(0)

        def prepare() -> None:
            # gVisor passes a guest's reservation on to the host, where one call could take the node's whole disk.
            # Its own count of the guest's space is not affected. Other modes of the call free space.
            linux.skip_call("fallocate", if_second_argument=0)
            # runsc shows a guest as much memory and as many CPUs as it sees itself when it starts.
            # It can mount its own /proc only while an uncovered one exists.
            linux.mount("proc", cell.run_folder / "proc", "proc")
            linux.mount(cell.run_folder / "meminfo", "/proc/meminfo", flags=linux.MS_BIND)
            os.sched_setaffinity(0, random.sample(sorted(cpus), min(len(cpus), cell.shape.machine.cpu_count)))

        pid_file = cell.run_folder / "pid"
        create = self._command(cell, "create", f"--bundle={cell.run_folder}", f"--pid-file={pid_file}")
        async with in_time("gVisor's start", COMMAND_TIMEOUT_S * self._config.timeout_scale):
            await _run_with_own_mounts(cell, cell.cgroup.wrap(create), prepare)
        if cell.shape.machine.cpu_count < len(cpus):
            for thread in cell.cgroup.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread, cpus)
        return int(pid_file.read_text())

    async def _restore(self, cell: Cell, folder: Path) -> None:
        restore = self._command(cell, "restore", "--detach", f"--image-path={folder}")
        await _run_with_own_mounts(cell, restore, _hide_network_settings)

    async def _link(self, capture: Capture, folder: Path, holder: str) -> None:
        stacks = saved.files_to_load(capture)
        for name, path in zip(stacks, await self._storage.provide(holder, plain=stacks.values()), strict=True):
            (folder / Path(name).name).symlink_to(path)

    async def _is_known_release(self, cell: Cell) -> bool:
        if (runsc := cell.shape.part("runsc")) not in self._versions:
            self._versions[runsc] = (await run([cell.folder / "runsc", "--version"])).partition("\n")[0]
        return self._versions[runsc] in KNOWN_VERSIONS

    async def _checkpoint(self, cell: Cell, folder: Path, *, directly: bool) -> None:
        require_free_space(folder, cell.cgroup.held_bytes() + _written_bytes(cell))
        # Even a pause leaves the guest running, so that a failed write loses nothing.
        command = self._command(cell, "checkpoint", "--compression=none", "--leave-running", f"--image-path={folder}")
        try:
            if directly:
                await self._controls[cell.name].checkpoint(folder, connected=self._has_had_traffic(cell))
            else:
                saving = _run_with_own_mounts(cell, command, lambda: None)
                await wait_for_runtime(cell, self._config.timeout_scale, "a checkpoint", saving, moves_memory=True)
        except CommandFailed:
            # Another sandbox may have filled the disk meanwhile, which runsc reports as a crash of its own.
            require_free_space(folder, 4 * MIB)
            raise

    def _has_had_traffic(self, cell: Cell) -> bool:
        """Whether the guest's own programs have had traffic with the outside since the last call."""
        before = self._last_traffic.get(cell.name, (0, 0))
        self._last_traffic[cell.name] = cell.slot.traffic_bytes()[1], cell.guest.service_calls
        return self._last_traffic[cell.name] != before

    async def _load(self, cell: Cell, capture: Capture) -> None:
        """Copy a capture into the guest, which needs its files no longer after that."""
        folder, holder = cell.folder / "source", f"{cell.holder}-source"
        folder.mkdir()
        try:
            await self._link(capture, folder, holder)
            if capture.has_memory:
                async with self._guards[cell.name].saving_or_loading():
                    await self._restore(cell, folder)
                    self._controls[cell.name].attach()
            else:
                async with self._guards[cell.name].headroom():
                    await files.apply(cell, folder / saved.CHANGES, self._config.timeout_scale)
        finally:
            shutil.rmtree(folder)
            await self._storage.release(holder)

    async def _acquire_images(self, cell: Cell) -> tuple[Path, Path]:
        tools = await self._images.acquire(cell.shape.part("tools.erofs"), cell.name)
        return tools, await self._images.acquire(cell.shape.root, cell.name)

    async def _acquire_mounts(self, cell: Cell) -> list[Path]:
        return [await self._images.acquire(mount.image, cell.name, linger=True) for mount in cell.record.mounts]

    async def _acquire_saved(self, cell: Cell) -> list[Path]:
        return [await self._images.acquire(layer, cell.name, linger=True) for layer in cell.record.saved]

    async def _attach_saved(self, cell: Cell, capture: Capture) -> None:
        """Init looks for these folders as it boots."""
        if layers := saved.layers_of(capture):
            cell.record.saved = layers
            await self._storage.hold(cell.holder, cell.stacks(), upload=False)
            await _show(cell, {f"saved-{n}": folder for n, folder in enumerate(await self._acquire_saved(cell))})

    def _command(self, cell: Cell, *arguments: str) -> list[str]:
        return [
            str(cell.folder / "runsc"),
            f"--root={cell.run_folder}",
            "--ignore-cgroups",
            "--overlay2=none",
            "--file-access-mounts=exclusive",
            "--net-disconnect-ok",
            "--net-raw",
            *arguments,
            cell.name,
        ]

    def _spec(self, cell: Cell, tools: Path, root: Path) -> dict[str, object]:
        machine = cell.shape.machine
        disk, disk_options = str(cell.folder / "disk"), ["rw", f"size={machine.disk_mib}m"]
        layers = {
            "destination": "/layers",
            "type": "bind",
            "source": str(cell.run_folder / "layers"),
            "options": ["ro"],
        }
        return {
            "ociVersion": "1.0.2",
            "hostname": "sandbox",
            "root": {"path": str(cell.run_folder / "root"), "readonly": True},
            "process": {
                "args": ["/.aenv/bin/busybox", "sh", "/.aenv/init"],
                "cwd": "/",
                "env": ["AENV_RUNTIME=gvisor", f"AENV_PIDS_MAX={self._max_processes(cell)}"],
                "user": {"uid": 0, "gid": 0},
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
                "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 65536, "hard": 65536}],
            },
            "mounts": [
                {"destination": "/.aenv", "type": "bind", "source": str(tools), "options": ["ro"]},
                {"destination": "/lower", "type": "bind", "source": str(root), "options": ["ro"]},
                {"destination": "/disk", "type": "bind", "source": disk, "options": disk_options},
                {
                    "destination": "/dev/shm",
                    "type": "tmpfs",
                    "options": [f"size={machine.memory_mib // 2}m", "mode=1777"],
                },
                # A restore must have the mounts of the boot, and no others.
                *([layers] if cell.shape.mount_slots else []),
            ],
            # This turns /disk into gVisor's own file system, with a size limit, kept in one file on the host's disk.
            "annotations": {
                "dev.gvisor.spec.mount.disk.source": disk,
                "dev.gvisor.spec.mount.disk.type": "tmpfs",
                "dev.gvisor.spec.mount.disk.share": "container",
                "dev.gvisor.spec.mount.disk.options": ",".join(disk_options),
            },
            "linux": {
                "namespaces": [
                    *({"type": kind} for kind in ("pid", "ipc", "uts", "mount")),
                    {"type": "network", "path": str(cell.slot.guest_namespace)},
                ]
            },
        }


def _written_bytes(cell: Cell) -> int:
    return sum(file.stat().st_blocks * 512 for file in (cell.folder / "disk").iterdir())


async def _show(cell: Cell, folders: dict[str, Path]) -> None:
    """Shows the host's folders under these names in the /layers of the guest's init.

    The gofer is the process through which gVisor reaches the host's files. Its root is /root.
    """
    for name in folders:
        (cell.run_folder / "layers" / name).mkdir()
    (state,) = cell.run_folder.glob("*.state")
    gofer_pid = json.loads(state.read_bytes())["goferPid"]
    places = {f"/root/layers/{name}": folder for name, folder in folders.items()}
    await linux.in_own_thread(lambda: linux.bind_into(gofer_pid, places))


def _hide_network_settings() -> None:
    """runsc infers the host's network from a file in /proc/sys/net, which recent kernels show in every namespace."""
    linux.mount("tmpfs", "/proc/sys/net", "tmpfs")


async def _run_with_own_mounts(cell: Cell, argv: list[str], prepare: Callable[[], None]) -> None:
    """The caller sets the deadline. Cancelling this kills the command."""

    def start() -> subprocess.Popen[bytes]:
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("none", "/", flags=linux.MS_REC | linux.MS_SLAVE)
        prepare()
        with cell.console.open("ab") as log:
            return subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={}, start_new_session=True
            )

    starting = asyncio.create_task(linux.in_own_thread(start))
    try:
        process = await asyncio.shield(starting)
        await exited(process.pid)
    except asyncio.CancelledError:
        process = await starting
        process.kill()
        asyncio.get_running_loop().run_in_executor(None, process.wait)
        raise
    if process.wait():
        raise CommandFailed(f"gVisor failed: {cell.console_tail()}")
