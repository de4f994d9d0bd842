"""A rollout as the JSON that the server takes, shortened to its limits.

One bad record would have its whole batch refused, so whatever a rollout holds is made to fit. The work depends on the
limits and not on the transcript's size, since it is done on the training's event loop.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

from aenv.rollouts.failures import Failure, InfrastructureError, SetupError, describe
from aenv.rollouts.recording.redaction import redacted
from aenv.rollouts.recording.results import Place, Rollout
from aenv.rollouts.steps import Step, shortened

Item = TypeVar("Item")
Json = dict[str, Any]

# The server's limits. It allows 256 KiB of details, but may spell a number at greater length.
MAX_DETAILS_BYTES = 252 << 10
MAX_STEPS = 1000
MAX_LINES = 200
MAX_NAME_CHARS = 255
MAX_MESSAGE_CHARS = 4000
MAX_REWARD = 1e12
MAX_INDEX = 2**30
MAX_PHASE_S = 90 * 86400
KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")

# Steps are left out before any text is cut to less than this.
MIN_SHARE_CHARS = 400
# How many shares of the room these get, where any other text gets one.
PATCH_SHARES = 8
GRADING_SHARES = 4
# Room for the line with which `shortened` marks its cut.
_MARK_CHARS = 40


def encode(task: str, rollout: Rollout[Any], place: Place, keep: Json | None = None) -> bytes:
    assert rollout.id
    timings = rollout.timings
    phases = {"startS": timings.start_s, "commandsS": timings.commands_s}
    phases |= {"modelS": timings.model_s, "gradingS": timings.grading_s}
    outcome, remarks = _outcome(rollout)
    summary = {
        "id": as_key(rollout.id),
        "task": as_name(task, MAX_NAME_CHARS),
        "group": None if place.group is None else as_key(place.group),
        "index": int(rollout.index) if 0 <= rollout.index <= MAX_INDEX else None,
        "parentID": None if place.parent_id is None or place.group is None else as_key(place.parent_id),
        "move": None if place.move is None else as_name(place.move, MAX_NAME_CHARS),
        **outcome,
        "endedAt": datetime.now(UTC).isoformat(),
        "durationS": _seconds(rollout.duration_s or None),
        "timings": _given({name: _seconds(spent_s) for name, spent_s in phases.items()}),
        "sandboxID": as_key(rollout.sandbox_id) if rollout.sandbox_id else None,
        "keep": keep,
    }
    # Joins the two objects.
    return as_json(_given(summary))[:-1] + b"," + _details(rollout, remarks)[1:]


def as_json(value: object) -> bytes:
    """A lone surrogate, as in a file name that is not UTF-8, becomes a question mark."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def as_key(name: object) -> str:
    """An ID that the server takes. Different names stay different."""
    if KEY.fullmatch(text := str(name)):
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '-', text[:51])}-{digest}".lstrip("_.-")


def as_name(name: object, max_chars: int) -> str:
    """Long names often differ only at their end, so both ends are kept."""
    text, half = str(name), (max_chars - 1) // 2
    text = text if len(text) <= max_chars else f"{text[:half]}…{text[-half:]}"
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}") or "(unnamed)"


def _outcome(rollout: Rollout[Any]) -> tuple[Json, list[str]]:
    """The reward or the failure, and notes on how that differs from the rollout's own."""
    if rollout.failure:
        return {"failure": _failure(rollout.failure)}, []
    reward = math.nan if rollout.reward is None else float(rollout.reward)
    if not math.isfinite(reward):
        return {"failure": {"owner": "grader", "message": f"The reward was {rollout.reward}, and must be finite."}}, []
    if abs(reward) > MAX_REWARD:
        return {"reward": math.copysign(MAX_REWARD, reward)}, [f"The reward was {reward:g}, too large to record."]
    return {"reward": reward}, []


class Reported(Exception):
    """A failure that is known only in words, and not as an exception that was raised here."""


