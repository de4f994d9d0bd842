"""Lays out a tree search's nodes for a template, which cannot recurse as deep as a search can go."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sandboxes.models import Rollout

# A browser flattens lists that are nested some hundreds deep.
MAX_DEPTH = 40


@dataclass
class Line:
    rollout: Rollout
    depth: int
    # Its children are too deep for this page.
    is_cut: bool
    # How many levels deeper the next line is: 1, 0 or fewer.
    descent: int = 0

    @property
    def closed_lists(self) -> range:
        return range(-self.descent)


def lines_of(rollouts: Sequence[Rollout], top: str = "") -> list[Line]:
    """Depth first, from `top` or else from each root. A node whose parent was never recorded is a root."""
    by_key, children = {each.key: each for each in rollouts}, defaultdict(list)
    for each in rollouts:
        children[each.parent_key].append(each)
    # Last come all nodes, since those in a circle of parents are below no root.
    starts = (
        [by_key[top]] if top in by_key else [*(each for each in rollouts if each.parent_key not in by_key), *rollouts]
    )
    lines: list[Line] = []
    seen: set[str] = set()
    waiting = [(start, 0) for start in reversed(starts)]
    while waiting:
        rollout, depth = waiting.pop()
        if rollout.key not in seen:
            seen.add(rollout.key)
            below = children[rollout.key]
            waiting += [(child, depth + 1) for child in reversed(below)]
            if depth <= MAX_DEPTH:
                lines.append(Line(rollout, depth, is_cut=depth == MAX_DEPTH and bool(below)))
    for line, next_depth in zip(lines, [*(each.depth for each in lines[1:]), 0], strict=False):
        line.descent = next_depth - line.depth
    return lines
