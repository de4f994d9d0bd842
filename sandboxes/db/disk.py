"""Whether the database has run out of disk."""

import shutil
import sqlite3

from django.conf import settings
from django.db import connection

FULL = "The database's disk is full. Free some space on it, or enlarge it."
# SQLite needs about this much to grow its write-ahead log.
_LEAST_FREE_BYTES = 2**20
_POSTGRESQL_DISK_FULL = "53100"


def is_full() -> bool:
    """Only SQLite's disk can be seen from here."""
    return connection.vendor == "sqlite" and shutil.disk_usage(settings.AENV_DATA_DIR).free < _LEAST_FREE_BYTES


def explains(error: Exception) -> bool:
    """SQLite reports a full disk under several codes, such as "I/O error" and "cannot open"."""
    cause = error.__cause__
    return (
        getattr(cause, "sqlstate", None) == _POSTGRESQL_DISK_FULL
        or getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        or is_full()
    )
