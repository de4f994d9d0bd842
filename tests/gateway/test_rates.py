"""How fast a client may call the API."""

import pytest

from aenv_site.gateway.guards import rates
from aenv_site.gateway.processes import shared


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    for name, value in {"KEY_PER_S": 0.001, "KEY_BURST": 5, "ADDRESS_PER_S": 0.001, "ADDRESS_BURST": 3}.items():
        monkeypatch.setattr(rates, name, value)


def listing(rig, key):
    return rig.http.get("/v2/sandboxes", headers={"X-API-Key": key})


def test_wrong_keys_are_cut_off_and_keys_and_nodes_at_their_address_go_on(rig, django_assert_num_queries):
    key, node = rig.team.issue_key("k"), {"Authorization": f"Bearer {rig.node.node_token}"}

    def others():
        return listing(rig, key).status_code, rig.http.post("/internal/nodes/heartbeat", headers=node).status_code

    assert others() == (200, 400)
    assert [listing(rig, wrong).status_code for wrong in ("a", "é".encode(), "")] == [401] * 3
    with django_assert_num_queries(0):
        refused = listing(rig, "b")
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert rig.http.post("/console/sign-in").status_code == 429
    assert others() == (200, 400)


def test_one_key_cannot_use_up_anothers_rate_nor_its_own_sandboxes(rig):
    eager, other, sandbox = rig.team.issue_key("eager"), rig.team.issue_key("other"), rig.sandbox()
    assert [listing(rig, eager).status_code for _ in range(6)] == [200] * 5 + [429]
    assert listing(rig, other).status_code == 200
    assert rig.http.get("/", headers={"Host": f"3000-{sandbox.id}.localhost", "X-API-Key": eager}).status_code == 204


def test_a_bucket_fills_again_and_a_crowd_does_not_push_it_out(monkeypatch):
    monkeypatch.setattr(shared, "SIZE_BYTES", 16 * rates.SLOTS_TRIED)
    rate, now = rates.Rate(1, 2, ""), [0.0]
    monkeypatch.setattr(rates, "monotonic", lambda: now[0])
    for client in ("a", "a", *map(str, range(100))):
        rate.check(client)
        rate.charge(client)
    with pytest.raises(rates.ApiError):
        rate.check("a")
    now[0] = 1
    rate.check("a")
