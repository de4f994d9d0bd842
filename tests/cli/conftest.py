import secrets

import pytest
from e2b import Sandbox, SandboxQuery

from tests.cli.support import Cli


@pytest.fixture
def aenv(gvisor, tmp_path):
    """The command, pointed at the shared instance by the E2B variables."""
    return Cli(tmp_path, gvisor.connection.environment())


@pytest.fixture
def bare(tmp_path):
    """The command, with no server set."""
    return Cli(tmp_path, {})


@pytest.fixture(scope="module")
def box(gvisor):
    made = Sandbox.create("base", timeout=1800, **gvisor.sdk_options)
    yield made
    made.kill()


@pytest.fixture
def label(gvisor):
    """`KEY=VALUE`, unique to the test. Sandboxes that have it are killed afterwards."""
    value = f"{secrets.token_hex(4)} a&b=%41"
    yield f"test={value}"
    for each in Sandbox.list(SandboxQuery(metadata={"test": value}), **gvisor.sdk_options).next_items():
        Sandbox.kill(each.sandbox_id, **gvisor.sdk_options)
