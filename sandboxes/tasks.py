"""Periodic work. Each task is safe to run twice, even at the same time."""

from typing import Any

from celery import shared_task
from celery.signals import task_prerun, task_success
from django.db import close_old_connections

from sandboxes import bulk
from sandboxes.runs import costs
from sandboxes.runs import retention as run_retention
from sandboxes.teams import accounts
from sandboxes.upkeep import checkpoints, cleanup, draining, failover, health, reconciler, retention
from sandboxes.usage.recording import rollup

# The tasks that come round most often seldom have anything to do, and to ask costs much less than to queue them.
HAS_WORK = {
    "sandboxes.tasks.settle_lost": failover.has_work,
    "sandboxes.tasks.drain": draining.has_work,
    "sandboxes.tasks.take_checkpoints": checkpoints.any_due,
    "sandboxes.tasks.cost_runs": costs.any_due,
}


@task_prerun.connect
def _check_connection(sender: Any, **_: object) -> None:
    """A thread keeps its connection between tasks, and so may have sat idle through a restart of the database."""
    if not sender.request.is_eager:
        close_old_connections()


@task_success.connect
def _note_done(sender: Any, **_: object) -> None:
    health.note_done(sender.name)


@shared_task
def reconcile() -> None:
    reconciler.reconcile()


@shared_task
def settle_lost() -> None:
    reconciler.settle_lost()


@shared_task
def drain() -> None:
    draining.drain_nodes()


@shared_task
def take_checkpoints() -> None:
    checkpoints.take_due()


@shared_task
def clean_up() -> None:
    cleanup.clean_up()


@shared_task
def roll_up_usage() -> None:
    rollup.roll_up()


@shared_task
def prune_usage() -> None:
    rollup.prune()


@shared_task
def prune_history() -> None:
    retention.prune()


@shared_task
def cost_runs() -> None:
    costs.refresh_due()


@shared_task
def tidy_runs() -> None:
    costs.note_new_prices()
    run_retention.prune()


@shared_task
def run_bulk_job(job_id: str) -> None:
    bulk.run(job_id)


@shared_task
def tidy_console() -> None:
    bulk.settle()
    accounts.forget_expired()
