"""Collection of the object store, safe beside writers.

A layer goes once every collection for a grace period has found nothing that refers to it or writes it. A chunk goes
once no manifest or claim names it.

Most collections only read the ended claims, which name the new layers, and find that nothing is due. What they know
decides *when* to sweep, and never *what* goes: a sweep lists the layers first.
"""

import time
from collections.abc import Callable, Collection

from msgspec import Struct
from msgspec.structs import replace

from aenv_common.store.claims import CLAIM_LIFE_S, FAILED, claimed_layer
from aenv_common.store.collect.lease import AlreadyCollecting, Lease, leased
from aenv_common.store.collect.sweep import Sweep, total_bytes
from aenv_common.store.envelope import read_advice, wrap
from aenv_common.store.objects import ObjectStore

__all__ = ["AlreadyCollecting", "Collected", "collect"]

FULL_PASS_EVERY_S = 24 * 3600
# One request lists this many objects. A sweep waits until it has a layer to delete for each such page of layers.
_PAGE = 1000
# A store of at most this many layers and packs is listed after any write, which keeps its measured size fresh.
_SMALL_STORE = 2 * _PAGE
_STATE_KEY = "collection/state"
_ORPHANS_KEY = "collection/orphans"


class Collected(Struct, frozen=True):
    deleted_layers: int
    deleted_chunks: int
    freed_bytes: int
    # Nothing refers to these, but they are not due yet.
    waiting_layers: int
    # What the store held when it was last listed.
    stored_bytes: int


class _State(Struct, frozen=True):
    """What one collection tells the next. Without it, the next is a full pass."""

    layers: frozenset[str] = frozenset()
    pack_count: int = 0
    # By kind of object.
    sizes: dict[str, int] = {}
    full_pass_s: float = 0
    # A sweep was due, and has not been finished.
    owed: bool = False


def collect(store: ObjectStore, roots: Callable[[], set[str]], grace_s: float, *, full: bool = False) -> Collected:
    """Delete what nothing needs. `roots` gives the layers in use; if it raises, nothing is deleted.

    A full pass looks at every object, and so finds what no claim told of. There is one a day, or when asked for.
    """
    with leased(store) as lease:
        saved = read_advice(store, _STATE_KEY, _State) or _State()
        full = full or not 0 <= time.time() - saved.full_pass_s < FULL_PASS_EVERY_S
        # In this order: whatever an ended claim wrote is in any later listing.
        ended = [each for each in lease.listing("claims") if not each.size or _is_abandoned(each.modified_s)]
        written = {claimed_layer(each.name) for each in ended}
        failures = sum(bool(each.size) or f".{FAILED}" in each.name for each in ended)
        orphans = _Orphans(store, written)
        state = replace(saved, layers=saved.layers | written)
        in_use = roots()

        work = failures + len(orphans.due(state.layers - in_use, grace_s))
        sweeping = full or saved.owed or work > len(state.layers) // _PAGE
        if sweeping or (written and len(state.layers) + state.pack_count <= _SMALL_STORE):
            layers, packs = ({each.name: each for each in lease.listing(kind)} for kind in ("layers", "packs"))
            sizes = state.sizes | {"layers": total_bytes(layers.values()), "packs": total_bytes(packs.values())}
            state = replace(state, layers=frozenset(layers), pack_count=len(packs), sizes=sizes, owed=sweeping)
        unused = state.layers - in_use
        orphans.save(unused)
        if state != saved:
            _save(lease, state)
        lease.delete([f"claims/{each.name}" for each in ended])
        if not sweeping:
            return Collected(0, 0, 0, len(unused), sum(state.sizes.values()))

        # A layer that has been written since `in_use` was read has a claim, and is spared.
        sweep = Sweep(lease, layers, packs, orphans.due(unused, grace_s), full=full)
        sweep.run(roots, resuming=saved.owed)
        state = replace(state, layers=state.layers - sweep.gone_layers, sizes=state.sizes | sweep.sizes)
        if sweep.finished:
            state = replace(state, owed=False, full_pass_s=time.time() if full else state.full_pass_s)
        _save(lease, state)
        orphans.save(unused := unused - sweep.gone_layers)
        stored_bytes = sum(state.sizes.values())
        return Collected(len(sweep.gone_layers), sweep.gone_chunks, sweep.freed_bytes, len(unused), stored_bytes)


class _Orphans:
    """Since when each unused layer has been unused. Writing one again starts its grace period anew."""

    def __init__(self, store: ObjectStore, written: set[str]) -> None:
        self._store = store
        self._saved = read_advice(store, _ORPHANS_KEY, dict[str, float]) or {}
        self._since_s = {layer: since_s for layer, since_s in self._saved.items() if layer not in written}

    def due(self, unused: Collection[str], grace_s: float) -> set[str]:
        now_s = time.time()
        return {layer for layer in unused if now_s - self._since_s.get(layer, now_s) >= grace_s}

    def save(self, unused: Collection[str]) -> None:
        now_s = time.time()
        self._since_s = {layer: self._since_s.get(layer, now_s) for layer in unused}
        if self._since_s != self._saved:
            self._store.put(_ORPHANS_KEY, wrap(_ORPHANS_KEY, self._since_s))
            self._saved = self._since_s


def _save(lease: Lease, state: _State) -> None:
    lease.renew()
    lease.store.put(_STATE_KEY, wrap(_STATE_KEY, state, version=2))


def _is_abandoned(modified_s: float) -> bool:
    return modified_s < time.time() - CLAIM_LIFE_S
