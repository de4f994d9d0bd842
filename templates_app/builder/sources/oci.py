"""The OCI image format's documents, and the way from an index down to this machine's image."""

import codecs
import hashlib
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import IO, Annotated, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from templates_app.errors import BuildError

DIGEST = r"(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})"
MAX_DOCUMENT_BYTES = 4 << 20
MAX_LAYERS = 512
MAX_INDEX_DEPTH = 4
PLATFORM = "linux/" + {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())

Document = TypeVar("Document")


class Platform(Struct):
    os: str = ""
    architecture: str = ""
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"[:40]


class Descriptor(Struct, rename="camel"):
    digest: Annotated[str, Meta(pattern=rf"\A{DIGEST}\Z")]
    size: Annotated[int, Meta(ge=0)] = 0
    media_type: str = ""
    platform: Platform | None = None


class Manifest(Struct, rename="camel"):
    """An image's manifest or, if it has `manifests`, an index."""

    schema_version: int = 2
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: Annotated[list[Descriptor], Meta(max_length=MAX_LAYERS)] = []


class HealthConfig(Struct, rename="pascal"):
    """Docker's addition to the format. Times are in nanoseconds, and 0 means the default."""

    test: list[str] | None = None
    interval: int = 0
    timeout: int = 0
    retries: int = 0
    start_period: int = 0
    start_interval: int = 0


class Defaults(Struct, rename="pascal"):
    user: str | None = None
    working_dir: str | None = None
    env: list[str] | None = None
    # Docker reads a string as a list of one.
    entrypoint: list[str] | str | None = None
    cmd: list[str] | str | None = None
    healthcheck: HealthConfig | None = None


class ImageConfig(Platform):
    config: Defaults | None = None


class Source(Protocol):
    def manifest(self, digest: str) -> bytes: ...

    def blob(self, descriptor: Descriptor) -> IO[bytes]:
        """The blob as a file that is open at its start, and has been checked against its digest."""


@dataclass(frozen=True)
class Layer:
    digest: str
    # Gives the tar, compressed or not, once it has been checked against the digest.
    open: Callable[[], IO[bytes]]


@dataclass(frozen=True)
class Image:
    # The manifest's digest, which covers the configuration and every layer.
    digest: str
    defaults: Defaults
    layers: list[Layer]


def parse(raw: bytes, kind: type[Document], what: str) -> Document:
    if len(raw) > MAX_DOCUMENT_BYTES:
        raise BuildError(f"{what} is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB.")
    try:
        return msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BuildError(f"{what} is malformed: {error}.") from error


def is_digest(text: str) -> bool:
    return re.fullmatch(DIGEST, text) is not None


def check_digest(file: IO[bytes], digest: str) -> None:
    algorithm, _, expected = digest.partition(":")
    file.seek(0)
    if hashlib.file_digest(file, algorithm).hexdigest() != expected:  # type: ignore[call-overload]
        raise BuildError(f"The bytes of {digest} do not match that digest. The image is damaged at its source.")
    file.seek(0)


def read_defaults(raw: bytes, name: str) -> Defaults:
    config = parse(raw, ImageConfig, f"The configuration of {name}")
    if config.architecture and str(config) != PLATFORM:
        raise BuildError(f"{name} is for the platform {config}, and this server runs {PLATFORM}.")
    return config.config or Defaults()


def select_image(source: Source, raw: bytes, name: str) -> Image:
    """`raw` is a manifest or an index."""
    for _ in range(MAX_INDEX_DEPTH):
        manifest = parse(raw, Manifest, f"The manifest of {name}")
        if manifest.manifests is None:
            break
        raw = source.manifest(_for_this_platform(manifest.manifests, name).digest)
    if manifest.schema_version != 2:
        raise BuildError(f"{name} has a manifest of schema {manifest.schema_version}. Push it again with a newer tool.")
    if manifest.config is None or manifest.config.size > MAX_DOCUMENT_BYTES:
        raise BuildError(f"{name} is not a container image: it has no usable configuration.")
    for layer in manifest.layers:
        if "encrypted" in layer.media_type or (layer.media_type and ".tar" not in layer.media_type):
            raise BuildError(f"{name} has a layer of type {layer.media_type[:100]!r}, which is not supported.")
    with source.blob(manifest.config) as file:
        defaults = read_defaults(file.read(MAX_DOCUMENT_BYTES + 1), name)
    digest = "sha256:" + hashlib.sha256(raw).hexdigest()
    return Image(digest, defaults, [Layer(layer.digest, partial(source.blob, layer)) for layer in manifest.layers])


def _for_this_platform(manifests: list[Descriptor], name: str) -> Descriptor:
    fitting = [entry for entry in manifests if entry.platform is None or str(entry.platform) == PLATFORM]
    if not fitting:
        offered = ", ".join(sorted({str(entry.platform) for entry in manifests} - {"unknown/unknown"})[:20])
        raise BuildError(f"{name} has no image for the platform {PLATFORM}. It has: {offered or 'none'}.")
    # The plainest variant runs on every node.
    return min(fitting, key=lambda entry: (entry.platform is None, entry.platform.variant if entry.platform else ""))
