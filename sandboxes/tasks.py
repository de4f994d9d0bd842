"""Periodic work. Each task is safe to run twice, and beside itself."""

from celery import shared_task

from sandboxes import cleanup, reconciler


@shared_task
def reconcile() -> None:
    reconciler.reconcile()


@shared_task
def clean_up() -> None:
    cleanup.clean_up()
