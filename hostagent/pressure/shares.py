"""Which sandbox is to blame for a shortage."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Use:
    amount: float
    # The size that the sandbox asked for. Shares are in proportion to it.
    size: float


@dataclass(frozen=True)
class Excess(Generic[T]):
    user: T
    amount: float
    share: float


def furthest_over_share(uses: Mapping[T, Use], capacity: float) -> Excess[T] | None:
    """`capacity` is what there is for them all. If there is none, something else has taken it, and none is to blame."""
    if capacity <= 0:
        return None
    sizes = sum(use.size for use in uses.values())
    excesses = (Excess(user, use.amount, capacity * use.size / sizes) for user, use in uses.items())
    over = (each for each in excesses if each.amount > each.share)
    return max(over, key=lambda each: each.amount - each.share, default=None)
