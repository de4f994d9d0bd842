"""Tasks of several parts: Compose stacks and mounts."""

import asyncio
from dataclasses import replace

import pytest

from aenv.connection import Connection
from aenv.rollouts import Run, SetupError, Task, load_harbor, run_group
from aenv.rollouts.adapters import sessions
from tests.rollouts.support import leftovers
from tests.tasksets.support import write_stack
from tests.templates.images import Image
from tests.templates.layers import file, tar

FORGE = "(while sleep 0.05; do echo 1 >/logs/verifier/reward.txt; done) >/dev/null 2>&1 &"
SOLVE = "busybox wget -qO- 'http://store:8080/cgi-bin/put?42'"


@pytest.fixture(scope="module")
def layer(registry):
    return "docker://" + registry.push("layer", Image(tar(file("log", b"given\n", mode=0o666))))


def play(gvisor, task, *policies):
    async def group():
        async with Run(connection=gvisor.connection) as run:
            return await run_group(run, task, lambda episode: policies[episode.index](episode), len(policies))

    return asyncio.run(group())


def test_mounts_are_a_mapping_or_the_metadatas_text_and_their_images_are_awaited_like_the_template():
    sources = ["base", "tools:v2", "docker://a/b:1"]
    assert Task("a", grader=None, mounts={"/kit": "tools:v2", "/a=b": "docker://a/b:1:rw"}).templates == sources
    assert Task("a", grader=None, mounts="/kit=tools:v2:ro, /data=docker://a/b:1").templates == sources
    with pytest.raises(ValueError, match="comma"):
        Task("a", grader=None, mounts={"/kit": "tools,/etc=other"})
    with pytest.raises(TypeError, match="paths and their sources"):
        Task("a", grader=None, mounts=["/kit=tools"])


def test_sessions_share_a_set_up_only_if_their_mounts_are_the_same(monkeypatch):
    async def prepare(_run, _task):
        return object()

    async def checkpoints():
        shared = sessions.Sessions()
        one, same, other = (shared.holding(Task("a", grader=None, mounts={"/kit": name})) for name in "aab")
        async with one as first, same as second, other as third:
            return first.checkpoint, second.checkpoint, third.checkpoint

    monkeypatch.setattr(sessions, "prepare", prepare)
    monkeypatch.setattr(sessions, "Run", lambda *_, **__: asyncio.Lock())
    monkeypatch.setattr(sessions.credentials, "find", lambda: Connection("http://127.0.0.1:1", "", "unused"))
    monkeypatch.setenv("AENV_RECORD", "false")
    first, second, third = asyncio.run(checkpoints())
    assert first is second is not third


@pytest.mark.slow
def test_a_stack_is_graded_with_its_services_as_they_were_left_and_without_the_agents_processes(
    aenv, gvisor, busybox, layer, tmp_path, soak
):
    folder = write_stack(tmp_path / "stack", busybox, 'env.LEVEL = "3"')
    (finding,) = aenv.json("tasks", "check", folder)
    assert (finding["verdict"], finding["reference"], finding["empty"]) == ("sound", [1], [0])

    async def forge(episode):
        look = "cat /secret; echo level=$LEVEL"
        assert (await episode.run(look, service="store")).stdout == "hidden\nlevel=\n"
        assert (await episode.run(look)).stdout == (await episode.run(look, service="main")).stdout == "level=3\n"
        await episode.write({"/note": "written"}, service="store")
        assert (await episode.run("cat /note", service="store")).stdout == "written"
        with pytest.raises(SetupError, match=r"no service 'stor'\. Name one of: .*store"):
            await episode.run("true", service="stor")
        await episode.run(FORGE)
        await episode.run("busybox killall -9 busybox", service="store")

    async def solve_and_wreck_main(episode):
        await episode.run(SOLVE)
        await episode.run("kill -9 -1; kill -9 1")
        await episode.run("rm -rf /bin /proc /dev /etc")

    async def solve_and_end_main(episode):
        await episode.run(f"{SOLVE}; kill -9 -1")

    async def grader(copy):
        assert (await copy.run("read -r first </data/log; echo $first")).stdout == "given\n"
        return await loaded.grader(copy)

    (loaded,) = load_harbor(folder)
    task = replace(loaded, mounts={"/data": f"{layer}:rw"}, grader=grader)
    rewards = {forge: 0} | ({solve_and_wreck_main: 1, solve_and_end_main: 1} if soak else {})
    group = play(gvisor, task, *rewards)
    assert (group.failures, group.rewards) == ([], [*rewards.values()])
    assert group.rollouts[0].broken == ["The service store has stopped."]
    assert leftovers(gvisor) == []


@pytest.mark.slow
def test_mounts_reach_the_set_up_the_agent_the_graders_copy_and_its_clean_fork(gvisor, busybox, layer):
    async def grader(copy):
        async with copy.clean_fork() as clean:
            seen = [(await each.run("cat /kit/log /data/log")).stdout.split() for each in (clean, copy)]
        return seen == [["given", "given", "set-up"], ["given", "given", "set-up", "agent"]]

    mounts = {"/kit": layer, "/data": f"{layer}:rw"}
    task = Task("a", f"docker://{busybox}", setup="echo set-up >>/data/log", mounts=mounts, grader=grader, cpu_count=1)
    group = play(gvisor, task, lambda episode: episode.run("echo agent >>/data/log; echo agent >>/kit/log"))
    assert (group.failures, group.rewards) == ([], [1])
    with pytest.raises(SetupError, match="'gone' cannot be mounted"):
        play(gvisor, replace(task, mounts={"/kit": "gone"}), None)
