"""The emulated host's read-only files: QEMU, a kernel, a Debian system, and this version of the host agent."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from aenv_site.provision import Report, cache, debian, sources, toolchain
from aenv_site.provision.commands import run
from aenv_site.provision.recipes import kernel, tools

INSIDE_DIR = Path(__file__).parent / "inside"
QEMU_PACKAGES = ("qemu-system-x86",)
SYSTEM_PACKAGES = (
    *("python3", "python3-aiohttp", "python3-dnspython", "python3-msgspec"),
    *("python3-uvloop", "python3-xxhash", "python3-zstandard"),
    *("e2fsprogs", "iproute2", "kmod", "netbase", "nftables"),
    *("bash", "busybox-static", "coreutils", "dash", "findutils", "grep", "mount", "procps", "sed", "util-linux"),
)
SYSTEM_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/bash\n",
    "etc/group": "root:x:0:\n",
    "etc/hosts": "127.0.0.1 localhost\n",
}
SYSTEM_LINKS = {"etc/mtab": "/proc/self/mounts", "etc/resolv.conf": "/run/resolv.conf"}
MOUNT_POINTS = ("data", "dev", "opt/aenv", "proc", "root", "run", "sys", "tmp")
# Others load on demand. These would not: without udev, nothing asks for them until their device exists.
BOOT_MODULES = ("virtio_blk", "erofs", "virtio_net", "kvm_amd", "loop", "tun")


@dataclass(frozen=True)
class System:
    qemu: Path
    kernel: Path
    initramfs: Path
    root: Path


def prepare(report: Report) -> System:
    def unpack_qemu(tree: Path, _: Path) -> None:
        debian.unpack(QEMU_PACKAGES, tree, report)

    linux = kernel.ensure_kernel(report)
    return System(
        qemu=cache.ensure("qemu", [debian.SUITE, *QEMU_PACKAGES], unpack_qemu),
        kernel=linux.vmlinux,
        initramfs=kernel.ensure_initramfs("emulated-initramfs", INSIDE_DIR / "init.sh", BOOT_MODULES, report),
        root=_ensure_root(linux, report),
    )


def _ensure_root(linux: kernel.Kernel, report: Report) -> Path:
    def build(output: Path, tree: Path) -> None:
        debian.unpack(SYSTEM_PACKAGES, tree, report)
        report("Building the emulated host's system")
        for name in MOUNT_POINTS:
            (tree / name).mkdir(parents=True, exist_ok=True)
        for name, content in SYSTEM_FILES.items():
            (tree / name).write_text(content)
        for name, target in SYSTEM_LINKS.items():
            (tree / name).symlink_to(target)
        shutil.copytree(linux.modules, tree / "usr/lib/modules" / linux.modules.name)
        # What the packages' own scripts would have done. BusyBox fills in the programs that no package brought.
        run(["chroot", tree, "depmod", linux.modules.name], purpose="index the kernel's modules")
        for applet in run([tree / "usr/bin/busybox", "--list"], purpose="list BusyBox's programs").split():
            if not any(
                (tree / folder / applet).is_symlink() or (tree / folder / applet).exists() for folder in ("bin", "sbin")
            ):
                (tree / "bin" / applet).symlink_to("busybox")
        for folder in (f"/usr/lib/{debian.PYTHON}", "/usr/lib/python3/dist-packages"):
            sources.precompile(["chroot", str(tree), "python3"], Path(folder), seen_as=folder)
        sources.make_readable(tree)
        toolchain.pack_erofs(tree, output / "root.erofs", report)

    recipe = [debian.SUITE, linux.folder.name, *SYSTEM_PACKAGES, repr((SYSTEM_FILES, SYSTEM_LINKS, MOUNT_POINTS))]
    return cache.ensure("emulated-root", recipe, build) / "root.erofs"


def ensure_agent_image(parts_dir: Path, report: Report) -> Path:
    """What the machine sees at /opt/aenv. It is a separate image because it changes with every edit."""
    interpreter = tools.ensure_interpreter(report)
    agent = sources.SourceTree(sources.HOSTAGENT_DIR, without=sources.BOOT_DIR)
    common = sources.SourceTree(sources.COMMON_DIR)
    supervisor = (INSIDE_DIR / "supervisor.py").read_bytes()
    parts = sorted(path for path in parts_dir.iterdir() if path.is_file())

    def build(output: Path, tree: Path) -> None:
        report("Packing the host agent for the emulated host")
        agent.write(tree / "hostagent")
        common.write(tree / "aenv_common")
        (tree / "supervisor.py").write_bytes(supervisor)
        sources.precompile(tools.python(interpreter), tree, seen_as="/opt/aenv")
        (tree / "parts").mkdir()
        for part in parts:
            shutil.copy(part, tree / "parts")
        sources.make_readable(tree)
        toolchain.pack_erofs(tree, output / "agent.erofs", report)

    recipe = [*agent.recipe(), *common.recipe(), supervisor, *(part.name for part in parts), *parts]
    return cache.ensure("emulated-agent", recipe, build) / "agent.erofs"
