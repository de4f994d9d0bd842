"""The snapshots of rollouts' final states, which a harness hands over to be kept for a while."""

from datetime import timedelta

from django.db.models import QuerySet
from django.utils import timezone

from aenv_common.api.errors import NotFound
from sandboxes import lifecycle, snapshots
from sandboxes.models import Sandbox, Snapshot
from sandboxes.models.runs import KeptState, Rollout, Run

MAX_KEPT = 1000
MAX_SECONDS = 30 * 86400
COPY_TIMEOUT_S = 3600


def keep(run: Run, rollout: Rollout, reference: str, seconds: int) -> str | None:
    """Returns why not, if it cannot be kept. The caller holds the run's row."""
    snapshot = snapshots.find(run.team, reference)
    if snapshot is None:
        return "The team has no such snapshot."
    if KeptState.objects.filter(snapshot=snapshot).exists():
        return "The snapshot is kept for another rollout."
    if run.kept_states.count() >= MAX_KEPT:
        return f"A run keeps at most {MAX_KEPT:,} states."
    # Under its old name, its harness would remove it with the run's other checkpoints.
    snapshots.give_name(run.team, snapshot, f"kept-{run.key}".lower(), str(rollout.id))
    KeptState.objects.create(
        rollout=rollout, run=run, snapshot=snapshot, until=timezone.now() + timedelta(seconds=seconds)
    )
    return None


def open_copy(run: Run, rollout: Rollout) -> Sandbox:
    """It has no `run_id`, or it would count toward the run's cost, and end with the run."""
    if rollout.kept_state is None:
        raise NotFound("The rollout's final state was not kept, or its time is over.")
    options = lifecycle.Options(timeout_s=COPY_TIMEOUT_S, metadata={"copy_of": f"{run.key}/{rollout.key}"})
    return lifecycle.create(run.team, rollout.kept_state.snapshot_id, options)


def release(states: QuerySet[KeptState]) -> None:
    """The periodic clean-up frees their space. Copies that were opened go on."""
    if found := list(states.values_list("snapshot", flat=True)[:MAX_KEPT]):
        snapshots.discard(Snapshot.objects.filter(id__in=found))
        KeptState.objects.filter(snapshot__in=found).delete()
