"""Which rollouts' final states a run keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aenv.rollouts.recording.results import Rollout

# The server's limits.
MAX_COUNT = 1000
MAX_SECONDS = 30 * 86400


def is_unrewarded(rollout: Rollout[Any]) -> bool:
    return rollout.reward is None or rollout.reward <= 0


@dataclass(frozen=True)
class Keep:
    """Keeps the final states of the first `count` rollouts that `when` accepts, for `seconds` each."""

    count: int = 20
    seconds: int = 86400
    when: Callable[[Rollout[Any]], object] = is_unrewarded

    def __post_init__(self) -> None:
        for name, most in (("count", MAX_COUNT), ("seconds", MAX_SECONDS)):
            if type(value := getattr(self, name)) is not int or not 1 <= value <= most:
                raise ValueError(f"Keep takes a whole number from 1 to {most} as {name}, not {value!r}.")
        if not callable(self.when):
            raise TypeError(f"Keep takes a function of a rollout as when, not {self.when!r}.")
