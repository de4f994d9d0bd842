import pytest

from tests.upgrade.releases import RELEASES, unpack


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder with the files of that release."""
    folder = tmp_path_factory.mktemp("release")
    unpack(RELEASES[request.param], folder)
    return folder
