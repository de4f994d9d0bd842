"""`python -m aenv_site.launcher.worker OPTION...`: a Celery worker that also keeps the schedule.

Celery's own `--beat` forks a process, which would outlive a worker that is killed and be joined by its successor's.
"""

import sys

from celery.beat import EmbeddedService
from celery.signals import worker_ready

from aenv_site.celery import app


@worker_ready.connect
def _start_schedule(**_: object) -> None:
    EmbeddedService(app, thread=True, scheduler_cls=app.conf.beat_scheduler).start()


app.start(["--quiet", "worker", *sys.argv[1:]])
