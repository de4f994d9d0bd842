from datetime import timedelta

from celery import shared_task
from django.conf import settings

from templates_app import builds, cache, images, jobs
from templates_app.builder import pipeline, workshop


@shared_task
def run_builds() -> None:
    while job := jobs.claim_next():
        job.run(pipeline.run_build)


@shared_task
def settle_builds() -> None:
    builds.settle()


@shared_task
def tidy_builds() -> None:
    unused_for = timedelta(days=settings.AENV_BUILD_CACHE_DAYS)
    images.forget(unused_for)
    cache.forget(unused_for=unused_for)
    workshop.sweep_scratch()
