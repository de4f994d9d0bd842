"""Tokens, private traffic and what a guest gets to see."""

import pytest
import trustme
from django.utils import timezone
from e2b import AuthenticationException

from sandboxes.models import Node, Sandbox, Team
from sandboxes.routing import find_route
from tests.gateway.serving import PORT, envd_token, routed, serve

ENVD, INTERPRETER = 49983, 49999
TRAFFIC = "E2B-Traffic-Access-Token"


def test_envd_takes_only_its_own_token(gvisor, http, served, create):
    def status(**headers):
        return http.get("/health", headers={**routed(served, ENVD), **headers}).status_code

    assert status(**{"X-Access-Token": envd_token(gvisor, served)}) == 204
    assert status() == 401
    assert status(**{"X-Access-Token": ""}) == 401
    assert status(**{"X-Access-Token": "é".encode()}) == 401
    assert status(**{"X-Access-Token": envd_token(gvisor, create())}) == 401
    assert status(**{"X-Access-Token": served.traffic_access_token, TRAFFIC: served.traffic_access_token}) == 401


def test_the_interpreter_needs_a_token_even_on_a_public_sandbox(http, served):
    refused = http.get("/contexts", headers=routed(served, INTERPRETER))
    assert refused.status_code == 403
    assert "AENV_OPEN_INTERPRETER" in refused.json()["message"]
    assert http.get(
        "/contexts", headers={**routed(served, INTERPRETER), TRAFFIC: served.traffic_access_token}
    ).is_success


@pytest.mark.parametrize("port", [49980, 49981, 49982])
def test_the_daemons_private_ports_are_closed_to_everyone(gvisor, http, served, port):
    tokens = {"X-Access-Token": envd_token(gvisor, served), TRAFFIC: served.traffic_access_token}
    assert http.get("/status", headers={**routed(served, port), **tokens}).status_code == 403


def test_a_private_sandbox_takes_only_its_own_traffic_token(http, served, create):
    private = create(network={"allow_public_traffic": False})
    serve(private)
    tokens = ["", served.traffic_access_token, private.traffic_access_token]
    assert [http.get("/", headers={**routed(private), TRAFFIC: token}).status_code for token in tokens] == [
        403,
        403,
        200,
    ]
    assert http.get("/", headers={"Host": private.get_host(PORT)}).status_code == 403


def test_a_service_sees_its_own_credentials_and_none_of_ours(gvisor, http, served):
    ours = {
        "X-Access-Token": envd_token(gvisor, served),
        TRAFFIC: served.traffic_access_token,
        "X-API-Key": gvisor.api_key,
        "X-Aenv-Host": "chosen.by.client",
        "X-Aenv-Scheme": "https",
    }
    seen = http.get("/", headers={**routed(served), **ours}).json()["headers"]
    assert not set(ours.values()) & set(seen.values())
    assert not [name for name in seen if name.startswith(("x-aenv", "e2b"))]

    its_own = {"authorization": "Bearer mine", "x-api-key": "mine", "x-access-token": "mine"}
    assert its_own.items() <= http.get("/", headers={**routed(served), **its_own}).json()["headers"].items()


def test_the_host_can_be_masked(http, create):
    sandbox = create(network={"mask_request_host": "app.example:${PORT}"})
    serve(sandbox)
    seen = http.get("/", headers={"Host": sandbox.get_host(PORT)}).json()["headers"]
    assert (seen["host"], seen["x-forwarded-host"]) == (f"app.example:{PORT}", sandbox.get_host(PORT))


def test_a_port_that_speaks_tls_is_spoken_to_in_tls(http, create):
    sandbox = create(network={"https_ports": [PORT]})
    serve(sandbox, pem=trustme.CA().issue_cert("self.signed").private_key_and_cert_chain_pem.bytes())
    assert http.get("/secret", headers=routed(sandbox)).json()["target"] == "/secret"


def test_a_browser_may_call_envd_but_a_service_decides_for_itself(http, served):
    preflight = {"Origin": "http://page.example", "Access-Control-Request-Method": "POST"}
    for host in (served.get_host(ENVD), served.get_host(INTERPRETER), "api.localhost"):
        answer = http.options("/files", headers={**preflight, "Host": host})
        assert answer.is_success
        assert answer.headers["access-control-allow-origin"] == "*"
    own = http.options("/", headers={**preflight, "Host": served.get_host(PORT)})
    assert own.json()["method"] == "OPTIONS"
    assert "access-control-allow-origin" not in own.headers


def test_a_killed_sandbox_is_gone_at_once_though_its_route_was_cached(gvisor, http, create):
    sandbox = create()
    headers = {**routed(sandbox, ENVD), "X-Access-Token": envd_token(gvisor, sandbox)}
    assert http.get("/health", headers=headers).status_code == 204
    sandbox.kill()
    answer = http.get("/health", headers=headers)
    assert answer.status_code == 502
    assert answer.json() == {"code": 502, "message": "The sandbox was not found", "sandboxId": sandbox.sandbox_id}


def test_a_route_takes_one_query(db, django_assert_num_queries):
    owners = {"team": Team.objects.create(name="t"), "node": Node.objects.create(name="n")}
    sandbox = Sandbox.objects.create(end_at=timezone.now(), cpu_count=1, memory_mib=128, disk_mib=1, **owners)
    with django_assert_num_queries(1):
        assert find_route(sandbox.id).envd_token == sandbox.envd_token


def test_a_revoked_keys_client_loses_its_command_and_the_sandbox_and_another_goes_on(gvisor, http, served):
    with gvisor.client() as api:
        key = api.post("/api-keys", json={"name": "leaked"}).raise_for_status().json()
        leaked = type(served).connect(served.sandbox_id, **gvisor.sdk_options | {"api_key": key["key"]})
        waiting, url = leaked.commands.run("cat", background=True, stdin=True), leaked.download_url("/etc/hostname")
        assert http.get(url).status_code == 200
        api.delete(f"/api-keys/{key['keyID']}").raise_for_status()
    with pytest.raises(Exception, match=r"(?i)reset|connection|envdAccessToken"):
        waiting.wait()
    with pytest.raises(AuthenticationException, match="connect to the sandbox again"):
        leaked.commands.run("id")
    assert http.get(url).status_code == 401
    assert served.commands.kill(waiting.pid)
