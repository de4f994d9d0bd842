from celery import shared_task

from templates_app import builds, jobs
from templates_app.backend import backend


@shared_task
def run_builds() -> None:
    while job := jobs.claim_next():
        job.run()


@shared_task
def settle_builds() -> None:
    builds.settle()


@shared_task
def tidy_builds() -> None:
    backend().tidy()
