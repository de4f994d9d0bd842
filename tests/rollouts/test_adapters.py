"""The trainers' own interface modules are loaded from their wheels. What would bring in PyTorch or Ray is left out."""

import asyncio
import importlib
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import gymnasium
import numpy
import pytest
from e2b import Sandbox
from gymnasium.utils.env_checker import check_env

from aenv.rollouts.recording.recorder import finish_shared
from aenv_site.provision import cache
from tests.rollouts.support import ANSWER, leftovers, recorded

pytestmark = pytest.mark.slow
TRAINERS = ["verl==0.9.1", "openrlhf==0.11.2"]


def outcomes_of(gvisor, name):
    """Ends the runs of this process as its exit would. Gives the reward or the owner of each rollout in that one."""
    finish_shared()
    with gvisor.client() as api:
        (run,) = api.get("/runs", params={"name": name}).json()
    return [each["failure"]["owner"] if each["failure"] else each["reward"] for each in recorded(gvisor, run["id"])]


@pytest.mark.filterwarnings("error::UserWarning")
def test_gymnasium_accepts_the_environment_and_reset_restores(gvisor):
    spec = gymnasium.envs.registration.EnvSpec("aenv/Shell-v0", "aenv.rollouts.adapters.gymnasium:ShellEnv")
    with gymnasium.make(spec, task=ANSWER, max_steps=3).unwrapped as env:
        check_env(env)

        assert env.reset() == (ANSWER.prompt, {})
        token, *rest = env.step("cat token; echo 42 > answer; echo é")
        assert token in env.observation_space and rest == [0, False, False, {}]
        assert env.step("submit")[1:4] == (1, True, False)
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step("true")

        env.reset()
        assert env.step("cat token; echo é")[0] == token
        assert env.step("test -e answer")[0] == "[exit code 1]"
        assert env.step("true")[1:4] == (0, False, True)
    assert outcomes_of(gvisor, "gymnasium")[-2:] == [1, 0]


@pytest.fixture
def trainers(monkeypatch):
    def install(folder, _):
        argv = [sys.executable, "-m", "uv", "--quiet", "--system-certs", "pip", "install", "--python", sys.executable]
        subprocess.run([*argv, "--no-deps", "--only-binary=:all:", "--target", folder, *TRAINERS], check=True)

    folder = cache.ensure("test-trainers", TRAINERS, install)
    for name in ("verl", "verl.utils", "verl.utils.ray_utils", "openrlhf", "openrlhf.utils"):
        package = ModuleType(name)
        package.__path__ = [str(folder.joinpath(*name.split(".")))]
        monkeypatch.setitem(sys.modules, name, package)
    sys.modules["verl.utils.ray_utils"].get_event_loop = asyncio.get_event_loop


def kill_the_agents(gvisor):
    for row in leftovers(gvisor):
        if "metadata" in row:
            Sandbox.kill(row["sandboxID"])


def test_the_verl_tool_keeps_a_sandbox_for_each_trajectory(gvisor, trainers):
    tool = importlib.import_module("aenv.rollouts.adapters.verl").ShellTool(
        config={"type": "native", "task": "tests.rollouts.support:make_task"}, tool_schema=None
    )

    class AgentData:
        def __init__(self):
            self.extra_fields = {}

    async def call(agent_data, command):
        """As ToolAgentLoop._call_tool does."""
        instance_id, _ = await tool.create(create_kwargs={"name": "answer"})
        try:
            response, reward, _ = await tool.execute(instance_id, {"command": command}, agent_data=agent_data)
        finally:
            await tool.release(instance_id)
        return response.text, reward

    async def main():
        solver, unlucky, abandoned = AgentData(), AgentData(), AgentData()
        first, second = await asyncio.gather(call(solver, "echo 42 > answer; cat token"), call(unlucky, "cat token"))
        assert first == second and first[1] is None
        assert await call(solver, "submit") == ("Submitted.", 1)
        assert await call(solver, "submit") == ("The task is over.", None)
        await call(abandoned, "true")

        kill_the_agents(gvisor)
        assert (await call(unlucky, "true"))[1] is None
        assert unlucky.extra_fields["sandbox_failure"].startswith("infrastructure")

        assert leftovers(gvisor)
        del abandoned
        async with asyncio.timeout(120):
            while leftovers(gvisor) or len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0.1)

    assert tool.name == "shell"
    asyncio.run(main())
    assert outcomes_of(gvisor, "verl") == [1, "platform", "policy"]


def test_openrlhf_s_own_loop_runs_the_agent_to_its_reward(gvisor, trainers):
    class AgentExecutor(importlib.import_module("aenv.rollouts.adapters.openrlhf").ShellExecutor):
        def task_of(self, prompt, label):
            return ANSWER

    def tokenize(text, **_):
        return {"input_ids": numpy.array([list(text.encode())])}

    async def play(replies, max_length=1000, before_reply=lambda: None):
        async def generate(*_, **__):
            before_reply()
            text = replies.pop(0)
            return SimpleNamespace(
                outputs=[SimpleNamespace(text=text, token_ids=list(text.encode()), finish_reason="")]
            )

        sampling = SimpleNamespace(max_tokens=None, logprobs=None)
        engine = SimpleNamespace(generate=generate)
        return await AgentExecutor().execute("Solve it.", "", sampling, max_length, tokenize, engine)

    solved = asyncio.run(play(["```bash\necho 42 | tee answer\n```", "Done."]))
    assert (solved["reward"], solved["extra_logs"]) == (1, {"sandbox_failed": 0})
    assert "<output>\n42\n</output>" in bytes(solved["observation_tokens"]).decode()

    assert asyncio.run(play(["```\nseq 100\n```"], max_length=50))["reward"] == 0
    assert leftovers(gvisor) == []

    lost = asyncio.run(play(["```\ntrue\n```"] * 2, before_reply=lambda: kill_the_agents(gvisor)))
    assert lost["extra_logs"] == {"sandbox_failed": 1}
    assert outcomes_of(gvisor, "openrlhf") == [1, "policy", "platform"]
