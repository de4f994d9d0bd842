"""The public addresses of all nodes and replicas. Each lease carries them, and the node closes them to sandboxes."""

import logging
import threading
import time
from collections.abc import Collection
from datetime import datetime, timedelta
from functools import lru_cache

from django.db import Error, connection
from django.utils import timezone

from aenv_common.addresses import own_public_addresses
from sandboxes.models import ClusterAddress

logger = logging.getLogger(__name__)

RENEW_AFTER = timedelta(hours=1)
# A cloud hands the address of a host that has gone to somebody else.
FORGET_AFTER = timedelta(days=1)
# Without this, each heartbeat would read a row for every node.
_REREAD_AFTER_S = 2
_ANNOUNCE_EVERY_S = 10


def exchange(own: Collection[str]) -> tuple[str, ...]:
    """Notes one host's addresses, and returns those of all hosts."""
    now, known = timezone.now(), _known(time.monotonic() // _REREAD_AFTER_S)
    if due := {address for address in own if address not in known or now - known[address] > RENEW_AFTER}:
        rows = [ClusterAddress(address=address, seen_at=now) for address in sorted(due)]
        ClusterAddress.objects.bulk_create(
            rows, update_conflicts=True, unique_fields=["address"], update_fields=["seen_at"]
        )
        ClusterAddress.objects.filter(seen_at__lt=now - FORGET_AFTER).delete()
        _known.cache_clear()
    return tuple(sorted({*known, *own}))


def start_announcing() -> None:
    """Every web process runs this, because a load balancer may send a replica no heartbeat at all."""
    threading.Thread(target=_announce, name="addresses", daemon=True).start()


def _announce() -> None:
    while True:
        try:
            exchange(own_public_addresses())
        except Exception as error:
            logger.warning("Could not note this host's addresses: %s", error, exc_info=not isinstance(error, Error))
        connection.close()
        time.sleep(_ANNOUNCE_EVERY_S)


@lru_cache(maxsize=1)
def _known(_period: float) -> dict[str, datetime]:
    recent = ClusterAddress.objects.filter(seen_at__gte=timezone.now() - FORGET_AFTER)
    return dict(recent.values_list("address", "seen_at"))
