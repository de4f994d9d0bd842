"""Runs a command as root in an emulated host: `python -m aenv_site.emulation.shell NODE_DIR COMMAND`."""

import argparse
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOCKET_NAME = "shell.sock"
# A command's time counts from when it starts, and it waits for a machine that is still booting.
BOOT_ALLOWANCE_S = 120


class NotRunning(Exception):
    pass


@contextmanager
def socket_path(node_dir: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, and a node's folder can be longer."""
    folder = os.open(node_dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET_NAME}"
    finally:
        os.close(folder)


def run(node_dir: Path | str, command: str, timeout_s: float = 60) -> subprocess.CompletedProcess[str]:
    """Runs it in bash with the agent's environment. Only the first 4 MiB of each output stream comes back."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_path(Path(node_dir)) as path:
            connection.connect(path)
            connection.settimeout(timeout_s + BOOT_ALLOWANCE_S)
            connection.sendall(json.dumps({"command": command, "timeout_s": timeout_s}).encode() + b"\n")
            with connection.makefile("rb") as answers:
                answer = answers.readline()
    except OSError as error:
        raise NotRunning(
            f"No emulated host answers in {node_dir}: {error}. Is it running, and are you root?"
        ) from error
    if not answer.endswith(b"\n"):
        raise NotRunning(f"The emulated host in {node_dir} stopped before the command ended.")
    result = json.loads(answer)
    if result["returncode"] is None:
        raise subprocess.TimeoutExpired(command, timeout_s, result["stdout"], result["stderr"])
    return subprocess.CompletedProcess(command, result["returncode"], result["stdout"], result["stderr"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m aenv_site.emulation.shell", description=__doc__)
    parser.add_argument("node_dir", type=Path)
    parser.add_argument("command")
    parser.add_argument("--timeout-s", type=float, default=60)
    arguments = parser.parse_args()
    try:
        result = run(arguments.node_dir, arguments.command, arguments.timeout_s)
    except (NotRunning, subprocess.TimeoutExpired) as error:
        sys.exit(str(error))
    sys.stdout.write(result.stdout)
    sys.stderr.write(result.stderr)
    sys.exit(result.returncode)


if __name__ == "__main__":
    main()
