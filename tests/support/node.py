"""Looks at an instance's node from the outside, on the real host or in the emulated one."""

import hashlib
import json
import os
import shlex
import subprocess

import httpx

from aenv_site.emulation import shell
from hostagent.workers.processes import PROCESS_NAME
from tests.support.waiting import wait_until

# The emulated host has no `fincore`.
COUNT_CACHED_BYTES = """
import ctypes, mmap, os, sys
NORESERVE = 0x4000
pages = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, mmap.MAP_PRIVATE | NORESERVE)
flags = ctypes.create_string_buffer(-(-len(pages) // mmap.PAGESIZE))
assert not ctypes.CDLL(None).mincore(ctypes.byref(ctypes.c_char.from_buffer(pages)), ctypes.c_size_t(len(pages)), flags)
print(flags.raw.count(1) * mmap.PAGESIZE)
"""


class NodeHost:
    def __init__(self, instance, member=None):
        """Of a cluster it looks at `member`, or else at the first node."""
        self.instance = instance
        self.member = member or next(iter(getattr(instance, "nodes", ())), None)
        self.folder = (
            "/data/node" if instance.emulated else str(((self.member or instance).data_dir / "node").resolve())
        )
        self.tag = hashlib.sha256(os.fsencode(self.folder)).hexdigest()[:8]

    def sh(self, command):
        if self.instance.emulated:
            done = shell.run(self.instance.data_dir / "node", command, 300)
        else:
            done = subprocess.run(
                [*(self.member.enter if self.member else ()), "bash", "-c", command], capture_output=True, text=True
            )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def record(self, path):
        return json.loads(self.sh(f"cat {self.folder}/{path}"))["record"]

    def cell_of(self, sandbox_id):
        return self.record(f"sandboxes/{sandbox_id}.json")["cell"]

    def pid_of(self, sandbox_id):
        """The Firecracker process, or gVisor's kernel."""
        return self.record(f"cells/{self.cell_of(sandbox_id)}/cell.json")["pid"]

    def cgroup_file(self, cell, controller, name):
        """A file of the cell's control group, on either version. Empty if it has no such file."""
        folders = f"/sys/fs/cgroup/{{{controller}/,}}aenv-{self.tag}/{cell}"
        return self.sh(f"cat {folders}/{name} 2>/dev/null || true")

    def cached_bytes(self, path):
        """How much of a file is in the page cache."""
        return int(self.sh(shlex.join(["python3", "-c", COUNT_CACHED_BYTES, path])))

    def agent(self):
        """An httpx client for the node's own API, as the control plane calls it."""
        if self.member:
            return self.member.agent()
        (node,) = self.instance.query("SELECT url, control_token FROM sandboxes_node")
        headers = {"Authorization": f"Bearer {node['control_token']}"}
        return httpx.Client(base_url=node["url"], headers=headers, timeout=60 * self.instance.scale, trust_env=False)

    def agent_pid(self):
        return self.sh(f"cat {self.folder}/agent.pid")

    def worker_pids(self):
        return self.sh(self._list_workers()).split()

    def _list_workers(self):
        children = f"$(cat /proc/$(cat {self.folder}/agent.pid)/task/*/children 2>/dev/null)"
        return f"for pid in {children}; do ! grep -qs '^{PROCESS_NAME}$' /proc/$pid/comm || echo $pid; done"

    def kill_agent(self, by_killing=None):
        """SIGKILLs it or one of its workers, and waits until its successor answers."""
        pid = self.agent_pid()
        self.sh(f"kill -9 {by_killing or pid}")
        wait_until(lambda: self.agent_pid() not in ("", pid), 30 * self.instance.scale, "a new agent")
        wait_until(self._agent_answers, 30 * self.instance.scale, "the new agent to answer")

    def _agent_answers(self):
        with self.agent() as agent:
            try:
                return agent.get("/report").is_success
            except httpx.TransportError:
                return False

    def resources(self):
        """All that the node holds on its host for sandboxes, as lines. Its cache, flat copies included, is left out."""
        tag, folder = self.tag, self.folder
        script = f"""
            grep -l aenv-{tag}/ /proc/[0-9]*/cgroup 2>/dev/null | sed 's/^/process /'
            find /sys/fs/cgroup -type d -path '*/aenv-{tag}/*' 2>/dev/null | sed 's/^/cgroup /'
            grep -E '/run/aenv/{tag}|{folder}' /proc/mounts | cut -d' ' -f2 | sed 's/^/mount /'
            grep -l '{folder}' /sys/block/loop*/loop/backing_file 2>/dev/null | sed 's/^/loop device /'
            ls /sys/class/net | grep '^aenv{tag[:6]}' | sed 's/^/link /'
            nft list table inet aenv_{tag} 2>/dev/null | sed 's/^/firewall /'
            find /run/aenv/{tag} -xdev -mindepth 2 2>/dev/null | sed 's/^/file /'
            find {folder} -xdev -type f ! -path '*/storage/cache/*' ! -name '*.stored' 2>/dev/null |
                grep -vE '^{folder}/(usage/|storage/layers/flat-)' | sed 's/^/file /'
            for pid in $(cat {folder}/agent.pid) $({self._list_workers()}); do ls -l /proc/$pid/fd 2>/dev/null; done |
                grep -oE 'net:.*|/run/aenv.*|pidfd' | sed 's/^/open /'
        """
        return set(self.sh(script + "true").splitlines())

    def wait_until_back_to(self, before):
        """Warm pools hold things for a while after their last use, so give the instance a short AENV_POOL_IDLE_S."""

        def is_clean():
            left[:] = self.resources() - before
            return not left

        left = []
        wait_until(is_clean, 30 * self.instance.scale, what=left)
