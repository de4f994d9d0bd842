"""How a rollout's steps, patch and grading are stored: as the API's JSON, compressed."""

from collections.abc import Mapping
from typing import Any

import msgspec
import zstandard

from aenv_common.api.errors import ApiError, BadRequest
from sandboxes.models.runs import Rollout, Transcript

FORMAT = 1
MAX_BYTES = 256 << 10
FIELDS = ("steps", "stepsLeftOut", "patch", "leftOut", "grading", "notes", "broken")


def pack(record: Mapping[str, Any]) -> Transcript:
    """The unsaved row, without its rollout."""
    text = msgspec.json.encode({name: record[name] for name in FIELDS if name in record})
    if len(text) > MAX_BYTES:
        raise BadRequest(
            f"The steps, patch and grading of rollout {record['id']} take {len(text):,} bytes as JSON, and the limit is"
            f" {MAX_BYTES:,}. Shorten their output."
        )
    return Transcript(format=FORMAT, body=zstandard.compress(text))


def unpack(rollout: Rollout) -> dict[str, Any] | None:
    """None if it has been dropped to make room."""
    transcript = getattr(rollout, "transcript", None)
    if transcript is None:
        return None
    if transcript.format > FORMAT:
        raise ApiError(
            500, f"A transcript is in format {transcript.format}, and this aenv reads {FORMAT}. Upgrade aenv."
        )
    return msgspec.json.decode(zstandard.decompress(transcript.body))
