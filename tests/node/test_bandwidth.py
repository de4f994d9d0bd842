"""The limits on each sandbox's disk and network. tests/network/ tries the latter without a runtime."""

import json
import re
import shlex
from pathlib import Path

import pytest
from e2b import Sandbox

from aenv_common.settings import ConfigError
from hostagent.errors import Refused
from hostagent.host import cgroups
from hostagent.runtimes.gvisor.disk_limit import DiskLimit
from tests.support.counter import output
from tests.support.instance import EMULATION_SCALE
from tests.support.node import NodeHost

ASK_FIRECRACKER = """
import os, socket, sys
os.chdir(sys.argv[1])
api = socket.socket(socket.AF_UNIX)
api.connect("api.sock")
api.send(b"GET /vm/config HTTP/1.1\\r\\n\\r\\n")
print(api.recv(65536).decode().partition("\\r\\n\\r\\n")[2])
"""
# What gVisor's node does, around a writer that is not gVisor: the emulated host has cgroup v2, but no runsc.
WRITE_UNDER_LIMIT = """
import subprocess, sys
from pathlib import Path
sys.path.insert(0, "/opt/aenv")
from hostagent.host.cgroups import Cgroup
from hostagent.runtimes.gvisor.disk_limit import DiskLimit
parent = Cgroup("limited")
limit, group = DiskLimit(parent, Path("/data"), 1), parent.child("cell")
group.create(cpu_count=1, memory_bytes=64 << 20, max_tasks=8)
limit.apply(group, 5)
subprocess.run(group.wrap(["dd", "if=/dev/zero", "of=/data/written", "bs=1M", "count=4", "conv=fsync"]), check=True)
print((group.folder("memory") / "io.max").read_text(), (group.folder("memory") / "io.stat").read_text())
limit.lift(group, 5)
assert not (group.folder("memory") / "io.max").read_text()
"""


def test_a_disk_limit_that_gvisor_cannot_have_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    DiskLimit(cgroups.Cgroup("node"), tmp_path, 0).apply(cgroups.Cgroup("node/cell"), 0)
    with pytest.raises(ConfigError, match=r"cgroup v1.*AENV_SANDBOX_DISK_MIB_S"):
        DiskLimit(cgroups.Cgroup("node"), tmp_path, 1)
    with pytest.raises(Refused, match=r"cgroup v1.*aenv\.disk_mib_s"):
        DiskLimit(cgroups.Cgroup("node"), tmp_path, 0).apply(cgroups.Cgroup("node/cell"), 1)
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2" / "cgroup.controllers").touch()
    monkeypatch.setattr(cgroups, "ROOT", tmp_path / "v2")
    with pytest.raises(ConfigError, match=r"neither ext4 nor XFS.*AENV_SANDBOX_DISK_MIB_S"):
        DiskLimit(cgroups.Cgroup("node"), Path("/proc"), 1)


def test_a_sandboxs_own_limit_on_the_network_passes_to_its_fork(gvisor):
    host, options = NodeHost(gvisor), gvisor.sdk_options
    with Sandbox.create(metadata={"aenv.network_mib_s": "3"}, **options) as parent, parent.fork()[0] as child:
        for sandbox in (parent, child):
            slot = host.record(f"cells/{host.cell_of(sandbox.sandbox_id)}/cell.json")["slot"]
            (queue,) = json.loads(host.sh(f"tc -json qdisc show dev aenv{host.tag[:6]}_{slot}"))
            assert queue["options"]["rate"] == 3 << 20


@pytest.mark.soak
@pytest.mark.firecracker
def test_the_limits_hold_in_the_emulated_host_also_after_a_snapshot_and_a_resume(start_instance):
    def disk_limit():
        folder = f"{host.folder}/cells/{host.cell_of(sandbox.sandbox_id)}"
        drives = json.loads(host.sh(shlex.join(["python3", "-c", ASK_FIRECRACKER, folder])))["drives"]
        (disk,) = (drive for drive in drives if drive["drive_id"] == "disk")
        return disk["rate_limiter"]["bandwidth"]["size"]

    env = {"AENV_SANDBOX_DISK_MIB_S": "4", "AENV_SANDBOX_NETWORK_MIB_S": "1", "AENV_POOL_SIZE": "0"}
    instance = start_instance(runtime="firecracker", env=env, wait=False)
    instance.emulated, instance.scale = True, EMULATION_SCALE
    instance.start().point_sdk_here()
    host = NodeHost(instance)
    own = {"aenv.disk_mib_s": "2", "aenv.network_mib_s": "9"}
    with Sandbox.create(metadata=own, timeout=3000, request_timeout=600) as sandbox:
        assert disk_limit() == 2 << 20
        assert "rate 8388Kbit" in host.sh("tc qdisc")
        written = output(sandbox, "head -c 6M /dev/urandom | tee kept | cksum")
        sandbox.create_snapshot(request_timeout=600)
        assert disk_limit() == 2 << 20
        for memory in (True, False):
            sandbox.pause(keep_memory=memory, request_timeout=600)
            sandbox.connect(request_timeout=600)
            assert disk_limit() == 2 << 20
        assert output(sandbox, "cksum < kept") == written

    shown = host.sh(shlex.join(["python3", "-c", WRITE_UNDER_LIMIT]))
    assert "wbps=1048576" in shown
    assert max(map(int, re.findall(r"wbytes=(\d+)", shown))) >= 4 << 20
