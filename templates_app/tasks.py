import time
from datetime import timedelta

from celery import shared_task
from django.conf import settings

from templates_app import builds, cache, images, jobs, queues
from templates_app.builder import pipeline, workshop
from templates_app.builder.sources import manifests, partials

# A task hands over to a new one after this long, so that the worker also takes the stale messages off the broker.
SHIFT_S = 30


@shared_task
def run_builds() -> None:
    shift_end_s = time.monotonic() + SHIFT_S
    if job := jobs.claim_next():
        # One message may stand for many builds, so each worker that finds work wakes another.
        queues.wake_if_due()
    while job:
        job.run(pipeline.run_build)
        job = jobs.claim_next() if time.monotonic() < shift_end_s else None
    queues.wake_if_due()


@shared_task
def settle_builds() -> None:
    builds.settle()


@shared_task
def tidy_builds() -> None:
    unused_for = timedelta(days=settings.AENV_BUILD_CACHE_DAYS)
    images.forget(unused_for)
    cache.forget(unused_for=unused_for)
    manifests.forget(unused_for)
    workshop.sweep_scratch()
    partials.trim(workshop.scratch_folder() / "blobs")
