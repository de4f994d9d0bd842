import pytest

from tests.rollouts.support import leftovers


@pytest.fixture(autouse=True)
def nothing_is_left(gvisor):
    gvisor.point_sdk_here()
    yield
    assert leftovers(gvisor) == []
