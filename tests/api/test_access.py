import re

import httpx
import pytest

from tests.api.support import new_team_key, query, refusal


@pytest.fixture(scope="module")
def anonymous(gvisor):
    with httpx.Client(base_url=gvisor.url, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def routes(gvisor):
    with gvisor.client() as client:
        paths = client.get("/openapi.json").raise_for_status().json()["paths"]
    return [(method, path) for path, methods in paths.items() for method in methods]


def test_only_health_answers_without_a_key(anonymous, routes):
    assert len(routes) > 30
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/volumes")]:
        response = anonymous.request(method, re.sub(r"\{\w+\}", "x", path))
        if path == "/health":
            assert response.status_code == 204
        else:
            assert "E2B_API_KEY" in refusal(response, 401), path


def test_an_unknown_key_is_refused(anonymous):
    assert "not known" in refusal(anonymous.get("/v2/sandboxes", headers={"X-API-Key": "e2b_" + "0" * 40}), 401)


def test_keys_have_e2bs_shape_and_are_stored_only_as_digests(gvisor):
    assert re.fullmatch("e2b_[0-9a-f]{40}", gvisor.api_key)
    stored = query(gvisor, "SELECT * FROM sandboxes_apikey")
    assert stored
    assert gvisor.api_key[4:] not in str(stored)


@pytest.mark.slow
def test_another_teams_sandbox_and_snapshot_look_like_missing_ones(gvisor, driver, routes):
    sandbox_id = driver.create()
    snapshot_id = driver.do(sandbox_id, "snapshots", name="private")["snapshotID"]
    bodies = {
        "timeout": {"timeout": 1},
        "rollback": {"snapshotID": snapshot_id},
        "paused-retention": {"pausedRetentionSeconds": 1},
    }
    headers = {"X-API-Key": new_team_key(gvisor, "strangers")}
    with httpx.Client(base_url=gvisor.url, headers=headers, trust_env=False) as stranger:
        for method, path in [(method, path) for method, path in routes if "{sandboxID}" in path]:
            body = bodies.get(path.rpartition("/")[2])
            theirs = refusal(stranger.request(method, path.format(sandboxID=sandbox_id, name="db"), json=body), 404)
            nobodys = refusal(stranger.request(method, path.format(sandboxID="nosuch", name="db"), json=body), 404)
            assert theirs == nobodys.replace("nosuch", sandbox_id)
        for listing in ("/sandboxes", "/v2/sandboxes", "/snapshots"):
            assert stranger.get(listing).json() == []
        assert stranger.get("/sandboxes/metrics", params={"sandbox_ids": sandbox_id}).json() == {"sandboxes": {}}
        for reference in (snapshot_id, "private"):
            refusal(stranger.post("/v2/sandboxes", json={"templateID": reference}), 404)
            refusal(stranger.get(f"/snapshots/{reference}"), 404)
            refusal(stranger.delete(f"/templates/{reference}"), 404)
    assert driver.detail(sandbox_id)["state"] == "running"
    assert driver.get(f"/snapshots/{snapshot_id}")["names"] == ["private:default"]


@pytest.mark.parametrize("route", ["enrol", "heartbeat"])
def test_an_api_key_does_not_speak_for_a_node(gvisor, anonymous, route):
    for headers in ({}, {"Authorization": f"Bearer {gvisor.api_key}"}, {"X-API-Key": gvisor.api_key}):
        refusal(anonymous.post(f"/internal/nodes/{route}", json={"name": "other"}, headers=headers), 401)


def test_browsers_may_call_and_read_the_cursor(anonymous, driver):
    origin = {"Origin": "http://localhost:3000"}
    asking = {"Access-Control-Request-Method": "DELETE", "Access-Control-Request-Headers": "x-api-key"}
    preflight = anonymous.options("/sandboxes/x", headers=origin | asking)
    assert preflight.is_success
    assert "DELETE" in preflight.headers["Access-Control-Allow-Methods"]
    assert "*" in preflight.headers["Access-Control-Allow-Headers"]
    for response in (driver.http.get("/v2/sandboxes", headers=origin), anonymous.get("/nosuch", headers=origin)):
        assert response.headers.get_list("Access-Control-Allow-Origin") == ["*"]
        assert response.headers["Access-Control-Expose-Headers"] == "*"
        assert "Access-Control-Allow-Credentials" not in response.headers
