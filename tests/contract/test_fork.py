from contextlib import ExitStack, contextmanager

import pytest
from e2b import Sandbox

from tests.support.counter import add, output, start_counter


@contextmanager
def forks(parent, count):
    children = parent.fork(count=count, timeout=3000)
    with ExitStack() as stack:
        for child in children:
            if isinstance(child, Sandbox):
                stack.callback(child.kill)
        assert [child for child in children if not isinstance(child, Sandbox)] == []
        yield children


def test_children_go_on_from_their_parents_memory_and_diverge(sandbox):
    pid = start_counter(sandbox)
    add(sandbox, 100)

    with forks(sandbox, 4) as children:
        assert [add(child, n) for n, child in enumerate(children, 1)] == [
            (pid, 101),
            (pid, 102),
            (pid, 103),
            (pid, 104),
        ]
        assert add(sandbox, 0) == (pid, 100)
        sandbox.kill()
        with forks(children[3], 1) as [grandchild]:
            assert add(grandchild, 1) == (pid, 105)
        assert add(children[3], 0) == (pid, 104)


@pytest.mark.slow
def test_children_share_no_randomness_identity_or_token(sandbox):
    uuid = "python -ISc 'import uuid; print(uuid.uuid4())'"
    ask = f"head -c16 /dev/urandom | md5sum | cut -c-32; {uuid}; echo $E2B_SANDBOX_ID"
    with forks(sandbox, 8) as children:
        family = [sandbox, *children]
        answers = [output(member, ask).split() for member in family]
        assert [answer[2] for answer in answers] == [member.sandbox_id for member in family]
        tokens = [token for member in family for token in (member._envd_access_token, member.traffic_access_token)]
    values = [value for answer in answers for value in answer] + tokens
    assert len(set(values)) == len(values) == 9 * 5


@pytest.mark.slow
def test_each_of_a_family_reads_back_its_own_file_from_disk(sandbox):
    output(sandbox, "head -c 1M /dev/zero > shared; sync")
    with forks(sandbox, 4) as children:
        family = [sandbox, *children]
        for n, member in enumerate(family):
            output(member, f"yes member{n} | head -c 1M | dd of=shared conv=notrunc,fsync status=none")
        # gVisor has no page cache of its own to drop.
        reread = (
            "[ ! -e /proc/sys/vm/drop_caches ] || echo 3 > /proc/sys/vm/drop_caches; head -n 9999 ~user/shared | uniq"
        )
        assert [output(member, reread, user="root") for member in family] == [f"member{n}" for n in range(5)]


@pytest.mark.slow
def test_a_small_sandbox_forks_with_more_files_than_it_has_memory(instance):
    # Every block differs, and cksum is quick even in emulation.
    write = (
        "import os\n"
        "noise = os.urandom(4088)\n"
        "for n in range(4):\n"
        "    with open(f'big{n}', 'wb') as file:\n"
        "        for start in range(n * 25600, (n + 1) * 25600, 256):\n"
        "            file.write(b''.join(block.to_bytes(8) + noise for block in range(start, start + 256)))\n"
    )
    with Sandbox.create(memory_mb=256, timeout=3000) as parent:
        parent.files.write("write.py", write)
        sums = output(parent, "python write.py; cksum big*")
        assert [line.split()[1] for line in sums.splitlines()] == [str(100 << 20)] * 4
        with forks(parent, 1) as [child]:
            assert output(child, "cksum big*") == sums


@pytest.mark.slow
def test_a_4_gib_sandbox_forks(instance):
    with Sandbox.create(memory_mb=4096, timeout=3000) as parent:
        pid = start_counter(parent)
        add(parent, 7)
        with forks(parent, 1) as [child]:
            assert add(child, 1) == (pid, 8)
            assert 3800 < int(output(child, "free -m | awk '/Mem/ {print $2}'")) <= 4096
