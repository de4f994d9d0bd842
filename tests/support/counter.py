"""A job whose state lives only in its memory, for showing what a capture keeps."""

SOURCE = """
import os, socket
count = 0
with socket.create_server(("127.0.0.1", 7001)) as server:
    while True:
        peer, _ = server.accept()
        with peer:
            count += int(peer.recv(100))
            peer.sendall(f"{os.getpid()} {count}".encode())
"""
_ASK = "until exec 3<>/dev/tcp/127.0.0.1/7001; do sleep 0.1; done 2>/dev/null; echo {} >&3; cat <&3"


def start_counter(sandbox):
    """Returns the job's pid, once it answers."""
    sandbox.files.write("job.py", SOURCE)
    sandbox.commands.run("python job.py", background=True, timeout=0).disconnect()
    return add(sandbox, 0)[0]


def add(sandbox, amount):
    """Returns the job's pid and its new count."""
    pid, count = output(sandbox, _ASK.format(amount)).split()
    return int(pid), int(count)


def output(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=600, **options).stdout.strip()
