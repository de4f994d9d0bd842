from contextlib import closing

import pytest

from aenv.rollouts.recording import recorder, sender
from tests.rollouts.mock_server import MockServer
from tests.rollouts.support import leftovers


@pytest.fixture(autouse=True)
def nothing_is_left(request):
    """For the tests that start sandboxes, which are all marked as slow."""
    if not request.node.get_closest_marker("slow"):
        yield
        return
    instance = request.getfixturevalue("instance" if "instance" in request.fixturenames else "gvisor")
    instance.point_sdk_here()
    yield
    assert leftovers(instance) == []


@pytest.fixture
def server(monkeypatch):
    """A mock of the control API, which is also the server that a `Run` finds. Retries of records hardly wait."""
    monkeypatch.setattr(sender, "RETRY_WAITS_S", (0.001,) * len(sender.RETRY_WAITS_S))
    with closing(MockServer()) as made:
        for name, value in made.connection.environment().items():
            monkeypatch.setenv(name, value)
        yield made
        recorder.finish_shared()
