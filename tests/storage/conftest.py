import os
from contextlib import ExitStack

import pytest

from aenv_common.store import packs
from aenv_common.store.objects import base, open_store
from tests.guest.examples import pytest_configure  # noqa: F401
from tests.storage import seaweed
from tests.storage.support import KIB, MIB, Node, StagedGateway, publish, publish_version_1


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "store"))


@pytest.fixture(params=[publish_version_1, publish], ids=["version 1", "version 2"])
def publish_either(request):
    return request.param


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 512 * KIB)


@pytest.fixture
def gateway(tmp_path):
    """Serves the same folder as `store`."""
    with StagedGateway(tmp_path / "store") as server:
        yield server
        server.shutdown()


@pytest.fixture
def start_node(tmp_path):
    with ExitStack() as stack:

        def start(name="node", store_url=str(tmp_path / "store"), cache_limit_bytes=256 * MIB, disk_servers=1):
            node = Node(tmp_path / name, store_url, cache_limit_bytes, disk_servers)
            stack.callback(node.close)
            return node.attach()

        yield start


@pytest.fixture
def node(start_node):
    return start_node()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in seaweed.ENVIRONMENT.items():
            patch.setenv(name, value)
        server = seaweed.Seaweed(tmp_path_factory.mktemp("s3"))
        server.start()
        yield server
        server.stop()


@pytest.fixture
def s3_url(s3_server):
    return s3_server.url(f"tests/{os.urandom(4).hex()}")


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(base, "RETRY_DELAYS_S", (0.001,) * len(base.RETRY_DELAYS_S))
