"""The tools layer, at /.aenv in every guest: the daemon, with an interpreter that needs nothing of the image."""

import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from aenv_site.provision import Report, cache, debian, elf, sources, toolchain
from aenv_site.provision.commands import run

MOUNT = "/.aenv"
LOADER = "lib/ld.so"
STDLIB = f"lib/{debian.PYTHON}"
PACKAGES_DIR = "lib/python3/dist-packages"
DEBIAN_PACKAGES = (debian.PYTHON, "python3-h11", "python3-python-multipart", "bash-static", "busybox-static")
PYTHON_PACKAGES = ("h11", "python_multipart")
# glibc loads this by name when a thread exits, so no file lists it as needed.
UNLISTED_LIBRARIES = ("libgcc_s.so.1",)


def ensure_tools(report: Report, additions: Sequence[Path] = ()) -> Path:
    """`additions` are entries of the cache, whose files join the interpreter's."""
    trees = [ensure_interpreter(report), *additions]
    guest = sources.SourceTree(sources.GUEST_DIR, without=sources.BOOT_DIR)
    init = (sources.BOOT_DIR / "init.sh").read_bytes()

    def build(output: Path, scratch: Path) -> None:
        report("Packing the guest tools")
        tree = scratch / "tree"
        for source in trees:
            run(["cp", "--archive", "--link", "--no-target-directory", source, tree], purpose=f"copy {source.name}")
        guest.write(tree / PACKAGES_DIR / "guest")
        sources.precompile(python(tree), tree / PACKAGES_DIR / "guest", seen_as=f"{MOUNT}/{PACKAGES_DIR}/guest")
        bundling = [*python(tree), "-I", "-B", "-c", "import guest.bundle; guest.bundle.write()"]
        run(bundling, purpose="bundle the guest daemon's modules")
        (tree / "init").write_bytes(init)
        (tree / "init").chmod(0o755)
        for mount_point in ("disk", "run"):
            (tree / mount_point).mkdir()
        sources.make_readable(tree)
        toolchain.pack_erofs(tree, output / "tools.erofs", report)

    recipe = [*(source.name for source in trees), init, *guest.recipe(), *toolchain.EROFS_OPTIONS]
    return cache.ensure("microvm-tools" if additions else "tools", recipe, build) / "tools.erofs"


def ensure_interpreter(report: Report) -> Path:
    """All of the layer that comes from Debian. It is cached apart because it is slow to make and seldom changes."""

    def build(tree: Path, unpacked: Path) -> None:
        debian.unpack(DEBIAN_PACKAGES, unpacked, report)
        report("Building the guest's interpreter")
        (tree / "bin").mkdir()
        for name, source in (("aenvd", debian.PYTHON), ("bash", "bash-static"), ("busybox", "busybox")):
            shutil.copy(unpacked / "usr/bin" / source, tree / "bin" / name)
        # sitecustomize.py is a link into /etc, which belongs to the image.
        unwanted = shutil.ignore_patterns("sitecustomize.py", "EXTERNALLY-MANAGED", "test", "_test*", "_xxtest*")
        shutil.copytree(unpacked / "usr" / STDLIB, tree / STDLIB, symlinks=True, ignore=unwanted)
        for name in PYTHON_PACKAGES:
            shutil.copytree(unpacked / "usr" / PACKAGES_DIR / name, tree / PACKAGES_DIR / name, ignore=unwanted)

        _copy_libraries(unpacked / debian.LIBRARY_DIR, tree)
        relocate(tree / "bin/aenvd")
        sources.precompile(python(tree), tree / "lib", seen_as=f"{MOUNT}/lib")

    return cache.ensure("interpreter", [debian.SUITE, Path(__file__), Path(elf.__file__)], build)


def _copy_libraries(libraries: Path, tree: Path) -> None:
    shutil.copy(libraries / debian.LOADER, tree / LOADER)
    (tree / LOADER).write_bytes(elf.ignore_system_settings((tree / LOADER).read_bytes()))
    programs = (tree / "bin/aenvd", *(tree / STDLIB).glob("lib-dynload/*.so"))
    for name in {*UNLISTED_LIBRARIES, *needed_libraries(programs, libraries)}:
        shutil.copy(libraries / name, tree / "lib" / name)


def needed_libraries(programs: Iterable[Path], libraries: Path) -> set[str]:
    names: set[str] = set()
    for path in programs:
        argv: list[str | Path] = [libraries / debian.LOADER, "--library-path", libraries, "--list", path]
        names.update(re.findall(r"^\s(lib\S+) =>", run(argv, purpose=f"list what {path.name} needs"), re.MULTILINE))
    return names


def relocate(program: Path) -> None:
    """Makes it run on the layer's own loader and libraries."""
    program.write_bytes(elf.relocate(program.read_bytes(), loader=f"{MOUNT}/{LOADER}", library_dir=f"{MOUNT}/lib"))


def python(tree: Path) -> list[str]:
    return [str(tree / LOADER), "--library-path", str(tree / "lib"), str(tree / "bin/aenvd")]
