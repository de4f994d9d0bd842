import shutil

import pytest

from tests.templates.images import Image, busybox_layer
from tests.templates.registries import run_registry


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with run_registry(folder) as running:
        yield running
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def busybox(registry):
    """The reference of an image that holds BusyBox and nothing else."""
    return registry.push("busybox", Image(busybox_layer()))


@pytest.fixture
def client(gvisor):
    with gvisor.client() as made:
        yield made
