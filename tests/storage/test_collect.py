"""Collection frees what nothing needs, and never what something does."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from aenv_common.protocol.messages import Stack
from aenv_common.store import claims
from aenv_common.store.collect import FULL_PASS_EVERY_S, AlreadyCollecting, collect, sweep
from aenv_common.store.collect.lease import LEASE_S
from aenv_common.store.collect.swept import read_swept
from aenv_common.store.errors import Damaged, StorageError, StoreUnavailable
from aenv_common.store.joining import Run, StoredFile, publish_joined
from aenv_common.store.manifest import Manifest, cut
from aenv_common.store.objects import ObjectStore, base, open_store
from aenv_common.store.objects.base import Listed
from aenv_common.store.publish import upload_layer
from tests.storage.support import (
    BLOCK,
    KIB,
    MIB,
    TOKEN,
    data_bytes,
    fetch,
    flip_byte,
    held_chunks,
    names,
    needed_chunks,
    noise,
    publish,
    publish_version_1,
)
from tests.support.waiting import wait_until

GRACE_S = 3600
STARTED_S = time.time()


@pytest.fixture
def pass_time(monkeypatch):
    passed_s, real_time = [], time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + sum(passed_s))
    return passed_s.append


def part_of(store, stack, start, end):
    return publish_joined(store, [Run(StoredFile(store, stack), start, end)])


@pytest.mark.parametrize("first", [True, False], ids=["by a full pass", "by a sweep"])
def test_it_frees_only_what_no_root_shares(store, tmp_path, publish_either, first):
    kept = publish_either(store, tmp_path, noise(2 * MIB))
    if not first:
        collect(store, lambda: set(kept.layers), 0)
    chunks, samples = held_chunks(store), names(store, "samples")
    dropped = publish_either(store, tmp_path, noise(2 * MIB) + noise(MIB, 1))
    for stack in (kept, dropped):
        store.put(f"hints/{stack.layers[0]}", b"")
    (tmp_path / "store/layers/README").write_text("Not ours.")

    collected = collect(store, lambda: set(kept.layers), 0)

    assert collected.deleted_layers == 1
    assert MIB < collected.freed_bytes < 1.5 * MIB
    assert data_bytes(store) < collected.stored_bytes < data_bytes(store) + 8 * KIB
    assert names(store, "layers") == names(store, "hints") == set(kept.layers)
    assert (held_chunks(store), names(store, "samples"), names(store, "claims")) == (chunks, samples, set())
    assert (tmp_path / "store/layers/README").exists()


def test_a_pack_is_thinned_once_it_is_half_unused_and_of_any_less_within_a_day(store, tmp_path, pass_time):
    content = noise(8 * MIB)
    whole = publish(store, tmp_path, content)
    collect(store, lambda: set(whole.layers), 0)
    most, some, less = (part_of(store, whole, start * MIB, 8 * MIB) for start in (2, 5, 6))
    sizes = []
    for kept in ([most, some, less], [some, less], [less]):
        collect(store, lambda kept=kept: {stack.layers[0] for stack in kept}, 0)
        assert all(fetch(store, tmp_path, stack) == content[-stack.size :] for stack in kept)
        sizes.append(data_bytes(store) // MIB)
    assert sizes == [8, 3, 3]
    pass_time(FULL_PASS_EVERY_S)
    collect(store, lambda: set(less.layers), 0)
    assert held_chunks(store) == needed_chunks(store)
    assert fetch(store, tmp_path, less) == content[6 * MIB :]


def test_a_pack_that_does_not_read_back_sound_is_not_thinned(store, tmp_path):
    part = part_of(store, publish(store, tmp_path, noise(4 * MIB)), 3 * MIB, 4 * MIB)
    (pack,) = tmp_path.glob("store/packs/*")
    flip_byte(pack, pack.stat().st_size - 100)
    collect(store, lambda: set(part.layers), 0)
    flip_byte(pack, pack.stat().st_size - 100)
    assert fetch(store, tmp_path, part) == noise(4 * MIB)[3 * MIB :]


def test_what_is_too_much_for_one_collection_is_taken_by_the_next(store, tmp_path, monkeypatch, small_packs):
    collect(store, set, 0)
    publish(store, tmp_path, noise(2 * MIB))
    publish_version_1(store, tmp_path, noise(2 * MIB, 1))
    monkeypatch.setattr(sweep, "_MAX_CHUNKS", 10)
    counts = [collect(store, set, 0).deleted_chunks for _ in range(8)]
    assert (max(counts), counts[-1], data_bytes(store)) == (10, 0, 0)


def test_a_failed_upload_leaves_nothing(store, tmp_path):
    def fail_once_a_pack_is_there():
        if names(store, "packs"):
            raise StorageError("Cancelled.")

    collect(store, set, GRACE_S)
    (tmp_path / "file").write_bytes(noise(MIB))
    with (tmp_path / "file").open("rb") as file, pytest.raises(StorageError, match="Cancelled"):
        upload_layer(store, "new", cut([(0, noise(MIB))]), file.fileno(), fail_once_a_pack_is_there)
    assert collect(store, set, GRACE_S).freed_bytes > MIB


@pytest.mark.parametrize("missed", ["claims", "collection/state", "collection/ledger", "an old ledger"])
def test_a_layer_that_the_records_miss_keeps_its_chunks_and_is_found(
    store, tmp_path, pass_time, publish_either, missed
):
    whole = publish_either(store, tmp_path, noise(4 * MIB))
    collect(store, set, GRACE_S)
    early = {name: store.get(f"collection/{name}") for name in ("state", "ledger")}
    pass_time(2 * GRACE_S)
    part = part_of(store, whole, MIB, 2 * MIB)
    if missed == "claims":
        store.delete([f"claims/{name}" for name in names(store, "claims")])
    else:
        collect(store, lambda: {*whole.layers, *part.layers}, 0, full=True)
        collect(store, lambda: set(part.layers), GRACE_S)
        pass_time(2 * GRACE_S)
        if missed == "an old ledger":
            for name, data in early.items():
                store.put(f"collection/{name}", data)
        else:
            store.delete([missed])

    # Nothing refers to the part, but its grace period has not even begun.
    assert collect(store, set, GRACE_S).deleted_layers == 1
    assert fetch(store, tmp_path, part) == noise(4 * MIB)[MIB : 2 * MIB]


def test_a_manifest_that_is_replaced_behind_the_collector_is_read_again(store, tmp_path):
    stack, other = publish_version_1(store, tmp_path, noise(MIB)), publish(store, tmp_path, b"other")
    collect(store, lambda: {*stack.layers, *other.layers}, 0)
    backup = open_store(str(tmp_path / "backup"))
    publish(backup, tmp_path, noise(MIB))
    for key in [f"{kind}/{name}" for kind in ("packs", "layers") for name in names(backup, kind)]:
        store.put(key, backup.get(key))
    collect(store, lambda: set(stack.layers), 0)
    assert held_chunks(store) == needed_chunks(store)
    assert fetch(store, tmp_path, stack) == noise(MIB)


def test_the_daily_pass_finds_what_no_claim_told_of(store, tmp_path, pass_time, publish_either):
    collect(store, set, 0)
    publish_either(store, tmp_path, noise(MIB))
    store.put("hints/stray", b"")
    store.delete([f"claims/{name}" for name in names(store, "claims")])
    assert collect(store, set, 0).freed_bytes == 0
    pass_time(FULL_PASS_EVERY_S)
    assert collect(store, set, 0).deleted_layers == 1
    assert not any(names(store, kind) for kind in ("layers", "packs", "chunks", "samples", "hints"))


def test_a_node_is_told_of_each_deletion_once(store, tmp_path):
    seen = 0
    for data in (b"data", b"other", b"data"):
        (layer,) = publish(store, tmp_path, data).layers
        (chunk,) = Manifest.fetch(store, layer).chunks()
        collect(store, set, 0)
        assert read_swept(store).since(seen) == {f"layers/{layer}", chunk.key, chunk.object_key}
        seen = read_swept(store).count
    assert read_swept(store).since(seen) == set()


def test_the_grace_period_runs_from_the_last_use_or_write(store, tmp_path, pass_time):
    stack = publish(store, tmp_path, b"data")
    collect(store, lambda: set(stack.layers), GRACE_S)
    pass_time(2 * GRACE_S)
    assert collect(store, set, GRACE_S).waiting_layers == 1
    pass_time(2 * GRACE_S)
    publish(store, tmp_path, b"data")
    assert collect(store, set, GRACE_S).waiting_layers == 1
    assert fetch(store, tmp_path, stack) == b"data"
    pass_time(2 * GRACE_S)
    assert collect(store, set, GRACE_S).deleted_layers == 1
    assert data_bytes(store) == 0


def test_a_layer_that_gains_a_root_during_marking_is_spared(store, tmp_path):
    stack = publish(store, tmp_path, b"data")
    collect(store, iter([set(), set(stack.layers)]).__next__, 0)
    assert fetch(store, tmp_path, stack) == b"data"


def test_nothing_goes_when_the_roots_or_a_needed_manifest_cannot_be_read(store, tmp_path):
    def unreachable():
        raise StoreUnavailable("A node is down.")

    stack = publish(store, tmp_path, noise(MIB))
    chunks = held_chunks(store)
    with pytest.raises(StoreUnavailable):
        collect(store, unreachable, 0)
    flip_byte(tmp_path / "store/layers" / stack.layers[0])
    with pytest.raises(Damaged, match=stack.layers[0]):
        collect(store, lambda: set(stack.layers), 0)
    assert held_chunks(store) == chunks
    assert collect(store, set, 0).deleted_chunks == len(chunks)


def test_a_second_collector_withdraws(store):
    def roots():
        with pytest.raises(AlreadyCollecting):
            collect(store, set, 0)
        return set()

    collect(store, roots, 0)
    assert names(store, "collection") == {"ledger", "state"}


def test_a_collector_that_died_holds_things_up_only_until_its_lease_ends(store, tmp_path, monkeypatch, pass_time):
    def fail_on_chunks(keys, delete=store.delete):
        if keys[0].startswith("packs/"):
            raise StoreUnavailable("The store went away.")
        delete(keys)

    publish(store, tmp_path, b"data")
    monkeypatch.setattr(store, "delete", fail_on_chunks)
    with pytest.raises(StoreUnavailable):
        collect(store, set, 0)
    store = open_store(str(tmp_path / "store"))
    with pytest.raises(AlreadyCollecting):
        collect(store, set, 0)
    pass_time(LEASE_S + 1)
    stack = publish(store, tmp_path, b"data")
    collect(store, lambda: set(stack.layers), 0)
    assert fetch(store, tmp_path, stack) == b"data"


def test_a_writer_that_died_keeps_its_chunks_for_a_day(store, tmp_path, pass_time, publish_either):
    stack = publish_either(store, tmp_path, b"data")
    ((key, digest),) = held_chunks(store)
    unfinished = claims.claimed(store, "other", frozenset([digest]), lambda: None)
    unfinished.__enter__()
    assert collect(store, set, 0).deleted_layers == len(stack.layers)
    assert held_chunks(store) == {(key, digest)}
    pass_time(claims.CLAIM_LIFE_S + 1)
    assert collect(store, set, 0).deleted_chunks == 1


class Stepped(ObjectStore):
    """A store in memory, for one actor, that makes only as many requests as it is allowed."""

    def __init__(self, objects, allowed=0):
        self.objects = objects
        self.allowed = allowed
        self.made = 0
        self.waiting = self.finished = False
        self.changed = threading.Condition()

    def start(self, pool, work):
        def run():
            try:
                return work(self)
            finally:
                with self.changed:
                    self.finished = True
                    self.changed.notify_all()

        return pool.submit(run)

    def step(self, count):
        with self.changed:
            self.allowed += count
            self.changed.notify_all()
            assert self.changed.wait_for(lambda: self.finished or self.made == self.allowed, 30)

    def _request(self, act):
        with self.changed:
            assert self.changed.wait_for(lambda: self.made < self.allowed, 30)
            self.made += 1
            self.changed.notify_all()
            return act()

    def get(self, key):
        return self._request(lambda: self.objects.get(key))

    def get_range(self, key, start, end):
        data = self.get(key)
        return data and data[start:end]

    def exists(self, key):
        return self._request(lambda: key in self.objects)

    def put(self, key, data):
        self._request(lambda: self.objects.update({key: data}))

    def delete(self, keys):
        self._request(lambda: [self.objects.pop(key, None) for key in keys])

    def list(self, kind):
        found = self._request(lambda: [each for each in self.objects.items() if each[0].startswith(kind)])
        return iter([Listed(key.partition("/")[2], len(data), STARTED_S, str(hash(data))) for key, data in found])


def unhindered(objects):
    return Stepped(objects, allowed=10**9)


def assert_manifests_are_complete(objects):
    store = unhindered(dict(objects))
    assert needed_chunks(store) <= held_chunks(store)


def test_with_nothing_to_delete_a_collection_reads_no_manifest_and_with_something_only_the_new_ones(tmp_path):
    store = unhindered({})
    layers = {publish(store, tmp_path, noise(100, seed)).layers[0] for seed in range(300)}
    collect(store, lambda: layers, GRACE_S)
    new = [publish(store, tmp_path, noise(100, seed)).layers[0] for seed in range(300, 350)]
    for most, grace_s in ((15, GRACE_S), (10, GRACE_S), (2 * len(new) + 25, 0)):
        store.made = 0
        assert collect(store, lambda: layers | set(new[1:]), grace_s).deleted_layers == (grace_s == 0)
        assert store.made <= most


# Two chunks, since a chunk ends at its largest size or with the file.
TWO = b"\1" * 384 * KIB + b"\2" * BLOCK
WRITERS = {
    "the same layer": lambda store, folder, stack: publish(store, folder, TWO),
    "another layer of the same chunks": lambda store, folder, stack: publish(store, folder, TWO + bytes(BLOCK)),
    "the same layer in version 1": lambda store, folder, stack: publish_version_1(store, folder, TWO),
    "a part of it": lambda store, folder, stack: part_of(store, stack, 0, 2 * BLOCK),
}


def garbage_in(objects, folder, publish_garbage, pass_time, *, partly_used):
    """Stores `TWO`, which is then due. Returns its stack, and the roots."""
    store = unhindered(objects)
    stack = publish_garbage(store, folder, TWO)
    roots = set(part_of(store, stack, len(TWO) - BLOCK, len(TWO)).layers if partly_used else ())
    collect(store, lambda: roots, GRACE_S)
    pass_time(2 * GRACE_S)
    return stack, roots


@pytest.mark.slow
@pytest.mark.parametrize("partly_used", [False, True], ids=["unused", "partly used"])
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_writer_that_reuses_garbage_is_safe_wherever_it_and_the_collector_overtake_each_other(
    tmp_path, pass_time, monkeypatch, publish_either, write, partly_used, soak
):
    def run_collector(store):
        return collect(store, lambda: roots, GRACE_S, full=True)

    def run_writer(store):
        try:
            return write(store, tmp_path, stack)
        except Damaged:
            # A join may find that its source has gone. It must then write nothing.
            assert write is WRITERS["a part of it"]
            return Stack(0)

    monkeypatch.setattr(claims, "_POLL_S", 0)
    monkeypatch.setattr(base, "ThreadPoolExecutor", lambda _: ThreadPoolExecutor(1))
    garbage = {}
    stack, roots = garbage_in(garbage, tmp_path, publish_either, pass_time, partly_used=partly_used)
    collector, writer = unhindered(dict(garbage)), unhindered(dict(garbage))
    assert run_collector(collector).deleted_chunks == 2 - partly_used
    run_writer(writer)

    writer_steps = writer.made
    pauses = itertools.combinations_with_replacement(range(collector.made + 1), 2)
    orders = list(itertools.product(pauses, range(1, writer_steps)))
    with ThreadPoolExecutor(2) as pool:
        for (first, second), between in orders if soak else random.Random(0).sample(orders, 60):
            objects = dict(garbage)
            collector, writer = Stepped(objects), Stepped(objects)
            collecting, writing = collector.start(pool, run_collector), writer.start(pool, run_writer)
            turns = [(collector, first), (writer, between), (collector, second - first), (writer, writer_steps)]
            for actor, count in [*turns, (collector, 100), (writer, 100)]:
                actor.step(count)
                assert_manifests_are_complete(objects)
            collecting.result()
            assert {*writing.result().layers, *roots} <= names(unhindered(objects), "layers"), (first, between, second)


class Dying(Stepped):
    """Its process dies after so many requests."""

    def _request(self, act):
        with self.changed:
            self.made += 1
            if self.made > self.allowed:
                raise StoreUnavailable("Dead.")
            return act()


@pytest.mark.parametrize("dies", ["collector", "writer"])
def test_a_death_at_any_request_loses_nothing_and_leaks_nothing(tmp_path, pass_time, publish_either, dies):
    garbage = {}
    _, roots = garbage_in(garbage, tmp_path, publish_either, pass_time, partly_used=True)
    for requests in itertools.count():
        objects = dict(garbage)
        dying = Dying(objects, requests)
        with suppress(StoreUnavailable):
            if dies == "collector":
                collect(dying, lambda: roots, GRACE_S, full=True)
            else:
                publish(dying, tmp_path, TWO + b"more")
        assert_manifests_are_complete(objects)
        pass_time(claims.CLAIM_LIFE_S + 1)
        store = unhindered(objects)
        collect(store, lambda: roots, 0)
        assert (names(store, "layers"), held_chunks(store)) == (roots, needed_chunks(store)), requests
        if dying.made <= requests:
            break
    assert requests > 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "gateway", "s3"])
@pytest.mark.parametrize("moment", [0, 1], ids=["while marking", "just before deleting"])
def test_a_build_that_reuses_garbage_during_a_collection_keeps_it(request, store, tmp_path, kind, moment):
    if kind == "s3":
        store = open_store(request.getfixturevalue("s3_url"))
    writers_store = open_store(request.getfixturevalue("gateway").url, TOKEN) if kind == "gateway" else store
    publish(store, tmp_path, noise(MIB) + b"garbage")
    calls = itertools.count()
    builds = []

    def roots():
        if next(calls) == moment:
            before = names(store, "claims")
            builds.append(pool.submit(publish, writers_store, tmp_path, noise(MIB) + b"wanted"))
            wait_until(lambda: names(store, "claims") - before)
        return set()

    with ThreadPoolExecutor() as pool:
        collected = collect(store, roots, 0)
    assert collected.deleted_layers == 1
    assert (collected.deleted_chunks == 1) == (moment == 0)
    assert fetch(store, tmp_path, builds[0].result()) == noise(MIB) + b"wanted"
