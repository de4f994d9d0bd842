"""A task as a Gymnasium environment. It needs the `gym` extra."""

import asyncio
import atexit
import threading
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any, TypeVar

import gymnasium
from gymnasium.error import ResetNeeded

from aenv.rollouts.adapters.sessions import Session, Sessions
from aenv.rollouts.commands import MAX_COMMAND_BYTES
from aenv.rollouts.recording.keeping import Keep
from aenv.rollouts.steps import MAX_OUTPUT_CHARS
from aenv.rollouts.tasks import Task

Result = TypeVar("Result")
MAX_OBSERVATION_CHARS = 3 * MAX_OUTPUT_CHARS


class AnyText(gymnasium.spaces.Text):
    """Holds text in any script. Its samples are letters and digits, which are harmless as commands."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) and self.min_length <= len(x) <= self.max_length

    @property
    def is_np_flattenable(self) -> bool:
        return False


class ShellEnv(gymnasium.Env[str, str]):
    """An action is a shell command, or `submit`. The reward is 0 until the last step, which is graded.

    The first `reset` sets the task up, and each one restores that state. A failure of the infrastructure raises.
    """

    metadata = {"render_modes": []}

    def __init__(
        self,
        task: Task,
        *,
        max_steps: int = 30,
        timeout_s: float = 60,
        run_name: str = "gymnasium",
        keep: Keep | None = None,
    ) -> None:
        self.action_space = AnyText(MAX_COMMAND_BYTES, min_length=0)
        self.observation_space = AnyText(max(MAX_OBSERVATION_CHARS, len(task.prompt)), min_length=0)
        self._task, self._sessions = task, Sessions(max_steps, timeout_s, name=run_name, keep=keep)
        self._setup, self._episode = AsyncExitStack(), AsyncExitStack()
        self._is_set_up = False
        self._session: Session | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        if options:
            raise ValueError(f"ShellEnv.reset takes no options, but got {', '.join(options)}.")
        super().reset(seed=seed)
        self._wait(self._restore())
        return self._task.prompt, {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._session is None:
            raise ResetNeeded("No episode is under way. Call reset.")
        turn = self._wait(self._session.step(action))
        if turn.reward is not None:
            self._wait(self._end_episode())
        return turn.text, turn.reward or 0.0, turn.reward is not None and not turn.truncated, turn.truncated, {}

    def close(self) -> None:
        if self._loop is not None:
            self._wait(self._release())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None
            atexit.unregister(self.close)
            self._sessions.flush()

    async def _restore(self) -> None:
        await self._end_episode()
        if not self._is_set_up:
            await self._setup.enter_async_context(self._sessions.holding(self._task))
            self._is_set_up = True
        self._session = await self._episode.enter_async_context(self._sessions.open(self._task))

    async def _end_episode(self) -> None:
        self._session = None
        await self._episode.aclose()

    async def _release(self) -> None:
        await self._end_episode()
        self._is_set_up = False
        await self._setup.aclose()

    def _wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        # On a thread of its own, since a notebook or a trainer may already run a loop on this one.
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], daemon=True).start()
            atexit.register(self.close)
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
