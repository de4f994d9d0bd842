"""Records Harbor's trials, those of one job as one run.

Harbor tells an environment nothing of its trial's outcome. It writes `result.json` after the last environment has
stopped, and a separate verifier has an environment of its own. So a trial is recorded from its folder, once the asyncio
task that ran it has ended or has started another. By then Harbor has removed the folder of a try that it repeats.
"""

import asyncio
import json
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from aenv.connection import Connection
from aenv.rollouts.failures import Failure, SetupError, Source, describe
from aenv.rollouts.recording.recorder import MAX_PLANNED, Recorder, shared_recorder
from aenv.rollouts.recording.records import Reported, as_key
from aenv.rollouts.recording.results import Place, Rollout, Timings
from aenv.rollouts.steps import MAX_OUTPUT_CHARS, Step, shortened

Json = dict[str, Any]
# From when to when, in seconds since the epoch.
Span = tuple[float, float]

HARNESS = "harbor"
VERIFIER_OUTPUT = "test-stdout.txt"
# So many steps at each end of a trial keep their output in memory. Those between them keep its ends.
WHOLE_STEPS = 100
MIDDLE_CHARS = 1000
# By the name of the exception. Any other belongs to the phase in which it was raised.
TASK_ERRORS = ("SandboxBuildFailedError", "HealthcheckError", "SetupError")
PLATFORM_ERRORS = ("InfrastructureError", "RefusedError", "EnvironmentStartTimeoutError")

# The trial that each task is running.
_under_way: dict[object, "TrialRecord"] = {}


@dataclass
class _Command:
    step: Step
    ended_at: float

    def time_in(self, spans: Iterable[Span]) -> float:
        started_at = self.ended_at - self.step.duration_s
        return sum(max(min(end, self.ended_at) - max(start, started_at), 0) for start, end in spans)

    def began_in(self, spans: Iterable[Span]) -> bool:
        return any(start <= self.ended_at - self.step.duration_s <= end for start, end in spans)


class TrialRecord:
    """What the environments of one trial have seen."""

    def __init__(self, connection: Connection, folder: Path, trial_id: str) -> None:
        self._folder, self._trial_id = folder, trial_id
        self.recorder = _recorder_of_job(connection, folder)
        self.sandbox_id: str | None = None
        self._commands: list[_Command] = []

    @classmethod
    def of(cls, connection: Connection, folder: Path, trial_id: str) -> "TrialRecord":
        """Call it from the task that runs the trial."""
        task = asyncio.current_task()
        assert task
        if task not in _under_way:
            task.add_done_callback(lambda _: _under_way.pop(task).settle() if task in _under_way else None)
        elif _under_way[task]._trial_id == trial_id:
            return _under_way[task]
        else:
            _under_way.pop(task).settle()
        _under_way[task] = record = cls(connection, folder, trial_id)
        record.recorder.start()
        return record

    def add(self, step: Step) -> None:
        if self.recorder.sender.is_stopped:
            return
        self._commands.append(_Command(_cut(step, MAX_OUTPUT_CHARS), time.time()))
        if len(self._commands) > 2 * WHOLE_STEPS:
            middle = self._commands[-WHOLE_STEPS - 1]
            middle.step = _cut(middle.step, MIDDLE_CHARS)

    def settle(self) -> None:
        try:
            result = _read_json(self._folder / "result.json")
            if result.get("id") != self._trial_id:
                return
            if any(error["exception_type"] == "CancelledError" for error in _errors(result)):
                self.recorder.was_interrupted = True
                return
            task = result["task_name"]
            self.recorder.add(task, self._rollout(result), Place(as_key(task)))
            if self.recorder.count == self.recorder.planned:
                self.recorder.sender.finish("finished")
        except Exception as error:
            self.recorder.sender.warn_of_loss(f"Could not read the result in {self._folder}: {describe(error)}")

    def _rollout(self, result: Json) -> Rollout[None]:
        parts = [result, *(result.get("step_results") or [])]
        acting, verifying = (_spans(parts, phase) for phase in ("agent_execution", "verifier"))
        # If the agent never ran, Harbor's own commands show how far the trial came.
        agents = [each for each in self._commands if not acting or each.began_in(acting)]
        commands_s = min(sum(each.time_in(acting) for each in agents), _length(acting))
        rollout = Rollout[None](
            self.recorder.next_index(result["task_name"]),
            id=result["trial_name"],
            transcript=[each.step for each in agents],
            sandbox_id=self.sandbox_id,
            duration_s=_length(_spans([{"whole": result}], "whole")),
            timings=Timings(
                start_s=_length(_spans(parts, "environment_setup")) or None,
                commands_s=commands_s if acting else None,
                model_s=_length(acting) - commands_s if acting else None,
                grading_s=_length(verifying) or None,
            ),
            grading=self._grading(parts[-1], verifying),
        )
        errors, rewards = _errors(result), (result.get("verifier_result") or {}).get("rewards") or {}
        if rewards:
            rollout.notes.append(f"The verifier gave: {', '.join(f'{k} = {v:g}' for k, v in rewards.items())}.")
        if result["reward_valid"]:
            name = "reward" if "reward" in rewards else next(iter(rewards))
            rollout.reward = rewards[name]
            rollout.notes += [f"Of those, {name} is recorded."] * (len(rewards) > 1)
            rollout.notes += [f"It was graded after {_described(error)}" for error in errors]
        elif errors:
            error = next((each for each in errors if not each["policy"]["has_valid_reward"]), errors[0])
            rollout.failure = _failure(error, _described(error), parts)
        else:
            rollout.failure = Failure("grader", Reported("No verifier gave a reward."))
        return rollout

    def _grading(self, last_part: Json, verifying: list[Span]) -> Step | None:
        """Harbor sends the verifier's output to a file, which it downloads."""
        ran = [each.step for each in self._commands if each.began_in(verifying)]
        if not (step := next((each for each in ran[::-1] if VERIFIER_OUTPUT in each.command), None)):
            return ran[-1] if ran else None
        folder = self._folder / "steps" / last_part["step_name"] if "step_name" in last_part else self._folder
        output = _read_ends(folder / "verifier" / VERIFIER_OUTPUT, self._folder)
        return replace(step, stdout=output + step.stdout)


