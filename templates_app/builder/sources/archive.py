"""An uploaded image: what `docker save` writes, or an OCI layout in a tar."""

import hashlib
import io
import itertools
import posixpath
import stat
import tempfile
from functools import partial
from pathlib import Path
from typing import IO, Annotated

from msgspec import Meta, Struct

from aenv_common.erofs.nodes import Node
from templates_app.builder.imaging import tars
from templates_app.builder.imaging.contents import Contents
from templates_app.builder.imaging.tree import Budget, HardLink
from templates_app.builder.sources import oci
from templates_app.errors import BuildError

NAME = "The archive's image"
MAX_ENTRIES = 5000
HOW_TO_MAKE = "Make it with `docker save`, or with `tar -C LAYOUT -c .` from an OCI layout."
ONE_IMAGE = "The archive holds {} images. Save exactly one."


class _SavedImage(Struct, rename="pascal"):
    config: str
    layers: Annotated[list[str], Meta(max_length=oci.MAX_LAYERS)] | None = None


class Archive:
    """Names are looked up among the archive's own entries, never on the host."""

    def __init__(self, plain: Path, budget: Budget) -> None:
        self._folder = plain.parent
        self._entries = dict(itertools.islice(tars.read_entries(plain, budget), MAX_ENTRIES + 1))
        if len(self._entries) > MAX_ENTRIES:
            raise BuildError(f"The archive has over {MAX_ENTRIES} entries, so it is no image. {HOW_TO_MAKE}")

    def image(self, digest: str) -> oci.Image:
        """`digest` is the archive's own, since `docker save` gives none for the image."""
        if ("manifest.json",) in self._entries:
            saved = oci.parse(self._read("manifest.json"), list[_SavedImage], "The archive's manifest.json")
            if len(saved) != 1:
                raise BuildError(ONE_IMAGE.format(len(saved)))
            defaults = oci.read_defaults(self._read(saved[0].config), NAME)
            return oci.Image(digest, defaults, [self._layer(name) for name in saved[0].layers or []])
        if ("index.json",) not in self._entries:
            raise BuildError(f"The archive has neither manifest.json nor index.json at its top. {HOW_TO_MAKE}")
        index = self._read("index.json")
        listed = oci.parse(index, oci.Manifest, "The archive's index.json").manifests or []
        images = {entry.digest for entry in listed if entry.platform is None}
        if len(images) > 1:
            raise BuildError(ONE_IMAGE.format(len(images)))
        return oci.select_image(self, index, NAME)

    def manifest(self, digest: str) -> bytes:
        raw = self._read(_blob_name(digest))
        oci.check_digest(io.BytesIO(raw), digest)
        return raw

    def blob(self, descriptor: oci.Descriptor) -> IO[bytes]:
        file = self._open(_blob_name(descriptor.digest))
        try:
            oci.check_digest(file, descriptor.digest)
        except BuildError:
            file.close()
            raise
        return file

    def _layer(self, name: str) -> oci.Layer:
        """The digest is computed, since nothing vouches for a name in the archive."""
        digest = hashlib.sha256()
        with Contents() as contents:
            for piece in contents.pieces(self._find(name)):
                digest.update(piece)
        return oci.Layer(f"sha256:{digest.hexdigest()}", partial(self._open, name))

    def _read(self, name: str) -> bytes:
        with self._open(name) as file:
            return file.read(oci.MAX_DOCUMENT_BYTES + 1)

    def _open(self, name: str) -> IO[bytes]:
        node = self._find(name)
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (the caller closes it)
        with Contents() as contents:
            file.writelines(contents.pieces(node))
        file.seek(0)
        return file

    def _find(self, name: str) -> Node:
        # `docker save` stores a repeated layer as a link to the first.
        for _ in range(8):
            item = self._entries.get(tars.split_path(name))
            if isinstance(item, HardLink):
                name = "/".join(item.to)
            elif item is not None and stat.S_ISLNK(item.mode):
                name = posixpath.join(posixpath.dirname(name), item.target)
            elif item is not None and stat.S_ISREG(item.mode):
                return item
        raise BuildError(f"The archive refers to {name[:200]!r}, which is not a file in it.")


def _blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")
