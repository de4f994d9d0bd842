"""Celery knows tasks by name, so a message that waits in the broker during an upgrade needs its name to stay."""

import errno
from datetime import timedelta
from pathlib import Path

from celery import Celery
from django.conf import settings
from django.utils import timezone

from aenv_site.celery import app
from aenv_site.workers.schedule import SharedSchedule
from sandboxes.models import Chore, Node, Sandbox, Team
from sandboxes.tasks import HAS_WORK
from sandboxes.upkeep import health

RELEASED_TASKS = {
    "aenv_site.collection.collect_store",
    *(f"sandboxes.tasks.{name}" for name in ("reconcile", "settle_lost", "drain", "take_checkpoints", "clean_up")),
    *(f"sandboxes.tasks.{name}" for name in ("roll_up_usage", "prune_usage", "run_bulk_job", "tidy_console")),
    *(f"templates_app.tasks.{name}" for name in ("run_builds", "settle_builds", "tidy_builds")),
}


def test_a_worker_knows_every_task_that_was_released_or_is_scheduled(monkeypatch):
    monkeypatch.setenv("CELERY_SKIP_CHECKS", "1")
    app.loader.import_default_modules()
    assert RELEASED_TASKS | settings.CELERY_BEAT_SCHEDULE.keys() <= app.tasks.keys()


def test_a_frequent_task_is_queued_only_while_it_has_work(db, monkeypatch):
    monkeypatch.setattr(health, "_noted_at_s", {})
    schedule, now = SharedSchedule(app, lazy=True), timezone.now()
    node = Node.objects.create(name="a", heard_at=now, fenced_after=timedelta(hours=1))
    size = {"cpu_count": 1, "memory_mib": 128, "disk_mib": 1}
    sandbox = Sandbox.objects.create(team=Team.objects.create(), node=node, state="running", end_at=now, **size)

    def queued_with(row, **changes):
        sent = []
        monkeypatch.setattr(app, "send_task", lambda task: sent.append(task.rpartition(".")[2]))
        type(row).objects.update(**changes)
        for task in HAS_WORK:
            schedule.apply_entry(schedule.Entry(name=task, task=task, schedule=3, app=app))
        row.save()
        return sent

    assert queued_with(sandbox, checkpoint_due_at=now + timedelta(hours=1)) == []
    assert set(Chore.objects.values_list("name", flat=True)) == HAS_WORK.keys()
    assert queued_with(sandbox, checkpoint_due_at=now) == ["take_checkpoints"]
    assert queued_with(sandbox, displaced=True) == queued_with(node, draining=True) == ["drain"]
    assert queued_with(node, leaving=True) == ["drain"]
    for change in ({"heard_at": now - timedelta(hours=1)}, {"revoked_at": now}, {"lost_at": now}):
        assert queued_with(node, **change) == ["settle_lost"]


def test_the_schedule_outlasts_a_full_disk(db, tmp_path, monkeypatch):
    scheduled = Celery(set_as_current=False, fixups=[], broker="filesystem://")
    scheduled.conf.broker_transport = "aenv_site.workers.broker:Transport"
    scheduled.conf.broker_transport_options = {"folder": str(tmp_path)}
    scheduled.conf.task_publish_retry = False
    schedule = SharedSchedule(scheduled)
    entry = schedule.Entry(name="chore", task="chore", schedule=5, app=scheduled)

    def write_to_full_disk(path, text):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(Path, "write_text", write_to_full_disk)
        schedule.apply_entry(entry)
    schedule.apply_entry(entry)
    assert [path.parent.name for path in tmp_path.glob("*/*.msg")] == ["queued"]
