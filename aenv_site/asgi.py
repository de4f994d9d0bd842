"""What Daphne serves: `daphne aenv_site.asgi:application`."""

from django.core.asgi import get_asgi_application

import aenv_site.celery  # noqa: F401  (names the settings, and lets views queue tasks)
from aenv_site.request_threads import ReusedThreads

application = ReusedThreads(get_asgi_application())

from sandboxes import expiry  # noqa: E402  (models can be imported only once Django is set up)

expiry.start_watching()
