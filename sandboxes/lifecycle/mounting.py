"""The layers that a new sandbox mounts: reading the request, and pinning each source to a build."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct

from aenv_common.api.errors import ApiError, BadRequest, NotFound
from aenv_common.protocol.messages import Mount
from aenv_common.protocol.mounts import MAX_MOUNTS, SYSTEM_FOLDERS, SYSTEM_TREES
from sandboxes import snapshots
from sandboxes.db.threads import concurrently
from sandboxes.models import Snapshot, Team
from templates_app import catalogue, images
from templates_app.models import Build

MAX_PATH_BYTES = 255
MAX_SOURCE_CHARS = 600


class Wanted(Struct, frozen=True):
    path: str
    # A template, or `docker://` and an image.
    source: str
    writable: bool

    def __str__(self) -> str:
        return f"{self.path}={self.source}{':rw' if self.writable else ''}"


class Pinned(Struct, frozen=True):
    wanted: Wanted
    build: Build

    @property
    def for_node(self) -> Mount:
        return Mount(self.wanted.path, self.build.root_stack, self.wanted.writable)

    @property
    def for_shape(self) -> dict[str, Any]:
        wanted, build = self.wanted, self.build
        origin = {"source": wanted.source, "template_id": build.template_id, "build_id": str(build.id)}
        return {"path": wanted.path, "writable": wanted.writable, **origin}


def parse(text: str) -> tuple[Wanted, ...]:
    """Reads `PATH=SOURCE[:ro|:rw],...`. Raises `ValueError`."""
    entries = [entry.strip() for entry in text.split(",") if entry.strip()]
    if len(entries) > MAX_MOUNTS:
        raise ValueError(f"A sandbox has at most {MAX_MOUNTS} mounts, not {len(entries)}. Join some into one layer.")
    mounts = tuple(map(_parse_one, entries))
    for one, other in combinations(sorted(mount.path for mount in mounts), 2):
        if one == other:
            raise ValueError(f"{one!r} is given twice. Give each mount its own path.")
        if PurePosixPath(other).is_relative_to(one):
            raise ValueError(f"{other!r} is inside the mount at {one!r}. Put them side by side.")
    return mounts


def _parse_one(entry: str) -> Wanted:
    # No source has an equals sign, and a path may.
    path, equals, source = (part.strip() for part in entry.rpartition("="))
    rest, colon, mode = source.rpartition(":")
    has_mode = bool(colon) and mode.lower() in ("ro", "rw")
    source = rest if has_mode else source
    if not (equals and path and source and entry.isprintable()) or len(source) > MAX_SOURCE_CHARS:
        raise ValueError(f"{entry[:140]!r} is not PATH=SOURCE or PATH=SOURCE:rw, as in /opt/kit=agent-tools.")
    return Wanted(_check_path(path), source, has_mode and mode.lower() == "rw")


def _check_path(text: str) -> str:
    path = PurePosixPath("/" + text.lstrip("/"))
    if not text.startswith("/") or ".." in path.parts:
        raise ValueError(f"{text[:140]!r} must be an absolute path without '..'.")
    if len(str(path).encode()) > MAX_PATH_BYTES:
        raise ValueError(f"{text[:140]!r} is longer than {MAX_PATH_BYTES} bytes. Choose a shorter path.")
    covers = any(PurePosixPath(system).is_relative_to(path) for system in (*SYSTEM_TREES, *SYSTEM_FOLDERS))
    if covers or any(map(path.is_relative_to, SYSTEM_TREES)):
        raise ValueError(f"{str(path)!r} is a system path. Mount elsewhere, such as below /opt, /mnt or /data.")
    return str(path)


def pin(team: Team, mounts: Sequence[Wanted], root: str) -> list[Pinned]:
    """Images are converted side by side, and with the sandbox's `root`, so that the caller waits only once."""
    builds = {mount.source: _template(team, mount) for mount in mounts if not images.is_image(mount.source)}
    if references := [mount.source for mount in mounts if mount.source not in builds]:
        references = list(dict.fromkeys(filter(images.is_image, [*references, root])))
        for reference, result in zip(
            references, concurrently(partial(images.converted, team), references), strict=True
        ):
            if isinstance(result, ApiError):
                raise result
            builds[reference] = result
    return [Pinned(mount, builds[mount.source]) for mount in mounts]


def _template(team: Team, mount: Wanted) -> Build:
    refusal = f"{mount.source[:140]!r} cannot be mounted at {mount.path!r}."
    try:
        return catalogue.resolve_files(team, mount.source)
    except NotFound as missing:
        if snapshots.find(team, mount.source):
            remedy = "Start a sandbox from it, and make a layer of its files with `aenv layer commit`."
            raise BadRequest(f"{refusal} It is a snapshot. {remedy}") from None
        raise NotFound(f"{refusal} {missing.message}") from None


def check_same(snapshot: Snapshot, mounts: Sequence[Wanted]) -> None:
    """A snapshot brings its own mounts. Repeating them is harmless."""
    own = [Wanted(each["path"], each["source"], each["writable"]) for each in snapshot.mounts]
    if set(own) != set(mounts):
        listed = repr(",".join(map(str, own))) if own else "none"
        raise BadRequest(
            f"A sandbox made from a snapshot has the snapshot's mounts ({listed}), and can get no others."
            " Leave out 'aenv.mounts', or start from a template."
        )
