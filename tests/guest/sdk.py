"""What the contract tests of the guest daemon share."""

import json
import struct

from e2b import CommandExitException

MIB = 1 << 20


def run(sandbox, command, **options):
    """The command's result, whatever its exit code."""
    try:
        return sandbox.commands.run(command, **{"timeout": 0, **options})
    except CommandExitException as failure:
        return failure


def output(sandbox, command, **options):
    return sandbox.commands.run(command, **{"timeout": 0, **options}).stdout.strip()


def alive(sandbox, pids):
    """Those of the pids that are neither gone nor zombies."""
    rows = run(sandbox, f"ps -o pid=,stat= -p {','.join(map(str, pids))}").stdout.splitlines()
    return [int(pid) for pid, state in map(str.split, rows) if not state.startswith("Z")]


def daemon_pid(sandbox):
    return int(output(sandbox, "echo $PPID"))


def daemon_memory_bytes(sandbox):
    return int(output(sandbox, "awk '/^VmRSS/ {print $2}' /proc/$PPID/status")) << 10


def frame(message):
    payload = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(payload)) + payload


def open_stream(envd, method, body, **headers):
    return envd.stream("POST", method, content=body, headers={"Content-Type": "application/connect+json", **headers})


def messages(response):
    data = b""
    for chunk in response.iter_bytes():
        data += chunk
        while len(data) >= 5 and len(data) >= (end := 5 + int.from_bytes(data[1:5])):
            yield json.loads(data[5:end])
            data = data[end:]
