"""Periodic work. Each task is safe to run twice, even at the same time."""

from typing import Any

from celery import shared_task
from celery.signals import task_success

from sandboxes import bulk
from sandboxes.teams import accounts
from sandboxes.upkeep import checkpoints, cleanup, draining, health, reconciler, retention
from sandboxes.usage.recording import rollup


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
def run_bulk_job(job_id: str) -> None:
    bulk.run(job_id)


@shared_task
def tidy_console() -> None:
    bulk.settle()
    accounts.forget_expired()
