import time

import pytest


def wait_until(condition, timeout_s=30, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    delay_s = 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"Waited {timeout_s} s for {what or condition}")
        time.sleep(delay_s)
        delay_s = min(delay_s * 1.5, 0.25)
    return value
