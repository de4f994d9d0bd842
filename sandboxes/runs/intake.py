"""Takes a harness's records, and adds each to the sums of its task and its run, exactly once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from aenv_common.api.errors import ApiError
from sandboxes.models import Team
from sandboxes.models.runs import UNSCORED, Outcome, Rollout, Run, RunTask, Transcript
from sandboxes.runs import keeping, retention, transcripts
from sandboxes.runs.sums import Sums, Timeline

Record = Mapping[str, Any]


@dataclass(frozen=True)
class NotKept:
    id: str
    reason: str


@dataclass(frozen=True)
class Receipt:
    # Those that had arrived before are not counted.
    recorded: int
    not_kept: tuple[NotKept, ...]


@dataclass(frozen=True)
class _Arrival:
    record: Record
    rollout: Rollout
    transcript: Transcript


def record(team: Team, key: str, rollouts: Sequence[Record] = (), **about_run: Any) -> Receipt:
    """Makes the run if it is new. The arguments are what `api.requests.Records` has validated."""
    if not settings.AENV_RUN_TRANSCRIPTS_MIB:
        raise ApiError(403, "This server records no runs: AENV_RUN_TRANSCRIPTS_MIB is 0.", error_code="recording_off")
    retention.check_room(team)
    # Of records with one ID the first counts, as it does across posts.
    unique = {each["id"]: each for each in reversed(rollouts)}
    arrivals = [
        _Arrival(each, _row_for(each), transcripts.pack(each)) for each in rollouts if unique[each["id"]] is each
    ]
    with transaction.atomic():
        run, _ = Run.objects.select_for_update().get_or_create(team=team, key=key, defaults={"name": key})
        known = set(run.rollouts.filter(key__in=unique).values_list("key", flat=True))
        arrivals = [each for each in arrivals if each.rollout.key not in known]
        _add_to_tasks(run, arrivals)
        _add_to_run(run, arrivals)
        _store(run, arrivals)
        for name, value in about_run.items():
            setattr(run, name, value)
        run.heard_at = timezone.now()
        run.cost_due_at = run.cost_due_at or run.heard_at
        run.save()
        not_kept = [
            NotKept(each.rollout.key, why)
            for each in arrivals
            if "keep" in each.record and (why := keeping.keep(run, each.rollout, **each.record["keep"]))
        ]
    return Receipt(len(arrivals), tuple(not_kept))


def _row_for(record: Record) -> Rollout:
    reward, failure, timings = record.get("reward"), record.get("failure", {}), record.get("timings", {})
    return Rollout(
        key=record["id"],
        group=record.get("group"),
        index=record.get("index"),
        parent_key=record.get("parentID"),
        move=record.get("move"),
        outcome=failure["owner"] if reward is None else Outcome.REWARDED if reward > 0 else Outcome.UNREWARDED,
        reward=reward,
        failure_message=failure.get("message", ""),
        first_note=next(iter(record.get("notes", ())), "")[:200].replace("\0", "\N{REPLACEMENT CHARACTER}"),
        step_count=len(record.get("steps", ())) + record.get("stepsLeftOut", 0),
        sandbox_id=record.get("sandboxID"),
        ended_at=record.get("endedAt") or timezone.now(),
        duration_s=record.get("durationS", sum(timings.values()) if timings else None),
        **timings,
    )


def _add_to_tasks(run: Run, arrivals: Sequence[_Arrival]) -> None:
    by_name: dict[str, list[Rollout]] = {}
    for each in arrivals:
        by_name.setdefault(each.record["task"], []).append(each.rollout)
    tasks = {task.name: task for task in run.tasks.filter(name__in=by_name)}
    run.task_count += len(by_name) - len(tasks)
    for name, rollouts in by_name.items():
        task = tasks.get(name) or RunTask(run=run, name=name)
        sums = Sums.total([Sums(task.totals), *map(Sums.of, rollouts)])
        run.always_0_count += (sums.always == 0) - (task.always == 0)
        run.always_1_count += (sums.always == 1) - (task.always == 1)
        set_totals(task, sums)
        task.save()
        for rollout in rollouts:
            rollout.task = task


def set_totals(task: RunTask, sums: Sums) -> None:
    task.totals, task.rollout_count, task.always = sums.stored(), sums.rollouts, sums.always
    task.mean_reward = UNSCORED if sums.mean_reward is None else sums.mean_reward
    task.failure_rate, task.mean_duration_s = sums.failure_rate or 0, sums.mean_duration_s or 0


def _add_to_run(run: Run, arrivals: Sequence[_Arrival]) -> None:
    totals, timeline = Sums(run.totals), Timeline(run.timeline)
    for each in arrivals:
        rollout, sums = each.rollout, Sums.of(each.rollout)
        totals.add(sums)
        timeline.add(rollout.ended_at, sums)
        run.started_at = min(run.started_at, rollout.ended_at - timedelta(seconds=rollout.duration_s or 0))
        run.transcript_bytes += len(each.transcript.body)
    run.totals, run.timeline, run.rollout_count = totals.stored(), timeline.stored(), totals.rollouts


def _store(run: Run, arrivals: Sequence[_Arrival]) -> None:
    now = timezone.now()
    for each in arrivals:
        # The time is taken under the run's lock, so that a reader who pages forward misses none.
        each.rollout.run, each.rollout.created_at = run, now
    Rollout.objects.bulk_create(each.rollout for each in arrivals)
    for each in arrivals:
        each.transcript.run, each.transcript.rollout = run, each.rollout
    Transcript.objects.bulk_create(each.transcript for each in arrivals)
