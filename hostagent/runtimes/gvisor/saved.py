"""The files of a gVisor capture, and the saved layers among them: read-only images between a guest's root and its disk.

| Name             | Holds                                                                                  |
|------------------|----------------------------------------------------------------------------------------|
| `saved-N.erofs`  | The layers that the guest ran on, the lowest first                                     |
| `changes.erofs`  | Without memory: most of what the guest has changed, if that is much. One more layer    |
| `changes.tar`    | Without memory: the rest of that, which each start unpacks                             |
| any other        | With memory: gVisor's checkpoint                                                       |

A capture may have both kinds. Its memory then still lies on the `saved` layers alone.
"""

import asyncio
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from aenv_common.protocol.messages import Capture, Stack
from aenv_common.store.space import require_free_space
from hostagent.host.commands import CommandFailed, run
from hostagent.runtimes.base import MIB, Cell
from hostagent.runtimes.gvisor import layering

log = logging.getLogger(__name__)

CHANGES = "changes.tar"
_NEW_LAYER = "changes.erofs"
# Each makes lookups in the guest slower. What is changed on top of this many stays a tar.
_MAX_LAYERS = 8
_LAYER_NAMES = tuple(f"saved-{number}.erofs" for number in range(_MAX_LAYERS))


def named(layers: Sequence[Stack]) -> dict[str, Stack]:
    return dict(zip(_LAYER_NAMES, layers, strict=False))


def layers_of(capture: Capture) -> tuple[Stack, ...]:
    """What a guest that starts from the capture runs on, the lowest first."""
    names = _LAYER_NAMES if capture.has_memory else (*_LAYER_NAMES, _NEW_LAYER)
    return tuple(capture.files[name] for name in names if name in capture.files)


def files_alone(capture: Capture) -> dict[str, Stack]:
    names = (*_LAYER_NAMES, _NEW_LAYER, CHANGES) if CHANGES in capture.files else ()
    return {name: capture.files[name] for name in names if name in capture.files}


def files_to_load(capture: Capture) -> dict[str, Stack]:
    """What a start copies into the guest."""
    if not capture.has_memory:
        return {CHANGES: capture.files[CHANGES]}
    return {name: stack for name, stack in capture.files.items() if name not in (*_LAYER_NAMES, _NEW_LAYER, CHANGES)}


async def share(cell: Cell, folder: Path, below: Sequence[Path]) -> None:
    """Moves most of the folder's tar into a new layer, if that is worth it. `below` are mounts, the uppermost first."""
    tar, image, rest = folder / CHANGES, folder / _NEW_LAYER, folder / "rest.tar"
    # Layers take none of a guest's disk, so without this bound a chain of captures could grow for ever.
    room_bytes = cell.shape.machine.disk_mib * MIB // 2 - sum(layer.size for layer in cell.record.saved)
    size_bytes = tar.stat().st_size
    if len(cell.record.saved) == _MAX_LAYERS or not layering.WORTH_SHARING_BYTES <= size_bytes <= room_bytes:
        return
    code = f"import sys; sys.path[:] = {sys.path!r}; from {layering.__name__} import main; main()"
    try:
        require_free_space(folder, 2 * size_bytes)
        await run([sys.executable, "-X", "utf8", "-c", code, tar, image, rest, str(room_bytes), *below])
    except (CommandFailed, OSError) as error:
        log.warning("The files of cell %s are saved as a tar, which each start unpacks: %r", cell.name, str(error))
        image.unlink(missing_ok=True)
        rest.unlink(missing_ok=True)
    if rest.exists():
        await asyncio.to_thread(rest.replace, tar)
