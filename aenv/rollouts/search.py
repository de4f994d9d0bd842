"""Search over a sandbox's states. Each node is a checkpoint, so no move is ever played twice."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from aenv.display import trees
from aenv.rollouts.episodes import Episode
from aenv.rollouts.failures import Failure
from aenv.rollouts.groups import Attempt, attempt
from aenv.rollouts.recording.results import Place, Rollout
from aenv.rollouts.runs import Checkpoint, Run, gather
from aenv.rollouts.steps import Step
from aenv.rollouts.tasks import Script, Task, save_set_up, set_up, wait_for_template


@dataclass(frozen=True)
class Move:
    name: str
    play: Script


@dataclass(eq=False)
class Node:
    """The state after one move. It has either a score or a failure."""

    name: str
    parent: "Node | None" = field(repr=False)
    score: float | None
    # None once it is pruned, or if its move failed or broke the sandbox.
    checkpoint: Checkpoint | None
    failure: Failure | None = None
    # The steps of this node's move, without its ancestors'.
    transcript: list[Step] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list, repr=False)
    # The move as a rollout, with what explains its score.
    rollout: Rollout[Any] | None = field(default=None, repr=False)

    @property
    def path(self) -> list["Node"]:
        """The moves that lead from the root to it."""
        nodes, node = [], self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def walk(self) -> Iterator["Node"]:
        """This node and its descendants, breadth first."""
        nodes = [self]
        for node in nodes:
            yield node
            nodes += node.children


class Tree:
    def __init__(self, run: Run, task: Task, root: Node, place: Place | None = None) -> None:
        self.run, self.task, self.root = run, task, root
        self._place = place or run.recorder.new_group("tree")

    @classmethod
    async def plant(cls, run: Run, task: Task) -> "Tree":
        """Sets the task up, and scores it as it stands."""
        place = replace(run.recorder.new_group("tree"), move=task.name)
        async with AsyncExitStack() as stack:
            try:
                await wait_for_template(run, task)
                await stack.enter_async_context(run.slots)
                episode = await stack.enter_async_context(set_up(run, task))
                checkpoint = await save_set_up(run, task, episode)
            except Exception as error:
                run.recorder.add_unstarted(task.name, error, place)
                raise
            async with Attempt(run, task, episode, group=place) as root:
                verdict = await root.judge()
        return cls(run, task, Node(task.name, None, verdict.reward, checkpoint, rollout=root.rollout), place)

    @property
    def best(self) -> Node:
        """The node with the highest score, and among equals the fewest moves."""
        return max((node for node in self.root.walk() if node.score is not None), key=_score)

    async def expand(self, node: Node, moves: Sequence[Move]) -> list[Node]:
        """Plays each move in a fork of `node`, then saves and scores it."""
        if node.checkpoint is None:
            raise ValueError(f"Node {node.name!r} has failed or been pruned, so there is nothing to fork.")
        children = await gather(self._child(node, node.checkpoint, move) for move in moves)
        node.children += children
        return children

    async def prune(self, node: Node) -> None:
        """Frees a node's checkpoint. Its score stays, and its children can still be expanded."""
        checkpoint, node.checkpoint = node.checkpoint, None
        # The root's checkpoint is the set-up, which a grader may go on forking.
        if checkpoint and not (node is self.root and checkpoint.baseline and checkpoint.baseline.is_forked):
            await self.run.discard(checkpoint)

    def render(self) -> str:
        best = self.best

        def describe(node: Node) -> str:
            return f"{node.name}  {node.failure or f'{node.score:.3g}'}{'  <- best' if node is best else ''}"

        return "\n".join(trees.lines(self.root, lambda node: node.children, describe))

    async def _child(self, parent: Node, start: Checkpoint, move: Move) -> Node:
        async def play(episode: Episode) -> Checkpoint:
            await (episode.run(move.play) if isinstance(move.play, str) else move.play(episode))
            return await self.run.checkpoint(episode)

        place = replace(self._place, parent_id=parent.rollout.id if parent.rollout else None, move=move.name)
        rollout = await attempt(self.run, self.task, start, play, place=place)
        child = Node(move.name, parent, rollout.reward, rollout.result, rollout.failure, rollout.transcript)
        child.rollout = rollout
        if child.failure:
            await self.prune(child)
        return child


def _score(node: Node) -> float:
    assert node.score is not None
    return node.score


async def best_first(
    tree: Tree,
    propose: Callable[[Node], Awaitable[Sequence[Move]]],
    *,
    target: float = 1.0,
    max_moves: int = 100,
    beam: int = 16,
) -> Node:
    """Expands the best node not yet expanded, until one reaches `target` or `max_moves` are played. Returns the best.

    Only the `beam` best of the waiting nodes, and the best of all, keep their checkpoints.
    """
    if beam < 1:
        raise ValueError(f"beam must be at least 1, not {beam}.")
    waiting = [node for node in tree.root.walk() if node.checkpoint and not node.children]
    while waiting and max_moves > 0 and _score(tree.best) < target:
        waiting.remove(node := max(waiting, key=_score))
        moves = (await propose(node))[:max_moves]
        max_moves -= len(moves)
        waiting += [child for child in await tree.expand(node, moves) if child.checkpoint]
        waiting = sorted(waiting, key=_score, reverse=True)[:beam]
        kept = {*waiting, tree.best}
        await gather(tree.prune(each) for each in tree.root.walk() if each.checkpoint and each not in kept)
    return tree.best
