"""A run's rollouts as JSON Lines or CSV, in parts that the gateway joins into one file."""

import json
from collections.abc import Mapping
from dataclasses import astuple, fields
from typing import Any

from django.http import HttpResponse

from aenv_common.api import paging, spreadsheets
from aenv_common.costs.wire import to_wire
from sandboxes.models.runs import Rollout, Run
from sandboxes.runs import finding, transcripts
from sandboxes.runs.shapes import RolloutInfo, Timings

ROLLOUTS_A_PART = {"jsonl": 50, "csv": 1000}
CONTENT_TYPES = {"jsonl": "application/jsonl", "csv": spreadsheets.CONTENT_TYPE}
_PLAIN = ("id", "task", "group", "index", "parent_id", "move", "reward", "ended_at", "duration_s")
_LAST = ("step_count", "sandbox_id", "failure_owner", "failure_message")


def whole(rollout: Rollout) -> dict[str, Any]:
    details = transcripts.unpack(rollout)
    return to_wire(RolloutInfo.of(rollout)) | {"transcriptDropped": details is None} | (details or {})


def part(run: Run, query: Mapping[str, Any]) -> HttpResponse:
    """`query` is a validated `ExportQuery`."""
    kind = query["format"]
    headers = {"Content-Disposition": f'attachment; filename="{run.key}.{kind}"'}
    matches = finding.matching(run, query, whole=kind == "jsonl")
    rollouts = paging.page(matches, {**query, "limit": ROLLOUTS_A_PART[kind]}, headers, newest_first=False)
    if kind == "jsonl":
        # In ASCII, since some readers end a line at U+2028, and some terminals obey U+009B.
        lines = [f"{json.dumps(whole(rollout), separators=(',', ':'))}\n".encode() for rollout in rollouts]
    else:
        heading = [*_PLAIN, *(field.name for field in fields(Timings)), *_LAST]
        mark, first_line, *lines = spreadsheets.csv_lines([heading, *map(_row, rollouts)])
        lines = lines if "nextToken" in query else [mark, first_line, *lines]
    return HttpResponse(b"".join(lines), content_type=CONTENT_TYPES[kind], headers=headers)


def _row(rollout: Rollout) -> list[object]:
    info = RolloutInfo.of(rollout)
    return [
        *(getattr(info, name) for name in _PLAIN),
        *astuple(info.timings),
        *(getattr(rollout, name) for name in _LAST),
    ]
