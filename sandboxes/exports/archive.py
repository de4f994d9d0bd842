"""Writes an image of one layer as Docker 25 saves one: an OCI layout, with a `manifest.json` for `docker load`."""

import hashlib
import re
import tarfile
from collections.abc import Iterable
from datetime import datetime
from typing import IO, Any

import msgspec

from sandboxes.exports import spool
from sandboxes.models import Snapshot
from templates_app.builder.sources.oci import PLATFORM
from templates_app.models import DEFAULT_TAG

_MEDIA = "application/vnd.oci.image"
# Docker's rule for a part of a repository's name, which is stricter than ours.
_REPOSITORY = re.compile(r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*")


def image_name(snapshot: Snapshot) -> str:
    """Under `localhost`, so that it replaces no image from a registry, and is never looked for in one."""
    if snapshot.name and _REPOSITORY.fullmatch(snapshot.name):
        return f"localhost/{snapshot.name}:{'latest' if snapshot.tag == DEFAULT_TAG else snapshot.tag}"
    return f"localhost/{snapshot.id}:latest"


def write(out: IO[bytes], layer: Iterable[bytes], defaults: dict[str, Any], name: str, created: datetime) -> None:
    """`defaults` is the `config` of the image's configuration. The lists come last, so no tool loads a part."""
    for folder in ("blobs", "blobs/sha256"):
        out.write(_header(folder, 0, tarfile.DIRTYPE))
    layer_entry = _add_blob(out, "layer.v1.tar", layer)
    system, architecture = PLATFORM.split("/")
    platform = {"os": system, "architecture": architecture}
    config = {
        **platform,
        "created": created,
        "config": defaults,
        "rootfs": {"type": "layers", "diff_ids": [layer_entry["digest"]]},
        "history": [{"created": created, "created_by": "aenv snapshot export"}],
    }
    config_entry = _add_blob(out, "config.v1+json", [msgspec.json.encode(config)])
    manifest = _document("manifest", config=config_entry, layers=[layer_entry])
    manifest_entry = _add_blob(out, "manifest.v1+json", [msgspec.json.encode(manifest)])
    names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name.rpartition(":")[2]}
    for path, value in {
        "oci-layout": {"imageLayoutVersion": "1.0.0"},
        "index.json": _document("index", manifests=[manifest_entry | {"platform": platform, "annotations": names}]),
        "manifest.json": [{"Config": _path(config_entry), "RepoTags": [name], "Layers": [_path(layer_entry)]}],
    }.items():
        content = msgspec.json.encode(value)
        out.write(_header(path, len(content)) + content + _padding(len(content)))
    out.write(bytes(2 * tarfile.BLOCKSIZE))
    out.flush()


def _document(kind: str, **fields: Any) -> dict[str, Any]:
    return {"schemaVersion": 2, "mediaType": f"{_MEDIA}.{kind}.v1+json", **fields}


def _add_blob(out: IO[bytes], kind: str, pieces: Iterable[bytes]) -> dict[str, Any]:
    """Returns its descriptor. Its header is filled in afterwards, when the digest and the size are known."""
    header_at, digest, size = out.tell(), hashlib.sha256(), 0
    out.write(bytes(tarfile.BLOCKSIZE))
    for piece in pieces:
        digest.update(piece)
        size += len(piece)
        spool.append(out, piece)
    out.write(_padding(size))
    descriptor = {"mediaType": f"{_MEDIA}.{kind}", "digest": f"sha256:{digest.hexdigest()}", "size": size}
    end = out.tell()
    out.seek(header_at)
    out.write(_header(_path(descriptor), size))
    out.seek(end)
    return descriptor


def _path(descriptor: dict[str, Any]) -> str:
    return "blobs/" + descriptor["digest"].replace(":", "/")


def _header(path: str, size: int, kind: bytes = tarfile.REGTYPE) -> bytes:
    header = tarfile.TarInfo(path)
    header.size, header.type, header.mode = size, kind, 0o755 if kind == tarfile.DIRTYPE else 0o644
    # In GNU's format it is one block, whatever the size.
    return header.tobuf(tarfile.GNU_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
