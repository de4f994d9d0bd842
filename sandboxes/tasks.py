"""Periodic work. Each task is safe to run twice, and beside itself."""

from celery import shared_task

from sandboxes import cleanup, reconciler
from sandboxes.usage import rollup


@shared_task
def reconcile() -> None:
    reconciler.reconcile()


@shared_task
def clean_up() -> None:
    cleanup.clean_up()


@shared_task
def roll_up_usage() -> None:
    rollup.roll_up()


@shared_task
def prune_usage() -> None:
    rollup.prune()
