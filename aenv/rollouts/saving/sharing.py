"""A gVisor checkpoint with memory holds all that a set-up wrote, and each fork and each grading copies that.

One without memory has those files as a layer that all share, but a start from it is a boot. So a set-up of many files
is booted once from them, and that sandbox is saved with its little memory. Firecracker shares both as they are.
"""

import inspect
import logging
from collections.abc import Mapping

from aenv.client.tools import BASH, BUSYBOX
from aenv.rollouts.episodes import Episode
from aenv.rollouts.failures import BrokenSandboxError, InfrastructureError, describe
from aenv.rollouts.runs import Checkpoint, Run
from aenv.rollouts.saving import guest_probe

logger = logging.getLogger(__name__)

# gVisor counts a page for each file.
_MIN_USED_BYTES = min(guest_probe.MIN_FILES * 4096, guest_probe.MIN_BYTES)
# Spares most set-ups the start of Python. Only gVisor has that folder.
_IF_MUCH_WAS_WRITTEN = f"[ -d /.aenv/run/pids ] && (($({BUSYBOX} stat -f -c '(%b-%f)*%S' /) >= {_MIN_USED_BYTES})) &&"
_PROBE = 'exec /.aenv/bin/aenvd -I -S -X utf8 -c "$0"'
# An image's libraries do not fit the tools layer's interpreter.
_ENV = {"LD_LIBRARY_PATH": "", "LD_PRELOAD": "", "BASH_ENV": ""}
_MAX_STATE_CHARS = 1 << 20


async def save_cheaply(run: Run, episode: Episode, labels: Mapping[str, str]) -> Checkpoint:
    """A checkpoint with processes. It is of a booted copy only if that is seen to equal the episode's sandbox."""
    is_stack = episode.baseline and episode.baseline.services
    if not is_stack and (state := await _state(episode, f"{_IF_MUCH_WAS_WRITTEN} {_PROBE} first")):
        try:
            if checkpoint := await _save_booted_copy(run, episode, state, labels):
                return checkpoint
        except (BrokenSandboxError, InfrastructureError) as error:
            logger.info("The set-up's files will be copied into each fork: %s", describe(error))
    return await run.checkpoint(episode)


async def _save_booted_copy(
    run: Run, episode: Episode, state: list[str], labels: Mapping[str, str]
) -> Checkpoint | None:
    files = await run.checkpoint(episode, processes=False)
    try:
        async with run.episode(files, metadata=labels) as copy:
            if (booted := await _state(copy, _PROBE)) == state:
                return await run.checkpoint(copy)
    finally:
        await run.discard(files)
    differences = sorted(set(state) - set(booted)) or sorted(set(booted) - set(state))
    logger.info("The set-up's files will be copied into each fork, since a boot changes %.500s", differences)
    return None


async def _state(episode: Episode, script: str) -> list[str]:
    """Empty if the probe finds that a boot would not do, or fails."""
    step = await episode.run(
        inspect.getsource(guest_probe),
        shell=(*BASH, script),
        user="root",
        cwd="/",
        env=_ENV,
        max_chars=_MAX_STATE_CHARS,
        record=False,
    )
    is_whole = step.ok and not step.interrupted and len(step.stdout) < _MAX_STATE_CHARS
    return step.stdout.splitlines() if is_whole else []
