"""Runs, tasks and rollouts as the API and the exports give them."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Self

from sandboxes.models.runs import Rollout, Run, RunTask
from sandboxes.runs import costs
from sandboxes.runs.sums import Sums

# A rollout may cost a millionth of a dollar.
PER_ROLLOUT_PLACES = 12


@dataclass(frozen=True)
class Timings:
    start_s: float | None
    commands_s: float | None
    model_s: float | None
    grading_s: float | None


@dataclass(frozen=True)
class Results:
    rollouts: int
    scored: int
    mean_reward: float | None
    failure_rate: float | None
    # By their owner.
    failures: dict[str, int]
    mean_duration_s: float | None
    mean_timings: Timings

    @classmethod
    def of(cls, sums: Sums) -> Self:
        phases = sums.mean_phases_s
        del phases["other_s"]
        rates = sums.mean_reward, sums.failure_rate
        return cls(sums.rollouts, sums.scored, *rates, sums.failures, sums.mean_duration_s, Timings(**phases))


@dataclass(frozen=True)
class ProviderCost:
    provider: str
    cost: Decimal
    per_rollout: Decimal | None


@dataclass(frozen=True)
class RunCost:
    as_of: datetime
    currency: str
    used: Decimal | None
    total: Decimal | None
    per_rollout: Decimal | None
    providers: tuple[ProviderCost, ...]

    @classmethod
    def of(cls, cost: costs.Cost) -> Self:
        def each(amount: Decimal | None) -> Decimal | None:
            share = cost.each(amount)
            return None if share is None else round(share, PER_ROLLOUT_PLACES)

        providers = tuple(ProviderCost(bill.provider, bill.cost, each(bill.cost)) for bill in cost.providers)
        return cls(cost.at, cost.currency, cost.used, cost.total, each(cost.total), providers)


@dataclass(frozen=True)
class RunInfo:
    id: str
    name: str
    harness: str
    state: str
    started_at: datetime
    heard_at: datetime
    planned: int | None
    tasks: int
    always_0: int
    always_1: int
    results: Results
    # None until a sandbox with the run's ID has been metered.
    cost: RunCost | None

    @classmethod
    def of(cls, run: Run) -> Self:
        cost = costs.cost_of(run)
        return cls(
            id=str(run.key),
            name=run.name,
            harness=run.harness,
            state=run.shown_state,
            started_at=run.started_at,
            heard_at=run.heard_at,
            planned=run.planned,
            tasks=run.task_count,
            always_0=run.always_0_count,
            always_1=run.always_1_count,
            results=Results.of(Sums(run.totals)),
            cost=RunCost.of(cost) if cost and cost.is_metered else None,
        )


@dataclass(frozen=True)
class TaskInfo:
    name: str
    always: int | None
    results: Results

    @classmethod
    def of(cls, task: RunTask) -> Self:
        return cls(task.name, task.always, Results.of(Sums(task.totals)))


@dataclass(frozen=True)
class FailureInfo:
    owner: str
    message: str


@dataclass(frozen=True)
class KeptInfo:
    snapshot_id: str
    until: datetime


@dataclass(frozen=True)
class RolloutInfo:
    id: str
    task: str
    group: str | None
    index: int | None
    parent_id: str | None
    move: str | None
    reward: float | None
    failure: FailureInfo | None
    ended_at: datetime
    duration_s: float | None
    timings: Timings
    step_count: int
    sandbox_id: str | None
    kept: KeptInfo | None

    @classmethod
    def of(cls, rollout: Rollout) -> Self:
        owner, kept = rollout.failure_owner, rollout.kept_state
        return cls(
            id=rollout.key,
            task=rollout.task.name,
            group=rollout.group,
            index=rollout.index,
            parent_id=rollout.parent_key,
            move=rollout.move,
            reward=rollout.reward,
            failure=FailureInfo(owner, rollout.failure_message) if owner else None,
            ended_at=rollout.ended_at,
            duration_s=rollout.duration_s,
            timings=Timings(rollout.start_s, rollout.commands_s, rollout.model_s, rollout.grading_s),
            step_count=rollout.step_count,
            sandbox_id=rollout.sandbox_id,
            kept=KeptInfo(kept.snapshot_id, kept.until) if kept else None,
        )