def _described(error: Json) -> str:
    return shortened(f"{error['exception_type']}: {error['exception_message']}")


def _cut(step: Step, max_chars: int) -> Step:
    command, stdout, stderr = (shortened(text, max_chars) for text in (step.command, step.stdout, step.stderr))
    return replace(step, command=command, stdout=stdout, stderr=stderr)


def _recorder_of_job(connection: Connection, folder: Path) -> Recorder:
    """A job that is resumed has the same ID, and so goes on in the same run."""
    if not (job_id := _read_json(folder / "config.json").get("job_id")):
        return shared_recorder(connection, HARNESS, harness=HARNESS)
    job_folder = folder.resolve().parent
    planned = _trial_count(job_folder, job_id)
    return shared_recorder(
        connection, job_folder.name, run_id=as_key(f"harbor-{job_id}"), harness=HARNESS, planned=planned
    )


@cache
def _trial_count(job_folder: Path, _job_id: str) -> int | None:
    """Read once for each job, since Harbor rewrites the file in place as trials end."""
    total = _read_json(job_folder / "result.json").get("n_total_trials")
    return total if type(total) is int and 1 <= total <= MAX_PLANNED else None


def _errors(result: Json) -> list[Json]:
    return [error for part in [result, *(result.get("step_results") or [])] if (error := part.get("exception_info"))]


def _failure(error: Json, message: str, parts: list[Json]) -> Failure:
    kind, raised_at = error["exception_type"], _timestamp(error["occurred_at"])
    if kind in TASK_ERRORS:
        return Failure("policy", SetupError(message))
    starts: list[tuple[float, Source]] = [(0, "infrastructure")]
    starts += [(start, "policy") for phase in ("agent_setup", "agent_execution") for start, _ in _spans(parts, phase)]
    starts += [(start, "grader") for start, _ in _spans(parts, "verifier")]
    _, source = max(each for each in starts if each[0] <= raised_at)
    return Failure("infrastructure" if kind in PLATFORM_ERRORS else source, Reported(message))


def _spans(parts: list[Json], phase: str) -> list[Span]:
    timings = [timing for part in parts if (timing := part.get(phase)) and timing["started_at"]]
    return [(_timestamp(each["started_at"]), _timestamp(each["finished_at"] or each["started_at"])) for each in timings]


def _length(spans: list[Span]) -> float:
    return sum(end - start for start, end in spans)


def _timestamp(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def _read_json(path: Path) -> Json:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def _read_ends(path: Path, within: Path) -> str:
    """The guest made the file. It may be of any size, or a link to a file of this host."""
    if path.is_symlink() or not path.is_file() or not path.resolve().is_relative_to(within.resolve()):
        return ""
    half = MAX_OUTPUT_CHARS // 2
    with path.open("rb") as file:
        head, gap = file.read(half), b""
        if (cut := path.stat().st_size - 2 * half) > 0:
            file.seek(cut, os.SEEK_CUR)
            gap = f"\n[{cut} bytes left out]\n".encode()
        return (head + gap + file.read(half)).decode(errors="replace")
