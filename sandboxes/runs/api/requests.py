"""What the routes of runs accept."""

from datetime import timedelta
from typing import Any

from django.core.validators import ProhibitNullCharactersValidator
from django.utils import timezone
from rest_framework import serializers as s

from aenv_common.api.forms import Flag, Form, Items, Text, Whole
from aenv_common.api.paging import PageQuery
from sandboxes.models.runs import OWNERS, RunState
from sandboxes.runs import finding, keeping
from sandboxes.usage.scope import EARLIEST

MAX_ROLLOUTS = 200
MAX_STEPS = 1000
MAX_LINES = 200
MAX_REWARD = 1e12
MAX_DURATION_S = 366 * 86400
MAX_COUNT = 2**31 - 1 - MAX_STEPS
# How far ahead a harness's clock may be.
CLOCK_ALLOWANCE = timedelta(days=1)


class Key(s.RegexField):
    def __init__(self, **options: Any) -> None:
        super().__init__(finding.KEY.pattern, error_messages={"invalid": finding.KEY_RULE}, **options)

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            self.fail("invalid")
        return data


class Printed(Text):
    """What a guest may have written, which can hold NUL."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_blank=True, **options)
        self.validators = [each for each in self.validators if not isinstance(each, ProhibitNullCharactersValidator)]


class Number(s.FloatField):
    def to_internal_value(self, data: Any) -> float:
        if isinstance(data, str | bool):
            self.fail("invalid")
        return super().to_internal_value(data)


def _seconds(**options: Any) -> Number:
    return Number(min_value=0, max_value=MAX_DURATION_S, required=False, **options)


def _lines(help_text: str) -> Items:
    return Items(child=Printed(), max_length=MAX_LINES, required=False, help_text=help_text)


class RolloutStep(Form):
    command = Printed()
    exitCode = Whole(min_value=-(2**31), max_value=2**32, required=False)
    stdout = Printed(required=False)
    stderr = Printed(required=False)
    durationS = _seconds()
    timedOut = Flag(required=False)
    interrupted = Flag(required=False, help_text="Some of the output may be missing.")
    service = Printed(required=False, help_text="The service of a Compose stack that it ran in.")


class RolloutFailure(Form):
    owner = s.ChoiceField([str(owner) for owner in OWNERS])
    message = Text(max_length=4000, allow_blank=True, default="")


class RolloutTimings(Form):
    startS = _seconds(source="start_s")
    commandsS = _seconds(source="commands_s")
    modelS = _seconds(source="model_s", help_text="Waiting for the model.")
    gradingS = _seconds(source="grading_s")


class StateToKeep(Form):
    snapshotID = Text(source="reference", max_length=300, help_text="The server renames it, and later deletes it.")
    seconds = Whole(min_value=1, max_value=keeping.MAX_SECONDS)


class RolloutDetails(Form):
    steps = Items(child=RolloutStep(), max_length=MAX_STEPS, required=False)
    stepsLeftOut = Whole(min_value=0, max_value=MAX_COUNT, required=False, help_text="From the middle of `steps`.")
    patch = Printed(required=False)
    leftOut = _lines("The paths of the patch that the grader did not apply.")
    grading = RolloutStep(required=False)
    notes = _lines("Why it got its reward.")
    broken = _lines("What the agent broke.")


class RolloutRecord(RolloutDetails):
    id = Key(help_text="Unique in the run. A record with an ID that has arrived before is skipped.")
    task = Text(max_length=255)
    group = Key(required=False, help_text="Shared by the rollouts of a group, or the nodes of a tree.")
    index = Whole(min_value=0, max_value=MAX_COUNT, required=False, help_text="Its place in its group.")
    parentID = Key(required=False, help_text="The node of a tree that it went on from.")
    move = Text(max_length=255, allow_blank=True, required=False, help_text="Its name in a tree.")
    reward = Number(min_value=-MAX_REWARD, max_value=MAX_REWARD, required=False)
    failure = RolloutFailure(required=False)
    endedAt = s.DateTimeField(required=False)
    durationS = _seconds()
    timings = RolloutTimings(required=False)
    sandboxID = Key(required=False)
    keep = StateToKeep(required=False)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if ("reward" in attrs) == ("failure" in attrs):
            raise s.ValidationError("Give either a reward or a failure.")
        if "parentID" in attrs and "group" not in attrs:
            raise s.ValidationError("A parentID needs a group, which names its tree.")
        # With the longest duration before it, it is still a time that a cost report can start at.
        earliest = EARLIEST + timedelta(seconds=MAX_DURATION_S)
        if "endedAt" in attrs and not earliest <= attrs["endedAt"] <= timezone.now() + CLOCK_ALLOWANCE:
            raise s.ValidationError({"endedAt": f"It must be after {earliest.year}, and not in the future."})
        if sum(attrs.get("timings", {}).values()) > MAX_DURATION_S:
            raise s.ValidationError({"timings": f"They may add up to {MAX_DURATION_S} seconds."})
        return attrs


class Records(Form):
    name = Text(max_length=200, required=False, help_text="By default the run's ID.")
    harness = Text(max_length=64, required=False)
    planned = Whole(min_value=1, max_value=2**53, required=False, help_text="How many rollouts the run is to have.")
    state = s.ChoiceField(RunState.values, default=RunState.RUNNING.value)
    rollouts = Items(child=RolloutRecord(), max_length=MAX_ROLLOUTS, required=False)


class RunQuery(PageQuery):
    name = Text(max_length=200, required=False)


class TaskQuery(PageQuery):
    always = s.ChoiceField([0, 1], required=False, help_text="Only the tasks that always score this.")


class RolloutFilter(Form):
    task = Text(max_length=255, required=False)
    group = Key(required=False)
    outcome = s.ChoiceField(finding.OUTCOMES, required=False)


class RolloutQuery(RolloutFilter, PageQuery):
    pass


class ExportQuery(RolloutFilter):
    format = s.ChoiceField(["jsonl", "csv"], default="jsonl")
    nextToken = s.CharField(required=False, max_length=200, help_text="The gateway's, which joins the parts.")
