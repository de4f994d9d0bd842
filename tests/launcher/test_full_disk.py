"""Something other than a guest fills the data folder's disk, which no reserve of the node's can prevent."""

import os
from contextlib import ExitStack, closing, suppress

import pytest

from tests.api.support import Driver, refusal, wait_for_state
from tests.support.waiting import wait_until


def fill(path):
    with path.open("ab", buffering=0) as filler:
        for size in (2**26, 2**20, 2**12):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(filler.fileno(), path.stat().st_size, size)


@pytest.mark.soak
def test_health_names_a_full_disk_and_chores_go_on_afterwards(start_instance):
    own = start_instance(wait=False)
    log, filler = own.data_dir / "logs" / "worker.log", own.data_dir / "filler"
    with own.on_own_disk(own.data_dir, "4G"), ExitStack() as stack:
        stack.callback(own.stop)
        driver = stack.enter_context(closing(Driver(own.start())))
        survivor, retained = driver.create(), driver.create()
        driver.run(survivor, "echo kept > note")
        driver.do(retained, "pause")
        driver.get(f"/sandboxes/{retained}", waitStored=60)

        def schedule_has_failed():
            fill(filler)
            return "Could not queue" in log.read_text()

        # Gives the log a block to write in, which it could not get from a full disk.
        log.write_text("\n")
        wait_until(schedule_has_failed, 60)
        assert "disk is full" in refusal(driver.http.get("/health"), 503)
        assert "disk is full" in driver.http.get("/readyz").text
        assert "disk" in refusal(driver.http.post("/v2/sandboxes", json={"templateID": "base"}), 503)
        filler.unlink()

        wait_until(lambda: driver.http.get("/health").status_code == 204, 90)
        driver.http.put(
            f"/sandboxes/{retained}/paused-retention", json={"pausedRetentionSeconds": 1}
        ).raise_for_status()
        wait_for_state(own, retained, "ended")
        assert driver.run(survivor, "cat note") == "kept"
