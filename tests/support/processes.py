"""Looks at the host's processes through /proc."""

from contextlib import suppress
from pathlib import Path


def processes_of(instance):
    """The command lines, by pid, of the live processes that name the instance's folder or inherited its name."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            command = (folder / "cmdline").read_bytes()
            if command and bytes(instance.data_dir) in command + (folder / "environ").read_bytes():
                found[int(folder.name)] = command.replace(b"\0", b" ").decode(errors="replace").strip()
    return found


def memory_mib(pid, field):
    """`field` is VmRSS for now, or VmHWM for the peak since `reset_peak`."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def reset_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
