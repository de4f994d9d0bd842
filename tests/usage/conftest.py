import pytest


@pytest.fixture
def cluster(db):
    # pytest may load this file before Django is set up.
    from tests.usage.support import Cluster

    return Cluster()
