"""A set-up of many files is saved so that its forks share them, unless they could tell."""

import asyncio
from dataclasses import replace

import pytest
from e2b_code_interpreter import AsyncSandbox

from aenv.rollouts import Run, run_group, set_up
from aenv.rollouts.saving import sharing
from tests.rollouts.support import ANSWER

pytestmark = pytest.mark.slow

MANY_FILES = "mkdir many; for n in {1..1100}; do echo $n > many/$n; done"
LOOK = "cat many/1100 $KEPT; pwd; test -e /.aenv/disk/upper/home/user/many/1 && echo copied || echo shared"
PYTHON = "python -IS -c"
# None is undone, so each is on top of those before it.
ONLY_IN_MEMORY = (
    "touch /dev/shm/x",
    "mount -t tmpfs none /mnt",
    "hostname other",
    "ip addr add 192.0.2.1/32 dev lo",
    "echo 0 > /proc/sys/net/ipv4/tcp_sack",
    "echo nameserver 127.0.0.1 > /etc/resolv.conf",
    "chmod 700 /",
    "ipcmk -M 4096",
    f"""{PYTHON} 'import ctypes; assert ctypes.CDLL(None).mq_open(b"/q", 66, 0o600, None) > 0'""",
)
IN_THE_WAY = (
    ("sleep 999 &>/dev/null & echo $! > pid", "kill $(cat pid)"),
    (f"""{PYTHON} 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'""", "rm socket"),
    ("mkdir .git; touch .git/HEAD .git/index", "rm -r .git"),
)


@pytest.mark.parametrize(("kept", "how"), [("kept", "shared"), ("/dev/shm/kept", "copied")])
def test_forks_see_the_same_whether_or_not_they_share_the_files(kept, how):
    task = replace(ANSWER, setup=f"{MANY_FILES}; echo here > $KEPT", env={"KEPT": kept})

    async def policy(episode):
        return (await episode.run(f"{LOOK}; echo 42 > answer")).stdout.split()

    async def main():
        async with Run() as run:
            return await run_group(run, task, policy, 1)

    (rollout,) = asyncio.run(main()).rollouts
    assert (rollout.result, rollout.reward) == (["1100", "here", "/home/user", how], 1)


def test_the_probe_notices_what_a_boot_would_lose(gvisor):
    async def main():
        async with Run() as run, set_up(run, replace(ANSWER, setup=MANY_FILES, user="root")) as episode:

            async def after(command, argument=""):
                step = await episode.run(command)
                assert step.ok, step.text
                return tuple(await sharing._state(episode, f"{sharing._PROBE} {argument}"))

            for do, undo in IN_THE_WAY:
                assert not await after(do, "first"), do
                await episode.run(undo)
            states = [await after("true", "first"), *[await after(command) for command in ONLY_IN_MEMORY]]
            interpreter = await AsyncSandbox.connect(episode.sandbox.sandbox_id, **gvisor.sdk_options)
            await interpreter.create_code_context()
            states.append(await after("true"))
            await episode.sandbox.files.watch_dir("/tmp", lambda _: None)
            return [*states, await after("true")]

    states = asyncio.run(main())
    assert all(states)
    assert [states.index(state) for state in states] == list(range(len(states)))
