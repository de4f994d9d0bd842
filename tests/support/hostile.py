"""What a hostile guest's root does, as commands for `as_root` and `damage`."""

import contextlib

BASH = ("/.aenv/bin/bash", "--noprofile", "--norc", "-c")
BOX = "/.aenv/bin/busybox"
STOP_THE_DAEMON_FOR_GOOD = """python -c "
import ctypes, sys, time
assert ctypes.CDLL(None).ptrace(16, int(sys.argv[1]), 0, 0) == 0  # PTRACE_ATTACH
time.sleep(9999)" $PPID"""
# Leaves a connection open across a veth and a bridge, which gVisor can save but not restore.
CONNECT_AN_INNER_NETWORK = f"""set -e
unshare -n sh -c 'touch /tmp/inner; until ip addr add 192.0.2.2/24 dev inner; do sleep 0.05; done
    ip link set inner up; exec {BOX} nc -l -p 80 -e sleep 9999' &>/dev/null &
until rm /tmp/inner 2>&-; do sleep 0.05; done
ip link add bridge type bridge; ip link add outer type veth peer name inner netns /proc/$!/ns/net
ip link set outer master bridge up; ip link set bridge up; ip addr add 192.0.2.1/24 dev bridge
until command exec 3<>/dev/tcp/192.0.2.2/80; do sleep 0.05; done
sleep 9999 &>/dev/null &"""


def as_root(sandbox, command, timeout=0):
    return sandbox.commands.run(command, user="root", shell=BASH, cwd="/", timeout=timeout).stdout.strip()


def damage(sandbox, command):
    """Returns once it is sure to happen. Its stream may break or hang."""
    options = {"user": "root", "shell": BASH, "background": True, "stdin": True, "timeout": 0}
    job = sandbox.commands.run(f"read; read -t 0.2; {command}", **options)
    # The answer may be among what it breaks.
    with contextlib.suppress(Exception):
        sandbox.commands.send_stdin(job.pid, "\n", request_timeout=20)
