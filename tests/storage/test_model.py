"""Any mix of the daemon's calls, crashes, evictions and collections behaves like plain byte arrays."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from aenv_common.protocol.messages import Stack
from aenv_common.store.collect import collect
from aenv_common.store.joining import Run, StoredFile, publish_joined
from aenv_common.store.objects import open_store
from hostagent.storage import launch
from hostagent.storage.daemon.service import Service
from hostagent.storage.daemon.uploader import store_layer
from hostagent.storage.protocol import Config
from tests.guest.examples import examples
from tests.storage.support import (
    BLOCK,
    KIB,
    fetch,
    held_chunks,
    names,
    needed_chunks,
    noise,
    publish,
    publish_version_1,
    write_sparse,
)

# Enough for several chunks.
BLOCKS = 128
# The last block is a partial one.
SIZE = BLOCKS * BLOCK - 1000
CACHE_LIMIT = 300 * KIB

choices = st.integers(0, 1000)
# Few seeds, so that layers often share content. None stands for zeros.
fillings = st.sampled_from([None, 1, 2, 3, 4])
offsets = st.one_of(st.integers(0, SIZE - 1), st.integers(0, BLOCKS - 1).map(lambda block: block * BLOCK))
lengths = st.one_of(st.integers(1, 3 * BLOCK), st.integers(1, 20).map(lambda blocks: blocks * BLOCK))


def filled(size, filling):
    return bytes(size) if filling is None else noise(size, filling)


def pick(names, choice):
    return list(names)[choice % len(names)]


class Storage(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="aenv-test-"))
        self.store = open_store(str(self.folder / "store"))
        launch.prepare(self.folder / "node", Config(str(self.folder / "store"), None, CACHE_LIMIT))
        self.start_service()
        self.count = 0
        # Whether the store has changed in a way that only a full pass is sure to clear up.
        self.has_missed = False
        self.stacks = {}
        self.disks = {}
        self.plain_files = {}

    def teardown(self):
        try:
            self.service.compactor.shutdown()
            self.read_everything()
            for name in [*self.stacks, *self.disks]:
                self.service.release(name)
            assert (self.service.holders(), self.service.layers()) == ([], [])
            self.service.cache.set_limit(0)
            assert [*self.folder.glob("node/*/*")] == []
            collect(self.store, set, 0, full=self.has_missed)
            assert not any(names(self.store, kind) for kind in ("layers", "packs", "chunks", "samples", "claims"))
        finally:
            shutil.rmtree(self.folder)

    def start_service(self):
        self.service = Service(self.folder / "node")
        # The same work, without the cost of starting a process for each example.
        (uploader,) = self.service.uploads.uploaders
        uploader.begin = lambda config, stem: store_layer(self.store, stem, lambda: None)
        uploader.finish = lambda: None

    def new_name(self):
        self.count += 1
        return f"holder {self.count}"

    def keep(self, stack, content, name=None):
        name = name or self.new_name()
        self.service.hold(name, [stack], False)
        self.stacks[name] = (stack, bytes(content), int(self.service.provide(name, [stack], [])[0], 16))

    def file(self, inode):
        return self.service.files.by_inode[inode]

    @initialize(filling=fillings)
    def start(self, filling):
        self.keep(Stack(SIZE), bytes(SIZE))
        self.publish(filling, publish)
        self.create_disk(1)

    @rule(filling=fillings, write=st.sampled_from([publish, publish_version_1]))
    def publish(self, filling, write):
        content = filled(SIZE, filling)
        self.keep(write(self.store, self.folder, content), content)

    @rule(first=fillings, second=fillings, block=st.integers(1, BLOCKS - 1), old=st.booleans())
    def join(self, first, second, block, old):
        """Nothing holds the sources, so their packs are left partly unused."""
        at, head, tail = block * BLOCK, filled(SIZE, first), filled(SIZE, second)
        runs = [
            Run(StoredFile(self.store, publish(self.store, self.folder, head)), 0, at),
            Run(
                StoredFile(self.store, (publish_version_1 if old else publish)(self.store, self.folder, tail)), at, SIZE
            ),
        ]
        self.keep(publish_joined(self.store, runs), head[:at] + tail[at:])

    @rule(choice=choices, runs=st.lists(st.tuples(st.integers(0, BLOCKS - 1), st.integers(1, 9), fillings), max_size=4))
    def add_layer(self, choice, runs):
        below, content, _ = self.stacks[pick(self.stacks, choice)]
        content = bytearray(content)
        writes = {first * BLOCK: filled(count * BLOCK, each)[: SIZE - first * BLOCK] for first, count, each in runs}
        for offset, data in writes.items():
            content[offset : offset + len(data)] = data
        path, name = write_sparse(self.folder / "diff", SIZE, writes), self.new_name()
        self.keep(
            self.service.add_layer(str(path), below, name, os.urandom(8).hex(), list(below.layers)), content, name
        )

    @rule(choice=choices)
    def create_disk(self, choice):
        base, content, _ = self.stacks[pick(self.stacks, choice)]
        name = self.new_name()
        self.disks[name] = (bytearray(content), int(self.service.create_disk(base, name), 16))

    @rule(choice=choices, writes=st.lists(st.tuples(offsets, lengths, fillings), min_size=1, max_size=4))
    def write(self, choice, writes):
        content, inode = self.disks[pick(self.disks, choice)]
        for offset, length, filling in writes:
            data = filled(length, filling)[: SIZE - offset]
            self.file(inode).write(offset, data, wait=True)
            content[offset : offset + len(data)] = data

    @rule(choice=choices)
    def seal(self, choice):
        name = pick(self.disks, choice)
        self.keep(self.service.seal_disk(name), self.disks[name][0])

    @rule(choice=choices, writes=st.lists(st.tuples(offsets, lengths, fillings), min_size=4, max_size=10))
    def deepen(self, choice, writes):
        for write in writes:
            self.write(choice, [write])
            self.service.seal_disk(pick(self.disks, choice))
        self.seal(choice)

    @rule(choice=choices)
    def compact(self, choice):
        stack, content, _ = self.stacks[pick(self.stacks, choice)]
        name = self.new_name()
        compacted = self.service.compact(stack, name)
        assert len(compacted.layers) <= 5
        assert compacted.layers[:1] == stack.layers[:1]
        self.keep(compacted, content, name)

    @rule(choice=choices)
    def make_plain(self, choice):
        name = pick(self.stacks, choice)
        self.plain_files[name] = Path(self.service.provide(name, [], [self.stacks[name][0]])[0])

    @rule(choice=choices)
    def upload(self, choice):
        name = pick(self.stacks, choice)
        stack, content, _ = self.stacks[name]
        self.service.hold(name, [stack], True)
        self.service.uploads.upload(self.service.holder_table.by_name[name])
        assert self.service.stored()[name]
        assert fetch(self.store, self.folder, stack) == content

    @rule()
    def evict_all(self):
        self.service.cache.set_limit(0)
        self.service.cache.set_limit(CACHE_LIMIT)

    @rule(full=st.booleans())
    def collect(self, full):
        collect(self.store, lambda: set(self.service.layers()), 0, full=full)
        held, needed = held_chunks(self.store), needed_chunks(self.store)
        assert held == needed if full else held >= needed

    @rule(kind=st.sampled_from(["claims", "collection", "samples"]), choice=choices)
    def lose_a_record(self, kind, choice):
        if found := sorted(names(self.store, kind)):
            self.store.delete([f"{kind}/{pick(found, choice)}"])
            self.has_missed = True

    @rule()
    def crash(self):
        self.service.compactor.shutdown()
        self.start_service()

    @precondition(lambda self: len(self.stacks) > 1)
    @rule(choice=choices)
    def release_stack(self, choice):
        name = pick(self.stacks, choice)
        self.service.release(name)
        self.plain_files.pop(name, None)
        del self.stacks[name]

    @precondition(lambda self: len(self.disks) > 1)
    @rule(choice=choices)
    def release_disk(self, choice):
        name = pick(self.disks, choice)
        self.service.release(name)
        del self.disks[name]

    @rule(choice=choices, offset=offsets, length=lengths)
    def read_part(self, choice, offset, length):
        *_, content, inode = pick([*self.stacks.values(), *self.disks.values()], choice)
        end = min(offset + length, SIZE)
        assert b"".join(self.file(inode).read(offset, end, wait=True)) == content[offset:end]

    @rule()
    def read_everything(self):
        for *_, content, inode in [*self.stacks.values(), *self.disks.values()]:
            assert b"".join(self.file(inode).read(0, SIZE, wait=True)) == content
        for name, path in self.plain_files.items():
            assert path.read_bytes() == self.stacks[name][1]

    @invariant()
    def the_cache_keeps_its_limit(self):
        assert self.service.stats().cache_peak_bytes <= CACHE_LIMIT


TestStorage = pytest.mark.slow(Storage.TestCase)
TestStorage.settings = settings(examples(25), stateful_step_count=30)
