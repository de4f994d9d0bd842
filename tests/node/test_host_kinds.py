"""What a real host differs in: its CPU, kernel and Python, the size of its guests and the pace of its Firecracker."""

import asyncio
import os
import socket
import ssl
import subprocess

import msgspec
import pytest

from aenv_common.protocol import pinning
from aenv_common.protocol.messages import Capture, HostKind, Machine, RuntimeName, Stack
from hostagent.host import facts
from hostagent.host.commands import exited
from hostagent.runtimes.base import memory_limit_mib
from hostagent.runtimes.firecracker.api import is_listening
from sandboxes.lifecycle import placement
from sandboxes.models import Node, Snapshot

ICE_LAKE, CASCADE_LAKE = "GenuineIntel family 6 model 106", "GenuineIntel family 6 model 85"
SAVED_ON = HostKind(ICE_LAKE, (6, 8))


def obstacle(runtime, saved_on, cpu_model, kernel, memory=True):
    capture = Capture(
        id="a",
        runtime=runtime,
        machine=Machine(1, 128, 128),
        root=Stack(1),
        has_memory=True,
        files={},
        parts={},
        cpu_features=("avx",),
        added_bytes=0,
    )
    manifest = {name: value for name, value in msgspec.to_builtins(capture).items() if name != "host"}
    if saved_on:
        manifest["host"] = msgspec.to_builtins(saved_on)
    node = Node(runtime=runtime, cpu_features=["avx"], cpu_model=cpu_model, kernel=kernel)
    return placement.obstacle(Snapshot(manifest=manifest, stored=True), node, memory=memory)


@pytest.mark.parametrize(
    ("cpu_model", "kernel", "why"),
    [(CASCADE_LAKE, [6, 8], "has another CPU"), (ICE_LAKE, [6, 1], "runs an older Linux (6.1)")],
)
def test_firecrackers_memory_needs_the_same_cpu_model_and_no_older_kernel(cpu_model, kernel, why):
    assert why in obstacle(RuntimeName.FIRECRACKER, SAVED_ON, cpu_model, kernel)
    assert obstacle(RuntimeName.FIRECRACKER, SAVED_ON, cpu_model, kernel, memory=False) is None
    assert obstacle(RuntimeName.GVISOR, SAVED_ON, cpu_model, kernel) is None


@pytest.mark.parametrize(
    ("saved_on", "cpu_model", "kernel"),
    [(SAVED_ON, ICE_LAKE, [6, 8]), (SAVED_ON, ICE_LAKE, [6, 12]), (None, CASCADE_LAKE, [5, 10]), (SAVED_ON, "", None)],
)
def test_a_newer_kernel_will_do_and_so_will_a_capture_or_a_node_of_the_first_release(saved_on, cpu_model, kernel):
    assert obstacle(RuntimeName.FIRECRACKER, saved_on, cpu_model, kernel) is None


def test_gvisor_records_features_that_no_program_uses_but_none_that_linux_makes_up(monkeypatch):
    monkeypatch.setattr(facts, "_first_cpu", lambda: {"vendor_id": "V", "flags": "avx2 mpx md_clear constant_tsc"})
    read = facts.cpu_features.__wrapped__
    assert read(RuntimeName.GVISOR) == ("V", "avx2", "md_clear", "mpx")
    assert read(RuntimeName.FIRECRACKER) == ("V", "avx2")


def test_a_large_guests_limit_has_room_for_its_page_tables():
    assert memory_limit_mib(Machine(1, 64 << 10, 1), 192) == (64 << 10) + 64 * 4 + 192


def test_an_api_socket_counts_only_once_it_listens(tmp_path):
    path = tmp_path / "api.sock"
    assert not is_listening(path)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        assert not is_listening(path)
        server.listen()
        assert is_listening(path)


def test_a_node_needs_nothing_that_condas_python_lacks(monkeypatch):
    for name in ("pidfd_open", "memfd_create"):
        monkeypatch.delattr(os, name, raising=False)
    with subprocess.Popen(["true"]) as process:
        asyncio.run(exited(process.pid))
        assert process.poll() == 0
    asyncio.run(exited(process.pid))
    assert isinstance(pinning.server_context("token"), ssl.SSLContext)
