"""Frees what nothing refers to in the object store. It spans both apps and the nodes, which is why it lives here."""

import logging
from datetime import timedelta

from celery import shared_task
from django.conf import settings
from django.utils import timezone

from aenv_common.api.errors import ApiError
from aenv_common.store.collect import Collected, collect
from aenv_common.store.errors import StorageError
from aenv_common.store.objects import open_store
from sandboxes import snapshots
from sandboxes.models import Node
from sandboxes.nodes.client import NodeClient
from sandboxes.usage import store as store_usage
from templates_app import cache

logger = logging.getLogger(__name__)

# Until then a silent node may still be running sandboxes whose snapshots have been deleted.
NODE_GONE_AFTER = timedelta(days=1)


def collect_now(grace_s: int | None = None, *, full: bool = False) -> Collected:
    """Raises `StorageError` with the reason if it cannot be done safely."""
    grace_s = settings.AENV_COLLECTION_GRACE_S if grace_s is None else grace_s
    store = open_store(settings.AENV_STORE_URL)
    # First, because it does not depend on the nodes answering.
    store_usage.record_requests(store)
    collected = collect(store, _roots, grace_s, full=full)
    store_usage.record_size(collected.stored_bytes)
    return collected


# Queued messages, and the replicas that a rolling upgrade has not reached, know the task by this name.
@shared_task(name="aenv_site.collection.collect_store")
def collect_store() -> None:
    try:
        collected = collect_now()
    except StorageError as error:
        logger.warning("The object store was not collected. %s", error)
        return
    if collected.freed_bytes:
        logger.info("Collection freed %d bytes in the object store.", collected.freed_bytes)


def _roots() -> set[str]:
    # A create hands layers from the database to a node, and a capture hands them back. Reading the database on
    # both sides of the nodes catches one that is on its way in either direction.
    layers = _recorded()
    for node in Node.objects.filter(heard_at__gt=timezone.now() - NODE_GONE_AFTER, lost_at=None):
        try:
            layers.update(NodeClient(node).layers())
        except ApiError as error:
            raise StorageError(f"Collection must know what every node uses. {error}") from error
    return layers | _recorded()


def _recorded() -> set[str]:
    return cache.referenced_layers() | snapshots.referenced_layers()
