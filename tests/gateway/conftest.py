from contextlib import ExitStack

import pytest
from e2b_code_interpreter import Sandbox

from tests.gateway.serving import serve, visitor


@pytest.fixture(scope="module")
def served(gvisor):
    """A sandbox that runs guest_service.py, shared by a file's tests."""
    with Sandbox.create("base", **gvisor.sdk_options) as sandbox:
        serve(sandbox)
        yield sandbox


@pytest.fixture
def create(gvisor):
    """Creates sandboxes that end with the test."""
    made = []

    def create(**options):
        made.append(Sandbox.create("base", **options, **gvisor.sdk_options))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture
def rig(db, monkeypatch, tmp_path):
    # pytest may load this file before Django is set up.
    from tests.gateway.rig import Rig

    with ExitStack() as stack:
        yield Rig(stack, monkeypatch, tmp_path)


@pytest.fixture
def http(gvisor):
    with visitor(gvisor) as client:
        yield client
