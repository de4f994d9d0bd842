"""`aenv collect`."""

from pathlib import Path

from django.db import Error as DatabaseError

from aenv.connection import Connection
from aenv.errors import CommandError
from aenv_common.store.errors import StorageError
from aenv_site.launcher.commands import explained
from aenv_site.launcher.settings import set_up_django


@explained()
def collect(data_dir: Path, grace_s: int | None, full: bool) -> None:
    # Refuses a folder that holds no instance, whose empty database would refer to nothing in the store.
    Connection.load(data_dir, with_key=False)
    set_up_django(data_dir.resolve())
    from aenv_site.workers.collection import collect_now

    try:
        collected = collect_now(grace_s, full=full)
    except (StorageError, DatabaseError) as error:
        raise CommandError(f"Nothing was collected. {error}") from error
    print(
        f"Freed {collected.freed_bytes / 2**20:.1f} MiB: {collected.deleted_layers} layers and "
        f"{collected.deleted_chunks} chunks. {collected.waiting_layers} unused layers are not due yet."
    )
