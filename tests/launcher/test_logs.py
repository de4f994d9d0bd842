import sys

from aenv_common import logs
from aenv_site.launcher import supervisor
from aenv_site.launcher.folder import DataFolder
from tests.support.waiting import wait_until

FLOOD = """
import os, time
os.write(1, b"x" * 5000 + b"end")
while os.fstat(1).st_size:
    time.sleep(0.01)
os.write(1, b"after")
time.sleep(60)
"""


def test_the_log_of_a_process_that_keeps_running_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "LIMIT_BYTES", 1000)
    monkeypatch.setattr(supervisor, "ROTATE_EVERY_S", 0.05)
    running, log = supervisor.Supervisor(DataFolder(tmp_path), print), tmp_path / "logs" / "loud.log"
    running.start(supervisor.Program("loud", [sys.executable, "-c", FLOOD]))
    try:
        wait_until(lambda: log.exists() and log.read_bytes() == b"after")
        wait_until(lambda: log.with_suffix(".log.1").read_bytes() == b"x" * 997 + b"end")
    finally:
        running.stop("loud")
