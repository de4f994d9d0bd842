"""Sums over rollouts, for a run, for one of its tasks, or for a stretch of its time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, Self

from sandboxes.models.runs import OWNERS, Outcome, Rollout

PHASES = ("start_s", "commands_s", "model_s", "grading_s")
# A timeline's intervals are doubled until it has no more than this many.
MAX_INTERVALS = 120
# Doubling it gives 15 s, then 30 s, a minute and so on.
SHORTEST_INTERVAL_MS = 3750


class Sums:
    """Stored as a mapping, in which what is missing is 0."""

    def __init__(self, amounts: Mapping[str, float]) -> None:
        self._amounts: Any = Counter(amounts)

    @classmethod
    def of(cls, rollout: Rollout) -> Self:
        amounts: dict[str, float] = {str(rollout.outcome): 1}
        if rollout.reward is not None:
            amounts |= {"reward": rollout.reward, "zeros": int(rollout.reward == 0), "ones": int(rollout.reward == 1)}
        if rollout.duration_s is not None:
            amounts |= {"timed": 1, "duration_s": rollout.duration_s}
            amounts |= {phase: spent_s for phase in PHASES if (spent_s := getattr(rollout, phase)) is not None}
        return cls(amounts)

    @classmethod
    def total(cls, parts: Iterable["Sums"]) -> Self:
        whole = cls({})
        for part in parts:
            whole.add(part)
        return whole

    def add(self, other: "Sums") -> None:
        self._amounts.update(other._amounts)

    def stored(self) -> dict[str, float]:
        return dict(self._amounts)

    def count(self, outcome: str) -> int:
        return self._amounts[outcome]

    @property
    def scored(self) -> int:
        return self.count(Outcome.REWARDED) + self.count(Outcome.UNREWARDED)

    @property
    def failures(self) -> dict[str, int]:
        return {str(owner): self.count(owner) for owner in OWNERS}

    @property
    def failed(self) -> int:
        return sum(self.failures.values())

    @property
    def rollouts(self) -> int:
        return self.scored + self.failed

    @property
    def mean_reward(self) -> float | None:
        """A failure has no reward, and so does not count as 0."""
        return self._amounts["reward"] / self.scored if self.scored else None

    @property
    def failure_rate(self) -> float | None:
        return self.failed / self.rollouts if self.rollouts else None

    @property
    def always(self) -> int | None:
        """One reward alone shows nothing about a task."""
        if self.scored < 2:
            return None
        return 0 if self._amounts["zeros"] == self.scored else 1 if self._amounts["ones"] == self.scored else None

    @property
    def mean_duration_s(self) -> float | None:
        return self._mean("duration_s")

    @property
    def mean_phases_s(self) -> dict[str, float | None]:
        """None for a phase that no rollout reported. With `other_s`, they add up to the mean duration."""
        phases = {phase: self._mean(phase) for phase in PHASES}
        whole_s = self.mean_duration_s
        # Harnesses round their timings, which leaves a remainder that means nothing.
        other_s = round((whole_s or 0) - sum(filter(None, phases.values())), 2)
        return phases | {"other_s": other_s if other_s > 0 else None}

    def _mean(self, name: str) -> float | None:
        return self._amounts[name] / self._amounts["timed"] if name in self._amounts else None


class Timeline:
    """A run's sums by when the rollouts ended. Its size is bounded however long the run is."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.interval_ms: int = stored.get("interval_ms", SHORTEST_INTERVAL_MS)
        # Keyed by how many intervals since the epoch.
        self._intervals = {int(number): Sums(amounts) for number, amounts in stored.get("intervals", {}).items()}

    def add(self, at: datetime, sums: Sums) -> None:
        self._add(int(at.timestamp() * 1000) // self.interval_ms, sums)
        while max(self._intervals) - min(self._intervals) >= MAX_INTERVALS:
            halves, self._intervals = self._intervals, {}
            self.interval_ms *= 2
            for number, half in halves.items():
                self._add(number // 2, half)

    def stored(self) -> dict[str, Any]:
        intervals = {str(number): sums.stored() for number, sums in self._intervals.items()}
        return {"interval_ms": self.interval_ms, "intervals": intervals}

    def __iter__(self) -> Iterator[tuple[datetime, Sums]]:
        """The start of each interval in which a rollout ended, and its sums."""
        for number in sorted(self._intervals):
            yield datetime.fromtimestamp(number * self.interval_ms / 1000, UTC), self._intervals[number]

    def _add(self, number: int, sums: Sums) -> None:
        self._intervals.setdefault(number, Sums({})).add(sums)
