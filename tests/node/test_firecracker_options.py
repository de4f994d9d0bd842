"""Firecracker's previews, and a host with swap."""

import asyncio

import pytest
from e2b import Sandbox

from hostagent.errors import Refused
from hostagent.runtimes.firecracker import balloon
from hostagent.runtimes.firecracker.api import FirecrackerApi, is_listening
from tests.provision import firecracker_binaries
from tests.support.cells import cell_running
from tests.support.counter import add, output, start_counter
from tests.support.instance import EMULATION_SCALE
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.firecracker]


@pytest.fixture(scope="module")
def own(start_module_instance):
    """Emulated even where there is KVM, because a test gives its host swap."""
    env = {"AENV_FIRECRACKER_IO_URING": "true", "AENV_RECLAIM_AFTER_S": "5", "AENV_POOL_SIZE": "0"}
    instance = start_module_instance(runtime="firecracker", env=env, wait=False)
    instance.emulated, instance.scale = True, EMULATION_SCALE
    instance.start().point_sdk_here()
    return instance


def create():
    return Sandbox.create(timeout=3000, request_timeout=600)


@pytest.mark.soak
def test_the_io_uring_engine_serves_the_disk_across_a_pause(own):
    host, checksum = NodeHost(own), "dd if=kept bs=1M iflag=direct status=none | cksum"
    with create() as sandbox:
        written = output(sandbox, "head -c 4M /bin/python3 | tee kept | cksum; sync")
        sandbox.pause(request_timeout=600)
        sandbox.connect(request_timeout=600)

        assert output(sandbox, checksum) == written
        assert written.endswith(f" {4 << 20}")
        assert "io_uring" in host.sh(f"ls -l /proc/{host.pid_of(sandbox.sandbox_id)}/fd")


@pytest.mark.soak
def test_a_quiet_guests_own_pages_go_to_the_hosts_swap_and_come_back(own):
    def mib(name):
        return int(host.sh(f"awk '/{name}/ {{print $2}}' /proc/{pid}/status")) / 1024

    host = NodeHost(own)
    assert "aenv.emulated" in host.sh("cat /proc/cmdline")
    host.sh("modprobe zram && echo 1G > /sys/block/zram0/disksize && mkswap /dev/zram0 && swapon /dev/zram0")
    with create() as sandbox:
        pid, counter = host.pid_of(sandbox.sandbox_id), start_counter(sandbox)
        held = output(sandbox, "cat /bin/python3{,,,} | tee /dev/shm/held | cksum")

        wait_until(lambda: mib("VmSwap") > 24 and mib("RssAnon") < 12, 120, "it to be swapped out")

        with sandbox.fork(timeout=3000, request_timeout=600)[0] as child:
            assert output(child, "cksum < /dev/shm/held") == held
        assert add(sandbox, 1) == (counter, 1)


def test_free_page_reporting_is_switched_on_or_refused_by_name(tmp_path):
    """Firecracker can be configured without KVM."""

    async def configure():
        api = FirecrackerApi(cell, 1)
        try:
            if await api.version() >= (1, 14):
                await balloon.install(api, free_page_reporting=True)
                assert (await api.call("GET", "/balloon"))["free_page_reporting"]
            else:
                with pytest.raises(Refused, match=r"AENV_FIRECRACKER_FREE_PAGE_REPORTING needs Firecracker 1\.14"):
                    await balloon.install(api, free_page_reporting=True)
        finally:
            await api.close()

    binary = firecracker_binaries.ensure()["AENV_FIRECRACKER_BINARY"]
    with cell_running(f"exec {binary} --api-sock api.sock", tmp_path) as cell:
        wait_until(lambda: is_listening(cell.folder / "api.sock"))
        asyncio.run(configure())
