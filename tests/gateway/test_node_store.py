import hashlib

import pytest

from aenv_common.store.errors import StoreUnavailable
from aenv_common.store.objects import open_store
from tests.api.support import query


@pytest.fixture(scope="module")
def token(gvisor):
    return query(gvisor, "SELECT node_token FROM sandboxes_node WHERE name = 'local'")[0]["node_token"]


def test_a_node_reads_and_writes_the_store(gvisor, token):
    store = open_store(f"{gvisor.url}/internal/store", token)
    key = f"hints/{hashlib.sha256(b'test_node_store').hexdigest()}"
    assert (store.get(key), store.exists(key)) == (None, False)
    store.put(key, b"content")
    assert (store.get(key), store.exists(key)) == (b"content", True)
    assert (store.get_range(key, 3, 5), store.get_range(key, 3, 99)) == (b"te", b"tent")
    with pytest.raises(StoreUnavailable, match="only start and end"):
        store.get_range(key, 5, 3)
    assert open_store((gvisor.data_dir / "store").as_uri()).get(key) == b"content"


def test_nobody_else_does(gvisor, http):
    for credential in ("", "Bearer x", f"Bearer {gvisor.api_key}", "Bearer é".encode()):
        for method in ("GET", "HEAD", "PUT"):
            answer = http.request(method, "/internal/store/hints/any", headers={"Authorization": credential})
            assert answer.status_code == 401


@pytest.mark.parametrize(
    "key", ["", "%2e%2e/api_key", "chunks/%2e%2e/%2e%2e/api_key", "hints/a%00", "hints/" + "x" * 999]
)
def test_a_key_cannot_leave_the_store(http, token, key):
    assert http.get(f"/internal/store/{key}", headers={"Authorization": f"Bearer {token}"}).status_code == 400
