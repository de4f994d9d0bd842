"""The control plane's rules are the same on both runtimes, so these tests use the quicker one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.api.support import Driver


@pytest.fixture
def driver(gvisor):
    with closing(Driver(gvisor)) as driver:
        yield driver


@pytest.fixture(scope="module")
def bystander(gvisor):
    """The ID of a running sandbox, for tests that leave it as it is."""
    with closing(Driver(gvisor)) as driver:
        yield driver.create(timeout=1800)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool
