"""Gets a snapshot's changed files from a hidden sandbox, since only a guest may read what a guest wrote.

That sandbox boots from the snapshot's disk. So it has today's daemon, and none of the snapshot's processes.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from django.db import connection

from aenv_common.api.errors import ApiError, NotFound
from aenv_common.protocol.messages import FILES_ONLY_ENV
from sandboxes import lifecycle
from sandboxes.db import leases
from sandboxes.db.threads import run_round
from sandboxes.lifecycle import placement
from sandboxes.lifecycle.adjusting import try_extend
from sandboxes.lifecycle.creating import restore_of
from sandboxes.lifecycle.starting import insert, start_new
from sandboxes.lifecycle.transitions import after
from sandboxes.limits import scaled
from sandboxes.models import Sandbox, Snapshot
from sandboxes.network import Network
from sandboxes.nodes.client import NodeClient, Unreachable
from sandboxes.states import Reason

# The sandbox expires this long after the exporting process has died.
LIFETIME_S = 60


@contextmanager
def changes_of(snapshot: Snapshot) -> Iterator[Iterator[bytes]]:
    """The pieces of an OCI layer, to lay over the snapshot's root image."""
    with _booted(snapshot) as sandbox:
        try:
            with NodeClient(sandbox.node).export_changes(sandbox.id) as pieces:
                yield pieces
        except Unreachable as error:
            message = f"Node {sandbox.node.name!r} stopped sending the snapshot's files ({error.why}). Try again."
            raise ApiError(502, f"{message} If it happens again, see that node's log.") from error


@contextmanager
def _booted(snapshot: Snapshot) -> Iterator[Sandbox]:
    assert snapshot.team is not None
    search, lifetime_s = placement.Search(snapshot, memory=False), int(scaled(LIFETIME_S).total_seconds())
    sandbox = Sandbox(
        team=snapshot.team,
        node=search.first(),
        source=snapshot,
        hidden=True,
        hibernate_after_s=0,
        network_options=msgspec.to_builtins(Network(allow_internet_access=False)),
        end_at=after(lifetime_s),
        settle_by=leases.fresh_deadline(),
        **snapshot.shape() | {"env": FILES_ONLY_ENV},
    )
    done = threading.Event()

    def keep_alive() -> None:
        while not done.wait(LIFETIME_S / 6):
            run_round("export", lambda: try_extend(sandbox, lifetime_s))
        connection.close()

    insert([sandbox])
    try:
        with leases.held(sandbox):
            source = restore_of(snapshot, snapshot.machine, memory=False)
            start_new(sandbox, source, search, lifetime_s, Reason.REQUESTED)
        threading.Thread(target=keep_alive, daemon=True).start()
        yield sandbox
    finally:
        done.set()
        with suppress(NotFound):
            lifecycle.kill(Sandbox.objects.get(id=sandbox.id))
