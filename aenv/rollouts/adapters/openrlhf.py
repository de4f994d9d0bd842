"""A task as an agent for OpenRLHF's multi-turn executor. Written against 0.11.2. No training run has used it."""

import logging
import re
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any

import numpy
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor

from aenv.rollouts.adapters.sessions import SUBMIT, Session, Sessions
from aenv.rollouts.failures import Failure
from aenv.rollouts.recording.keeping import Keep
from aenv.rollouts.tasks import Task

logger = logging.getLogger(__name__)
_CODE_BLOCK = re.compile(r"```(?:bash|sh|shell)?[ \t]*\r?\n(.*?)```", re.DOTALL)

# OpenRLHF makes each agent with no arguments, and never tells it that its episode is over.
_current: ContextVar[tuple["ShellExecutor", AsyncExitStack]] = ContextVar("current")


class ShellExecutor(MultiTurnAgentExecutor):
    """Subclass it as `AgentExecutor` in the agent file, and give it `task_of`."""

    run_name = "openrlhf"
    max_steps = 30
    timeout_s: float = 60
    keep: Keep | None = None

    def __init__(self) -> None:
        super().__init__(_Agent)
        self.sessions = Sessions(self.max_steps, self.timeout_s, name=self.run_name, keep=self.keep)

    def task_of(self, prompt: str, label: Any) -> Task:
        raise NotImplementedError("Give your AgentExecutor a method task_of(prompt, label) that returns a Task.")

    def command_of(self, action_text: str) -> str:
        """The last fenced block of what the model wrote. Without one, it has finished."""
        return [SUBMIT, *_CODE_BLOCK.findall(action_text)][-1]

    def feedback_of(self, output: str) -> str:
        """The feedback is appended to the model's text as it is, so override this to apply your chat template."""
        return f"\n<output>\n{output}\n</output>\n"

    async def execute(self, *args: Any, **kwargs: Any) -> Any:
        async with AsyncExitStack() as resources:
            _current.set((self, resources))
            return await super().execute(*args, **kwargs)


class _Agent(AgentInstanceBase):
    def __init__(self) -> None:
        self._executor, self._resources = _current.get()
        self._session: Session | None = None

    async def reset(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        self._task = self._executor.task_of(states["observation"], states["label"])
        return {"observation": states["observation"]}

    async def step(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        command = self._executor.command_of(states["action_text"])
        try:
            if self._session is None:
                self._session = await self._resources.enter_async_context(self._executor.sessions.open(self._task))
            turn = await self._session.step(command)
        except Exception as error:
            # Raising would end the training. OpenRLHF needs a number, so only the flag tells this from a zero.
            logger.warning("Task %s: %s", self._task.name, Failure.of(error, "grader"))
            return _result("", 0.0, done=True, failed=True)
        done = turn.reward is not None
        return _result("" if done else self._executor.feedback_of(turn.text), turn.reward or 0.0, done=done)


def _result(feedback: str, reward: float, *, done: bool, failed: bool = False) -> dict[str, Any]:
    return {
        # OpenRLHF calls `.item()` on it.
        "rewards": numpy.float64(reward),
        "environment_feedback": feedback,
        "done": done,
        "extra_logs": {"sandbox_failed": float(failed)},
    }