def _failure(failure: Failure) -> Json:
    error = failure.error
    owner = "platform" if failure.source == "infrastructure" else failure.source
    message = describe(error)
    if str(error) and not isinstance(error, InfrastructureError | SetupError | Reported):
        message = f"{type(error).__name__}: {message}"
    message = shortened(redacted(message), MAX_MESSAGE_CHARS - _MARK_CHARS).replace("\0", "\N{REPLACEMENT CHARACTER}")
    return {"owner": "task" if isinstance(error, SetupError) else owner, "message": message}


def _details(rollout: Rollout[Any], remarks: list[str]) -> bytes:
    """Short texts stay whole, and the long ones share the room that is left."""
    room_chars, max_items = MAX_DETAILS_BYTES, MAX_STEPS
    while True:
        steps, max_lines = _ends(rollout.transcript, max_items), min(max_items, MAX_LINES)
        lists = {"notes": [*remarks, *rollout.notes], "leftOut": rollout.left_out, "broken": rollout.broken}
        lists = {name: _first(lines, max_lines) for name, lines in lists.items() if lines}
        share = _share(list(_sizes(rollout, steps, lists)), room_chars)
        if share < MIN_SHARE_CHARS and max_items > 2:
            max_items //= 2
            continue
        details = {
            "steps": [_step(step, share) for step in steps],
            "stepsLeftOut": len(rollout.transcript) - len(steps) or None,
            "patch": rollout.patch and _text(rollout.patch, share * PATCH_SHARES),
            "grading": rollout.grading and _step(rollout.grading, share * GRADING_SHARES),
            **{name: [_text(line, share) for line in lines] for name, lines in lists.items()},
        }
        if len(encoded := as_json(_given(details))) <= MAX_DETAILS_BYTES:
            return encoded
        # A character takes up to six bytes, and the names of the fields take room too.
        room_chars = int(0.95 * room_chars * MAX_DETAILS_BYTES / len(encoded))


def _sizes(rollout: Rollout[Any], steps: Sequence[Step], lists: Mapping[str, list[str]]) -> Iterator[tuple[int, int]]:
    """Each text's length, and its number of shares."""
    yield len(rollout.patch or ""), PATCH_SHARES
    if grading := rollout.grading:
        yield from ((len(text), GRADING_SHARES) for text in (grading.command, grading.stdout, grading.stderr))
    yield from ((len(text), 1) for step in steps for text in (step.command, step.stdout, step.stderr))
    yield from ((len(line), 1) for lines in lists.values() for line in lines)


def _share(sizes: list[tuple[int, int]], room_chars: int) -> int:
    """The largest share, in characters, with which the texts fit the room."""
    shares_left = sum(shares for _, shares in sizes)
    for length, shares in sorted(sizes, key=lambda size: size[0] / size[1]):
        if length > shares * (share := room_chars // shares_left):
            return share
        room_chars, shares_left = room_chars - length, shares_left - shares
    return MAX_DETAILS_BYTES


def _step(step: Step, max_chars: int) -> Json:
    fields = {
        "command": _text(step.command, max_chars),
        "exitCode": int(step.exit_code) if abs(step.exit_code) < 2**31 else None,
        "stdout": _text(step.stdout, max_chars) or None,
        "stderr": _text(step.stderr, max_chars) or None,
        "durationS": _seconds(step.duration_s),
        "timedOut": bool(step.timed_out) or None,
        "interrupted": bool(step.interrupted) or None,
        "service": step.service and step.service[:MAX_NAME_CHARS],
    }
    return _given(fields)


def _text(text: str, max_chars: int) -> str:
    return redacted(shortened(text, max_chars))


def _ends(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items if len(items) <= most else [*items[: most // 2], *items[-(most // 2) :]]


def _first(lines: Sequence[str], most: int) -> list[str]:
    if len(lines) <= most:
        return list(map(str, lines))
    return [*map(str, lines[: most - 1]), f"[{len(lines) - most + 1} more left out]"]


def _seconds(value: float | None) -> float | None:
    return round(float(value), 3) if value is not None and 0 <= value <= MAX_PHASE_S else None


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
