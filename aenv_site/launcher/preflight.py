"""Checks the host, and gets it what a node needs, before any process is started."""

import os
import resource
from pathlib import Path

from aenv.errors import CommandError
from aenv_common.protocol.messages import RuntimeName
from aenv_site.provision import Report, host, parts
from aenv_site.provision.doctor import checks

# Their numbers in linux/capability.h.
NEEDED_CAPABILITIES = {"CAP_NET_ADMIN": 12, "CAP_SYS_ADMIN": 21}


def check_privilege(command: str) -> None:
    why = f"`aenv {command}` makes namespaces, mounts and firewall rules for its sandboxes"
    if os.geteuid() != 0:
        raise CommandError(f"{why}, which takes root. Run it again with sudo.")
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    effective = int(status["CapEff"], 16)
    if missing := [name for name, bit in NEEDED_CAPABILITIES.items() if not effective >> bit & 1]:
        raise CommandError(f"{why}, and this root lacks {' and '.join(missing)}. In a container, use --privileged.")


def raise_file_limit() -> None:
    """Each open stream holds two descriptors in the gateway, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def choose_runtime(requested: str, emulate: bool, report: Report) -> RuntimeName:
    runtime, why = host.choose_runtime(requested, emulate)
    report(f"Runtime: {runtime}{', emulated' if emulate else ''}, because {why}.")
    return runtime


def provision_node(runtime: RuntimeName, emulate: bool, node_dir: Path, report: Report) -> Path:
    """Returns the folder for AENV_PARTS_DIR."""
    host.ensure_packages(emulate, report)
    faults = [] if emulate else [check for check in checks(runtime, node_dir) if not check.ok]
    if failed := [check for check in faults if check.required]:
        problems = "".join(f"\n  {check.name}: {check.detail}. {check.remedy}" for check in failed)
        raise CommandError(f"This host cannot run sandboxes yet:{problems}")
    for check in faults:
        report(f"Warning. {check.name}: {check.detail}. {check.remedy}")
    return parts.ensure_parts(runtime, report, emulate=emulate)
