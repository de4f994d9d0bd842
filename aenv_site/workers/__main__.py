"""`python -m aenv_site.workers OPTION...`: `celery worker`, except that `--beat` keeps the schedule in a thread.

Celery's own `--beat` forks a process, which would outlive a worker that is killed and then run beside its successor's.
"""

import sys

from aenv_site.startup import fast_imports

with fast_imports():
    import celery.bin.celery  # noqa: F401  (`app.start` would import it)
    from celery.beat import Service
    from celery.signals import worker_ready

    from aenv_site.celery import app
    from sandboxes.db.threads import repeat

    app.loader.import_default_modules()

RESTART_DELAY_S = 0.5


@worker_ready.connect
def _start_schedule(**_: object) -> None:
    if "--beat" in sys.argv:
        # A new service each time, since one that has failed has lost the entry that it was queuing.
        repeat("schedule", lambda: Service(app, scheduler_cls=app.conf.beat_scheduler).start(), RESTART_DELAY_S)


app.start(["--quiet", "worker", *(option for option in sys.argv[1:] if option != "--beat")])
