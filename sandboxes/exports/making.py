"""An export from start to end. It takes minutes and holds every file's name in memory, so it has its own process."""

import tempfile
from typing import IO, Any, NamedTuple

from aenv_common.api.errors import ApiError
from aenv_common.store.errors import Damaged, StorageError
from aenv_common.store.joining import StoredFile
from sandboxes import snapshots
from sandboxes.exports import archive, files, guest, links, spool
from sandboxes.models import Snapshot, Team
from templates_app.builder import workshop
from templates_app.builder.imaging import erofs, tars
from templates_app.builder.imaging.tree import Budget, Tree
from templates_app.builder.services import DESCRIPTION_FILE
from templates_app.errors import BuildError

# The guest daemon writes this where it mounts Docker's folders, which lie outside the changed files.
DOCKER_NOTICE = "/var/lib/containerd/LEFT-OUT-BY-AENV.txt"


class LeftOut(NamedTuple):
    # How many files, because their names would mean deletions.
    for_names: int
    docker_data: bool


def export(order: links.Order, out: IO[bytes]) -> LeftOut:
    """Raises `ApiError`, and then `out` is of no use."""
    snapshot = snapshots.access(Team.objects.get(id=order.team_id), order.snapshot_id)
    try:
        return _export(snapshot, links.variables_of(snapshot, order), out)
    except BuildError as error:
        remedy = "Start a sandbox from it, remove what is in the way, and export a snapshot of that."
        raise ApiError(422, f"The snapshot cannot be exported. {error} {remedy}") from error
    except StorageError as error:
        status = 500 if isinstance(error, Damaged) else 503
        raise ApiError(status, f"The snapshot's image could not be read: {error}") from error
    except OSError as error:
        remedy = "The operator must make room for it in the data folder's builds/."
        raise ApiError(507, f"The archive could not be written: {error.strerror}. {remedy}") from error


def _export(snapshot: Snapshot, env: dict[str, str], out: IO[bytes]) -> LeftOut:
    budget = Budget()
    tree = Tree(budget, erofs.read_tree(StoredFile(workshop.object_store(), snapshot.capture.root)))
    if tree.find(tars.split_path(DESCRIPTION_FILE)):
        remedy = "Take the files that you need with `aenv download` or `aenv layer commit`."
        raise ApiError(422, f"The snapshot is of a Compose stack, which is not one image. {remedy}")
    with tempfile.TemporaryFile(dir=workshop.scratch_folder()) as changes:
        with guest.changes_of(snapshot) as pieces:
            # A node passes on no more than twice the disk.
            spool.receive_layer(pieces, changes, min(budget.limit_bytes, 2 * snapshot.disk_mib << 20))
        left_out = files.apply_changes(tree, tars.read_entries(spool.path_of(changes), budget))
        defaults: dict[str, Any] = {
            "User": snapshot.user,
            "WorkingDir": files.working_directory(tree, snapshot.user, snapshot.workdir),
            "Env": [f"{name}={value}" for name, value in env.items()],
        }
        # Without a command, `docker run` and `docker create` ask for one.
        if shell := files.shell_in(tree):
            defaults["Cmd"] = [shell]
        layer = tars.write_entries(tree.entries())
        archive.write(out, layer, defaults, archive.image_name(snapshot), snapshot.created_at)
    return LeftOut(left_out, docker_data=tree.find(tars.split_path(DOCKER_NOTICE)) is not None)
