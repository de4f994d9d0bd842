"""A task as a tool for veRL's tool agent loop. Written against veRL 0.9.1. No training run has used it."""

import asyncio
import pkgutil
import uuid
import weakref
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse

from aenv.rollouts.adapters.sessions import SUBMIT, Session, Sessions
from aenv.rollouts.failures import Failure
from aenv.rollouts.recording.keeping import Keep
from aenv.rollouts.tasks import Task

SETTINGS = ("type", "task", "run_name", "max_steps", "timeout_s", "keep")
SCHEMA = {
    "type": "function",
    "function": {
        "name": "shell",
        "description": f"Runs a bash command in your sandbox. When you have finished, send the command `{SUBMIT}`.",
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string", "description": "The command."}},
            "required": ["command"],
        },
    },
}


@dataclass
class _Trajectory:
    resources: AsyncExitStack = field(default_factory=AsyncExitStack)
    # A model may make several calls in one turn.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    session: Session | None = None
    is_over: bool = False


class ShellTool(BaseTool):
    """`config["task"]` is `module:function`, which makes a `Task` of a sample's `create_kwargs`.

    veRL creates and releases an instance around every call, so a sandbox belongs instead to the loop's `agent_data`.
    It ends with `submit`, with its last step, or when veRL drops that object.
    """

    def __init__(self, config: dict[str, Any], tool_schema: Any = None) -> None:
        if "task" not in config or config.keys() - set(SETTINGS):
            raise ValueError(f"ShellTool's config needs `task`, and takes only: {', '.join(SETTINGS)}.")
        super().__init__(config, tool_schema or OpenAIFunctionToolSchema.model_validate(SCHEMA))
        self._make_task: Callable[..., Task] = pkgutil.resolve_name(config["task"])
        limits = {name: config[name] for name in ("max_steps", "timeout_s") if name in config}
        keep = Keep(**config["keep"]) if "keep" in config else None
        self._sessions = Sessions(**limits, name=config.get("run_name", "verl"), keep=keep)
        self._arguments: dict[str, dict[str, Any]] = {}
        self._trajectories: weakref.WeakKeyDictionary[Any, _Trajectory] = weakref.WeakKeyDictionary()

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        instance_id = instance_id or str(uuid.uuid4())
        self._arguments[instance_id] = kwargs.get("create_kwargs") or {}
        return instance_id, ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float | None, dict[str, Any]]:
        """The reward is None, which veRL leaves out of `tool_rewards`, on every call but the one that is graded."""
        if not isinstance(command := parameters.get("command"), str):
            return ToolResponse(text="Give the command as a string, in `command`."), None, {}
        agent_data = kwargs["agent_data"]
        trajectory = self._trajectory_of(agent_data)
        async with trajectory.lock:
            if trajectory.is_over:
                return ToolResponse(text="The task is over."), None, {}
            try:
                if trajectory.session is None:
                    task = self._make_task(**self._arguments[instance_id])
                    trajectory.session = await trajectory.resources.enter_async_context(self._sessions.open(task))
                turn = await trajectory.session.step(command)
                text, reward = turn.text, turn.reward
                trajectory.is_over = reward is not None
            except Exception as error:
                # A raised error would reach only the model, and the sample would look like an unsolved one.
                agent_data.extra_fields["sandbox_failure"] = str(Failure.of(error, "grader"))
                text, reward, trajectory.is_over = "The sandbox failed. The task is over.", None, True
            if trajectory.is_over:
                await trajectory.resources.aclose()
        return ToolResponse(text=text), reward, {}

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        self._arguments.pop(instance_id, None)

    def _trajectory_of(self, agent_data: Any) -> _Trajectory:
        if agent_data not in self._trajectories:
            trajectory = self._trajectories[agent_data] = _Trajectory()
            weakref.finalize(agent_data, _close_soon, trajectory.resources, asyncio.get_running_loop())
        return self._trajectories[agent_data]


def _close_soon(resources: AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
    if loop.is_running():
        asyncio.run_coroutine_threadsafe(resources.aclose(), loop)
