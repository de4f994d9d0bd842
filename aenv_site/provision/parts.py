"""The folder of runtime files that a host agent is given as AENV_PARTS_DIR."""

import os
import shutil
from pathlib import Path

from aenv_common.protocol.messages import RuntimeName
from aenv_site.provision import Report, cache, settings
from aenv_site.provision.recipes import firecracker, kernel, kernel_tools, runsc, tools


def ensure_parts(runtime: RuntimeName, report: Report, *, emulate: bool = False) -> Path:
    if runtime == RuntimeName.GVISOR:
        files = {"runsc": runsc.ensure_binary(report), "tools.erofs": tools.ensure_tools(report)}
    else:
        files = {
            **firecracker.ensure_binaries(report, emulate=emulate),
            "vmlinux": settings.own_kernel() or kernel.ensure_kernel(report).vmlinux,
            "initramfs": kernel.ensure_guest_initramfs(report),
            "tools.erofs": tools.ensure_tools(report, kernel_tools.ensure_additions(report)),
        }

    def build(output: Path, _: Path) -> None:
        for name, path in files.items():
            # A link costs nothing, but the operator's own file might be changed under a running node.
            (os.link if _is_cached(path) else shutil.copy)(path, output / name)

    # The path of a cached file already names its content.
    recipe = [str(path.relative_to(cache.folder())) if _is_cached(path) else path for path in files.values()]
    return cache.ensure(f"parts-{runtime}", recipe, build)


def _is_cached(path: Path) -> bool:
    return path.is_relative_to(cache.folder())
