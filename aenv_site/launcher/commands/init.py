"""`aenv init`: makes a cluster's database and object store ready for this release."""

import logging
import os
from pathlib import Path

from django.conf import settings as django_settings
from django.db import Error as DatabaseError

from aenv.connection import API_KEY_NAME
from aenv.errors import CommandError
from aenv_common.store.objects import check_access, open_store
from aenv_site.launcher import settings
from aenv_site.launcher.commands import explained
from aenv_site.launcher.folder import DataFolder
from aenv_site.provision import host

logger = logging.getLogger("aenv.init")


@explained()
def init(data_dir: Path) -> None:
    settings.check_shared()
    later_templates, chosen_key = settings.later_templates(), settings.first_key()
    cpu_count = settings.builtin_cpu_count()
    if os.geteuid() != 0:
        raise CommandError("`aenv init` builds the built-in templates' images, which takes root. Run it with sudo.")
    folder = DataFolder(data_dir.resolve())
    settings.set_up_django(folder.path)
    from aenv_site.launcher import builtin_templates, control
    from sandboxes.teams import bootstrap

    check_access(open_store(django_settings.AENV_STORE_URL))
    try:
        with control.init_lock():
            control.migrate()
            if (key := bootstrap.issue_first_key(folder.path / API_KEY_NAME, chosen_key)) and not chosen_key:
                print(f"The first operator's key, shown once: {key}", flush=True)
            host.install(host.BUILD_NEEDS, logger.info)
            for name in ("base", *later_templates):
                builtin_templates.register(name, cpu_count, logger.info)
    except DatabaseError as error:
        raise CommandError(f"The database failed: {str(error).strip()}. Check AENV_DATABASE_URL.") from error
    finally:
        folder.remove_run_folder()
    logger.info("The database and the built-in templates are ready. Start replicas with `aenv serve`.")
