"""What a microVM's tools layer has beyond gVisor's: nft, and the kernel's modules with a modprobe for them."""

import shutil
from pathlib import Path

from aenv_site.provision import Report, cache, debian, elf, settings
from aenv_site.provision.commands import run
from aenv_site.provision.recipes import kernel, tools

# kmod takes its role from its name. It is kept from the image's settings, which are meant for another kernel.
KMOD = "libexec/modprobe"
MODPROBE = f'#!{tools.MOUNT}/bin/busybox sh\nexec {tools.MOUNT}/{KMOD} -d {tools.MOUNT} -C /dev/null "$@"\n'
# Folders of drivers for hardware that no microVM has.
NO_SUCH_HARDWARE = ("ata", "ethernet", "hv", "hyperv", "infiniband", "kvm", "nvme", "scsi", "target", "vfio", "xen")


def ensure_additions(report: Report) -> list[Path]:
    """Trees for `tools.ensure_tools`. Debian's modules fit only Debian's kernel."""
    programs = _ensure_programs(report)
    return [programs] if settings.own_kernel() else [programs, _ensure_modules(programs, report)]


def _ensure_programs(report: Report) -> Path:
    interpreter = tools.ensure_interpreter(report)

    def build(tree: Path, unpacked: Path) -> None:
        debian.unpack(("kmod", "nftables"), unpacked, report)
        for folder in ("bin", "lib", "libexec"):
            (tree / folder).mkdir()
        programs = {tree / "bin/nft": "usr/sbin/nft", tree / KMOD: "usr/bin/kmod"}
        for program, source in programs.items():
            shutil.copy(unpacked / source, program)
        libraries = unpacked / debian.LIBRARY_DIR
        for name in tools.needed_libraries(programs, libraries):
            if not (interpreter / "lib" / name).exists():
                shutil.copy(libraries / name, tree / "lib" / name)
        for program in programs:
            tools.relocate(program)

    return cache.ensure("kernel-programs", [interpreter.name, Path(__file__), Path(elf.__file__)], build)


def _ensure_modules(programs: Path, report: Report) -> Path:
    interpreter, linux = tools.ensure_interpreter(report), kernel.ensure_kernel(report)

    def build(tree: Path, _: Path) -> None:
        release = linux.modules.name
        modules = tree / "lib/modules" / release
        shutil.copytree(linux.modules, modules, ignore=shutil.ignore_patterns(*NO_SUCH_HARDWARE))
        loader: list[str | Path] = [interpreter / tools.LOADER, "--library-path", f"{interpreter}/lib:{programs}/lib"]
        depmod: list[str | Path] = ["--argv0", "depmod", programs / KMOD, "-C", "/dev/null", "-b", tree, release]
        run([*loader, *depmod], purpose="index the kernel's modules")
        (tree / "bin").mkdir()
        (tree / "bin/modprobe").write_text(MODPROBE)
        (tree / "bin/modprobe").chmod(0o755)
        # initramfs.sh lays this below the image. As links, the modules add little to a walk of the guest's files.
        links = tree / "underlay/usr/lib/modules" / release
        links.mkdir(parents=True)
        for path in modules.iterdir():
            (links / path.name).symlink_to(tools.MOUNT / path.relative_to(tree))

    return cache.ensure("kernel-modules", [programs.name, linux.folder.name], build)
