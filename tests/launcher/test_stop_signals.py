import subprocess
import sys

SIGNAL_INSIDE_A_FINALIZER = """
import signal, time, weakref
from aenv_site.launcher import stop_signals

stop_signals.raise_at_first(lambda: print("later"))
try:
    held = set()
    weakref.finalize(held, signal.raise_signal, signal.SIGINT)
    del held
    time.sleep(10)
except stop_signals.Stopped:
    print("stopped")
    signal.raise_signal(signal.SIGINT)
"""


def test_a_stop_that_arrives_inside_a_finalizer_is_not_lost():
    argv = [sys.executable, "-c", SIGNAL_INSIDE_A_FINALIZER]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("stopped\nlater\n", "")
