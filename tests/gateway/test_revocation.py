"""All that a key or an account gave access to ends with it, and nobody else's access does."""

from contextlib import closing
from itertools import islice
from types import SimpleNamespace

import httpx
import pytest
from django.contrib.auth.models import User
from django.test import Client
from e2b.sandbox.signature import get_signature

from sandboxes.models import ApiKey, AuditEntry, Membership, Team
from tests.support.waiting import wait_until

ENVD, INTERPRETER, SERVICE = 49983, 49999, 3000
# Of the node's endless answer: they take longer than several checks of a stream's access.
MANY_LINES = 20


@pytest.fixture
def sandbox(rig):
    return rig.sandbox(network_options={"allow_public_traffic": False})


def client_of(rig, sandbox, name):
    key = rig.team.issue_key(name)
    shown = rig.http.get(f"/sandboxes/{sandbox.id}", headers={"X-API-Key": key}).raise_for_status().json()
    return holding(sandbox, shown["envdAccessToken"], shown["trafficAccessToken"])


def holding(sandbox, token, traffic_token):
    def headers(port):
        tokens = {"X-Access-Token": token, "E2B-Traffic-Access-Token": traffic_token}
        return {"E2b-Sandbox-Id": sandbox.id, "E2b-Sandbox-Port": str(port), **tokens}

    signed = {"path": "a", "username": "user", "signature": get_signature("a", "read", "user", token)["signature"]}
    ways = {
        **{port: {"url": "/stream", "headers": headers(port)} for port in (ENVD, INTERPRETER, SERVICE)},
        "searched": {"url": "/files", "params": signed},
        "named": {"url": "/files", "params": signed, "headers": {"Host": f"{ENVD}-{sandbox.id}.localhost"}},
    }
    return SimpleNamespace(token=token, ways=ways)


def statuses(rig, client):
    found = []
    for way in client.ways.values():
        with rig.http.stream("GET", **way) as answer:
            found.append(answer.status_code)
    return found


def revoke(name):
    ApiKey.objects.get(name=name).delete()


def assert_breaks(lines):
    with pytest.raises(httpx.TransportError):
        list(islice(lines, 200 * MANY_LINES))


def assert_goes_on(lines):
    assert len(list(islice(lines, MANY_LINES))) == MANY_LINES


def test_tokens_and_signed_urls_end_with_their_key(rig, sandbox):
    leaked, other = client_of(rig, sandbox, "leaked"), client_of(rig, sandbox, "other")
    assert statuses(rig, leaked) == [200] * 5
    revoke("leaked")
    wait_until(lambda: statuses(rig, leaked)[0] != 200, 5)
    assert statuses(rig, leaked) == [401, 403, 403, 401, 401]
    assert statuses(rig, other) == [200] * 5


@pytest.mark.parametrize("way", [ENVD, SERVICE, "searched"])
def test_an_open_stream_ends_with_its_key(rig, sandbox, way):
    leaked, other = client_of(rig, sandbox, "leaked"), client_of(rig, sandbox, "other")
    with rig.http.stream("GET", **leaked.ways[way]) as ending, rig.http.stream("GET", **other.ways[way]) as lasting:
        revoke("leaked")
        assert_breaks(ending.iter_lines())
        assert_goes_on(lasting.iter_lines())


def test_a_new_keys_token_works_at_once_and_is_kept_from_the_guest(rig, monkeypatch):
    monkeypatch.setattr("aenv_site.gateway.lookups.FRESH_S", 3600)
    public = rig.sandbox()
    for name, port in (("first", ENVD), ("second", ENVD), ("third", SERVICE)):
        headers = client_of(rig, public, name).ways[port]["headers"]
        assert rig.http.get("/", headers=headers).status_code == 204
        assert "X-Access-Token" not in rig.seen[-1].headers


def test_no_token_comes_from_the_stored_secret_or_from_another_token(rig, sandbox):
    first, second = client_of(rig, sandbox, "first"), client_of(rig, sandbox, "second")
    elsewhere = client_of(rig, rig.sandbox(), "third").token
    for token in (sandbox.envd_token, first.token[:32] + second.token[32:], elsewhere):
        assert rig.http.get(**holding(sandbox, token, token).ways[ENVD]).status_code == 401


def test_the_tokens_of_release_0_1_last_until_a_key_of_that_time_is_revoked(rig, sandbox):
    rig.team.issue_key("old")
    ApiKey.objects.update(knows_shared_tokens=True)
    Team.objects.update(accepts_shared_tokens=True)
    shared, new = holding(sandbox, sandbox.envd_token, sandbox.traffic_token), client_of(rig, sandbox, "new")
    client_of(rig, sandbox, "brief")
    revoke("brief")
    assert statuses(rig, shared) == [200] * 5
    revoke("old")
    wait_until(lambda: statuses(rig, shared)[0] != 200, 5)
    assert (statuses(rig, shared), statuses(rig, new)) == ([401, 403, 403, 401, 401], [200] * 5)


@pytest.fixture
def cookie(rig):
    client, user = Client(), User.objects.create(username="ada")
    Membership.objects.create(team=rig.team, user=user, role="member")
    client.force_login(user)
    return f"aenv_session={client.cookies['aenv_session'].value}"


@pytest.mark.parametrize(
    "end",
    [
        lambda: Membership.objects.all().delete(),
        lambda: Membership.objects.update(role="viewer"),
        lambda: User.objects.update(is_active=False),
        lambda: User.objects.update(password="another"),
    ],
    ids=["removed", "demoted", "disabled", "new password"],
)
def test_a_console_download_ends_with_its_users_access(rig, sandbox, cookie, end):
    url = f"/console/t/team/sandboxes/{sandbox.id}/download?path=/a"
    with rig.http.stream("GET", url, headers={"Cookie": cookie}) as answer:
        assert_goes_on(lines := answer.iter_lines())
        end()
        assert_breaks(lines)
    assert AuditEntry.objects.filter(action="file.download").count() == 1


def form_upload(sandbox, cookie, sent):
    head = f"POST /console/t/team/sandboxes/{sandbox.id}/upload?path=/ HTTP/1.1\r\nHost: a\r\nCookie: {cookie}\r\n"
    return f"{head}Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 9999999\r\n\r\n{sent}".encode()


def test_a_console_upload_ends_with_its_users_access(rig, sandbox, cookie):
    part = '--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + "x" * 600_000
    with closing(rig.connect(form_upload(sandbox, cookie, part))) as connection:
        wait_until(lambda: rig.seen)
        Membership.objects.all().delete()
        with pytest.raises(ConnectionResetError):
            connection.recv(1)


def test_a_console_upload_that_never_comes_to_a_file_is_refused(rig, sandbox, monkeypatch):
    monkeypatch.setattr("aenv_site.gateway.console.BODY_TIMEOUT_S", 0.01)
    with closing(rig.connect(form_upload(sandbox, "", "--b\r\n"))) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"
