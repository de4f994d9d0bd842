"""The control plane's rules are the same on both runtimes, so these tests use the quicker one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from django.test import Client
from django.utils import timezone

from tests.api.support import Driver


@pytest.fixture
def local(db, monkeypatch):
    """Calls the API in this process, with an operator's key. There is no node and no template."""
    # pytest may load this file before Django is set up.
    from sandboxes.models import Team
    from sandboxes.upkeep import health

    # No worker runs here, so in a process that is a minute old the periodic tasks would count as stalled.
    monkeypatch.setattr(health, "_watching_since", timezone.now())
    return Client(headers={"X-API-Key": Team.objects.create(name="local").issue_key("test", operator=True)})


@pytest.fixture
def play_node(local, monkeypatch):
    """Makes nodes for `local`. Background work is done at once, since only this thread sees the test's database."""
    from sandboxes.db import leases, threads
    from tests.api.played import PlayedNode

    monkeypatch.setattr(threads, "_background", SimpleNamespace(submit=lambda work: work()))
    monkeypatch.setattr(threads, "close_old_connections", lambda: None)
    monkeypatch.setattr(leases, "_renewing", True)
    with ExitStack() as stack:
        yield lambda name="a": stack.enter_context(closing(PlayedNode(name)))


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
