import shutil

import pytest
from django.test import override_settings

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
def team(db):
    # pytest may load this file before Django is set up.
    from sandboxes.models import Team

    return Team.objects.create(name="first")


@pytest.fixture
def pull(team, tmp_path):
    """Downloads an image in this process. Further keywords are settings."""
    from templates_app.builder.sources import references
    from templates_app.builder.sources.registry import Registry

    def pull(text, login=None, team=team, **chosen):
        with (
            override_settings(**{"AENV_PRIVATE_REGISTRIES": ["http://127.0.0.1:*"], **chosen}),
            Registry(references.parse(text), login, team.pk, tmp_path / "blobs", lambda: None) as source,
        ):
            image = source.image()
            for layer in image.layers:
                layer.open().close()
            return image

    return pull


@pytest.fixture
def client(gvisor):
    with gvisor.client() as made:
        yield made
