"""A gVisor capture without memory, whose files all starts share as a layer."""

import io
import json
import os
import stat
import tarfile
from contextlib import ExitStack

import pytest
from e2b import Sandbox

from tests.support.hostile import as_root
from tests.support.node import NodeHost

pytestmark = pytest.mark.slow

# The template has /usr/share/doc and /etc/skel.
FIRST = r"""set -e; mkdir /w; cd /w
head -c 2M /dev/urandom > big; mkdir -p tree/deep gone swapped; touch gone/a swapped/a $'caf\xe9' .wh.big
for name in plain edited deleted linked set-id marked tree/deep/leaf; do echo $name > $name; done
chown 3000000:7 plain; chmod 640 plain; touch -d @5.123456789 plain tree; ln -s nowhere link; ln linked twin
chmod 4755 set-id; mkdir -m 2775 group; mkfifo fifo; truncate -s 20M holes
python -IS -c "import os; os.setxattr('marked', 'user.raw', b'\xff\0')"
rm /etc/debian_version; rm -r /etc/skel; mkdir /etc/skel; echo new > /etc/skel/new
"""
SECOND = """set -e; cd /w
head -c 2M /dev/urandom > second; echo more >> edited; echo more >> twin; rm -r deleted gone swapped
mkdir swapped; touch swapped/b group/new; mv tree moved; echo through > fifo & cat fifo; cmp linked twin
"""
LIST = """python -IS -c "
import json, os, stat, zlib
found = {}
for path in [f'{top}/{name}' for each in ('/w', '/etc/skel') for top, a, b in os.walk(each) for name in a + b]:
    s = os.lstat(path)
    found[path] = [s.st_mode, s.st_uid, s.st_gid, s.st_mtime_ns]
    if stat.S_ISREG(s.st_mode):
        found[path] += [s.st_nlink, zlib.crc32(open(path, 'rb').read())]
print(json.dumps([found, os.getxattr('/w/marked', 'user.raw').hex(), os.path.exists('/etc/debian_version')]))
" """


def test_files_outlast_a_chain_of_layers_a_capture_of_memory_and_their_snapshots(gvisor):
    host = NodeHost(gvisor)

    def copy_of(parent, *, memory, layers):
        """Its parent and its snapshot are gone before it has read anything."""
        before = json.loads(as_root(parent, LIST))
        made = api.post(f"/sandboxes/{parent.sandbox_id}/snapshots", json={"memory": memory}).raise_for_status().json()
        child = stack.enter_context(Sandbox.create(made["snapshotID"], **gvisor.sdk_options))
        parent.kill()
        api.delete(f"/templates/{made['snapshotID']}").raise_for_status()
        assert len(host.record(f"cells/{host.cell_of(child.sandbox_id)}/cell.json")["saved"]) == layers
        assert json.loads(as_root(child, LIST)) == before
        return child

    with ExitStack() as stack, gvisor.client() as api, host.agent() as agent:
        sandbox = stack.enter_context(Sandbox.create(**gvisor.sdk_options))
        as_root(sandbox, FIRST)
        sandbox = copy_of(sandbox, memory=False, layers=1)
        assert as_root(sandbox, "ls /.aenv/disk/upper/w").split() == [
            "fifo",
            "group",
            "linked",
            "marked",
            "set-id",
            "twin",
        ]
        assert as_root(sandbox, SECOND) == "through"
        sandbox = copy_of(sandbox, memory=True, layers=1)
        sandbox = copy_of(sandbox, memory=False, layers=2)
        listed, *_ = json.loads(as_root(sandbox, LIST))
        changes = agent.get(f"/sandboxes/{sandbox.sandbox_id}/changes").raise_for_status().content

    with tarfile.open(fileobj=io.BytesIO(changes)) as tar:
        members = {f"/{member.name}": member for member in tar}
        assert tar.extractfile("w/edited").read() == b"edited\nmore\n"
    assert {path: members[path].mode for path in listed} == {path: stat.S_IMODE(listed[path][0]) for path in listed}
    deleted = {path for path, member in members.items() if not member.mtime}
    assert deleted >= {"/etc/.wh.debian_version", "/etc/skel/.wh..bashrc"}
    assert {path for path in members.keys() - deleted if os.path.commonpath([path, "/w"]) == "/w"} <= {"/w", *listed}
