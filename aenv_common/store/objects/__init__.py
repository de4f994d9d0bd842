"""Object stores: a folder, S3, or either of those through the control plane."""

import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from aenv_common.store.errors import StorageError, StoreUnavailable
from aenv_common.store.objects.base import ObjectStore, is_key, overlapped
from aenv_common.store.objects.folder import FolderStore

__all__ = ["ObjectStore", "check_access", "is_key", "open_store", "overlapped"]


def open_store(url: str, token: str | None = None) -> ObjectStore:
    """The store at `/folder`, `file:///folder`, `s3://bucket/prefix` or (with a node's token) `http(s)://...`."""
    if url.startswith("/"):
        return FolderStore(Path(url))
    parts = urlsplit(url)
    if parts.scheme == "file" and not parts.netloc and parts.path.startswith("/"):
        return FolderStore(Path(unquote(parts.path)))
    # Both are imported late: boto3 is slow to load, and a node that does not use it need not have it.
    if parts.scheme == "s3" and parts.netloc:
        from aenv_common.store.objects.s3 import S3Store

        return S3Store(parts)
    if parts.scheme in ("http", "https") and parts.hostname:
        from aenv_common.store.objects.gateway import GatewayStore

        return GatewayStore(parts, token)
    raise StorageError("The object store's URL must be an absolute path, file:///folder or s3://bucket/prefix.")


def check_access(store: ObjectStore) -> None:
    """Tries each kind of request, so that a wrong policy shows at once and not when a build or a collection fails."""
    # Collection deletes a hint that has no layer, should this be interrupted.
    key = f"hints/probe-{os.urandom(8).hex()}"
    step = "read a missing object, which S3 refuses without s3:ListBucket"
    try:
        store.get(key)
        step = "write an object"
        store.put(key, b"probe")
        step = "read part of an object that it has just written"
        if store.get_range(key, 1, 4) != b"rob":
            raise StoreUnavailable("The answer was wrong.")
        step = "list objects"
        next(store.list("collection"), None)
        step = "delete an object"
        store.delete([key])
    except StoreUnavailable as error:
        raise StoreUnavailable(f"aenv could not {step}. {error}") from error
