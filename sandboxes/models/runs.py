"""Training runs, and the rollouts that their harnesses have recorded. Only `sandboxes.runs` writes these tables.

A run and each of its tasks carry their own sums, so that no page has to add up rollouts.
"""

from datetime import timedelta

from django.db import models
from django.db.models import Q
from django.utils import timezone

from sandboxes.models.snapshots import Status
from sandboxes.models.teams import Team

SILENT_AFTER = timedelta(minutes=10)
# Sorts a task without a reward before all others. Databases differ on where they put a null.
UNSCORED = -1e300


class RunState(models.TextChoices):
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"


class Outcome(models.TextChoices):
    """A reward above 0, one that is not, or the owner of a failure."""

    REWARDED = "rewarded"
    UNREWARDED = "unrewarded"
    PLATFORM = "platform"
    TASK = "task"
    POLICY = "policy"
    GRADER = "grader"


OWNERS = (Outcome.PLATFORM, Outcome.TASK, Outcome.POLICY, Outcome.GRADER)


class Run(models.Model):
    team = models.ForeignKey(Team, on_delete=models.PROTECT, related_name="+", db_index=False)
    # The harness's ID for it, which its sandboxes have as `run_id`. None once it is deleted, until its rows are gone.
    key = models.CharField(max_length=64, null=True)
    rollout_count = models.BigIntegerField(default=0)
    # Compressed, as they are stored.
    transcript_bytes = models.BigIntegerField(default=0)
    task_count = models.BigIntegerField(default=0)
    always_0_count = models.BigIntegerField(default=0)
    always_1_count = models.BigIntegerField(default=0)

    name = models.CharField(max_length=200)
    harness = models.CharField(max_length=64, default="")
    planned = models.BigIntegerField(null=True)
    state = models.CharField(max_length=16, choices=RunState, default=RunState.RUNNING)
    created_at = models.DateTimeField(default=timezone.now)
    # Earlier than `created_at` if a rollout or a sandbox of the run began before the first record arrived.
    started_at = models.DateTimeField(default=timezone.now)
    heard_at = models.DateTimeField(default=timezone.now)

    # See `sandboxes.runs.costs`.
    cost_due_at = models.DateTimeField(null=True)
    prices_version = models.CharField(max_length=64, default="")
    cost = models.JSONField(null=True)
    # See `sandboxes.runs.sums`.
    totals = models.JSONField(default=dict)
    timeline = models.JSONField(default=dict)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "key"], name="run_in_team")]
        indexes = [
            models.Index(fields=["team", "created_at"], name="run_listing"),
            models.Index(fields=["cost_due_at"], condition=Q(cost_due_at__isnull=False), name="run_to_cost"),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def shown_state(self) -> str:
        """A harness that was killed never says that its run is over."""
        is_silent = self.state == RunState.RUNNING and timezone.now() - self.heard_at > SILENT_AFTER
        return "silent" if is_silent else self.state


class RunTask(models.Model):
    run = models.ForeignKey(Run, on_delete=models.DO_NOTHING, related_name="tasks", db_index=False)
    name = models.CharField(max_length=255)
    created_at = models.DateTimeField(default=timezone.now)
    totals = models.JSONField(default=dict)

    # These follow from `totals`, and are columns so that an index can sort by them.
    rollout_count = models.BigIntegerField(default=0)
    mean_reward = models.FloatField(default=UNSCORED)
    failure_rate = models.FloatField(default=0)
    mean_duration_s = models.FloatField(default=0)
    # 0 or 1, if it has two or more rewards and all of them are that.
    always = models.SmallIntegerField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "name"], name="task_in_run")]
        indexes = [
            models.Index(fields=["run", column, "id"], name=f"tasks_by_{column}")
            for column in ("created_at", "rollout_count", "mean_reward", "failure_rate", "mean_duration_s")
        ]


class Rollout(models.Model):
    run = models.ForeignKey(Run, on_delete=models.DO_NOTHING, related_name="rollouts", db_index=False)
    # The harness's ID for it.
    key = models.CharField(max_length=64)
    task = models.ForeignKey(RunTask, on_delete=models.DO_NOTHING, related_name="rollouts", db_index=False)
    # Shared by the rollouts of one group, or by the nodes of one tree.
    group = models.CharField(max_length=64, null=True)
    index = models.IntegerField(null=True)
    parent_key = models.CharField(max_length=64, null=True)
    move = models.CharField(max_length=255, null=True)

    outcome = models.CharField(max_length=16, choices=Outcome)
    reward = models.FloatField(null=True)
    failure_message = models.TextField(default="")
    # For lists, which read no transcript.
    first_note = models.CharField(max_length=200, default="")
    step_count = models.IntegerField(default=0)
    sandbox_id = models.CharField(max_length=64, null=True)

    created_at = models.DateTimeField(default=timezone.now)
    ended_at = models.DateTimeField()
    duration_s = models.FloatField(null=True)
    start_s = models.FloatField(null=True)
    commands_s = models.FloatField(null=True)
    model_s = models.FloatField(null=True)
    grading_s = models.FloatField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "key"], name="rollout_in_run")]
        indexes = [
            models.Index(fields=["run", "created_at", "id"], name="rollout_listing"),
            models.Index(fields=["run", "outcome", "created_at", "id"], name="rollout_by_outcome"),
            models.Index(fields=["task", "created_at", "id"], name="rollout_of_task"),
            models.Index(fields=["run", "group", "created_at", "id"], name="rollout_of_group"),
        ]

    @property
    def failure_owner(self) -> str | None:
        return self.outcome if self.outcome in OWNERS else None

    @property
    def kept_state(self) -> "KeptState | None":
        """None unless a sandbox can start from it."""
        kept = getattr(self, "kept", None)
        snapshot = getattr(kept, "snapshot", None)
        return kept if snapshot and snapshot.status == Status.READY else None


class Transcript(models.Model):
    """A rollout's steps, patch and grading. The oldest make room for new ones, and their rollouts stay."""

    rollout = models.OneToOneField(Rollout, primary_key=True, on_delete=models.DO_NOTHING, related_name="transcript")
    run = models.ForeignKey(Run, on_delete=models.DO_NOTHING, related_name="+", db_index=False)
    format = models.SmallIntegerField()
    body = models.BinaryField()

    class Meta:
        indexes = [models.Index(fields=["run", "rollout"], name="transcript_of_run")]


class KeptState(models.Model):
    """The snapshot of a rollout's final state. A user may delete it sooner."""

    rollout = models.OneToOneField(Rollout, primary_key=True, on_delete=models.DO_NOTHING, related_name="kept")
    run = models.ForeignKey(Run, on_delete=models.DO_NOTHING, related_name="kept_states")
    # Without a constraint, which would cost a query whenever a pause's or a fork's snapshot is removed.
    snapshot = models.OneToOneField("Snapshot", on_delete=models.DO_NOTHING, db_constraint=False, related_name="+")
    until = models.DateTimeField(db_index=True)
