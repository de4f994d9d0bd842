"""The Celery application: `celery -A aenv_site.celery worker --beat`."""

import os

from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "aenv_site.settings")

app = Celery("aenv")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
# Requests run in threads, and a thread that has chosen no application uses the default one.
app.set_default()
