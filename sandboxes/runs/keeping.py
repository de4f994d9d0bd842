"""The snapshots of rollouts' final states, which a harness hands over to be kept for a while."""

from datetime import timedelta

from django.db.models import QuerySet
from django.utils import timezone

from sandboxes import lifecycle, snapshots
from sandboxes.models import Sandbox, Snapshot, Status, Team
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


def kept_state(rollout: Rollout) -> KeptState | None:
    """None unless a sandbox can start from it."""
    kept = getattr(rollout, "kept", None)
    snapshot = getattr(kept, "snapshot", None)
    return kept if snapshot and snapshot.status == Status.READY else None


def open_copy(team: Team, run: Run, kept: KeptState) -> Sandbox:
    """It has no `run_id`, or it would count toward the run's cost, and end with the run."""
    metadata = {"copy_of": f"{run.key}/{kept.rollout.key}"}
    return lifecycle.create(team, kept.snapshot_id, lifecycle.Options(timeout_s=COPY_TIMEOUT_S, metadata=metadata))


def release(states: QuerySet[KeptState]) -> None:
    """The periodic clean-up frees their space. Copies that were opened go on."""
    if found := list(states.values_list("snapshot", flat=True)[:MAX_KEPT]):
        snapshots.discard(Snapshot.objects.filter(id__in=found))
        KeptState.objects.filter(snapshot__in=found).delete()
