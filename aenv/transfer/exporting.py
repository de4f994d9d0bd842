"""Fetches a snapshot's archive. A file gets its name only once it is whole."""

import gzip
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import httpx

from aenv.client.api import CONNECT_TIMEOUT_S, Api, reaching, refusal, segment
from aenv.display import progress
from aenv.display.text import note
from aenv.errors import CommandError

STDOUT = "-"
GZIPPED = re.compile(r"\.t?gz$", re.IGNORECASE)
OTHERWISE_PACKED = re.compile(r"\.(t?xz|t?bz2|t?zst|zip)$", re.IGNORECASE)
MAX_NAMES_SHOWN = 20


def export(api: Api, snapshot: str, target: str, kept_names: list[str], *, force: bool) -> None:
    with _opened(target, force=force) as out:
        link = api.call("POST", f"/snapshots/{segment(api.snapshot_id(snapshot))}/export", keepEnv=kept_names)
        if names := link["leftOutEnv"]:
            shown = ", ".join(names[:MAX_NAMES_SHOWN]) + (", ..." if names[MAX_NAMES_SHOWN:] else "")
            note(f"Left out, as they may be secrets: the sandbox's values of {shown}. --keep-env NAME includes one.")
        _fetch(api, link["url"], out)
    note(f"Exported the image {link['image']}" + ("" if target == STDOUT else f" to {target}"))


def _fetch(api: Api, url: str, out: IO[bytes] | gzip.GzipFile) -> None:
    # The answer begins only when the archive is finished. httpx raises if it ends before its stated length.
    timeout = httpx.Timeout(None, connect=CONNECT_TIMEOUT_S)
    with (
        progress.bar("Exporting", in_bytes=True) as bar,
        reaching(api.connection.url),
        api.http.stream("GET", url, timeout=timeout, headers={"Accept-Encoding": "identity"}) as response,
    ):
        if response.status_code != 200 or "X-Aenv-Left-Out" not in response.headers:
            raise refusal(response.status_code, response.read())
        if length := response.headers.get("Content-Length"):
            bar.move_to(0, int(length))
        for piece in bar.counting(response.iter_bytes()):
            out.write(piece)
    if count := int(response.headers["X-Aenv-Left-Out"]):
        note(f"Left out {count} of its files and folders, since no image can hold a name that starts with `.wh.`")
    if response.headers.get("X-Aenv-Docker-Left-Out") == "1":
        note("Left out Docker's images, containers and volumes. To keep an image, `docker save` it to a file first.")


@contextmanager
def _opened(target: str, *, force: bool) -> Iterator[IO[bytes] | gzip.GzipFile]:
    if target == STDOUT:
        if sys.stdout.isatty():
            raise CommandError("An archive does not belong on a terminal. Name a file, or pipe it to `docker load`.")
        yield sys.stdout.buffer
        return
    if OTHERWISE_PACKED.search(target):
        raise CommandError(f"{target}: only .gz is compressed here. For another kind, export to `-` and use a pipe.")
    with whole_or_absent(target, "snapshot.tar", force=force) as file:
        if GZIPPED.search(target):
            with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file) as packed:
                yield packed
        else:
            yield file


@contextmanager
def whole_or_absent(target: str, example_name: str, *, force: bool) -> Iterator[IO[bytes]]:
    path = Path(target)
    if path.is_dir() or target.endswith("/"):
        raise CommandError(f"{target} is a folder. Name the file to write, such as {path / example_name}.")
    if path.exists() and not path.is_file():
        # A pipe or a device, which a rename would replace.
        with path.open("wb") as stream:
            yield stream
        return
    if path.exists() and not force:
        raise CommandError(f"{target} exists. Pass --force to replace it.")
    path = path.resolve()
    if not path.parent.is_dir():
        raise CommandError(f"There is no folder {path.parent}. Make it first.")
    descriptor, draft = tempfile.mkstemp(".partial", ".aenv-export-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
