#!/usr/bin/env python
"""Django's management commands, on the data folder of `aenv up`: /var/lib/aenv, or AENV_DATA_DIR."""

import sys


def main() -> None:
    try:
        from django.core.management import execute_from_command_line
    except ImportError:
        sys.exit("Django is not installed here. Run `.venv/bin/python manage.py`, after `scripts/up` has made .venv.")
    import aenv_site.celery  # noqa: F401  (names the settings, and lets commands queue tasks)
    from aenv.errors import CommandError
    from aenv_common.settings import ConfigError
    from aenv_site.launcher.folder import mark_as_ours
    from aenv_site.setting_values import data_dir

    folder = data_dir()
    try:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            mark_as_ours(folder)
        except OSError:
            # Commands such as `check` work where there is no such folder.
            print(f"Cannot write to {folder}. For the database, use sudo or set AENV_DATA_DIR.", file=sys.stderr)
        execute_from_command_line()
    except (CommandError, ConfigError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
