"""A command that is taken up again goes on from what reached the client, through whichever gateway."""

import socket
from contextlib import closing

import httpx
import pytest

from sandboxes.models import Team
from tests.gateway.rig import OUTPUT


@pytest.fixture
def headers(rig):
    sandbox = rig.sandbox()
    rig.team.issue_key("any")
    Team.objects.update(accepts_shared_tokens=True)
    return {"E2b-Sandbox-Id": sandbox.id, "E2b-Sandbox-Port": "49983", "X-Access-Token": sandbox.envd_token}


def receipts_through(rig, url, headers):
    rig.http.post(f"{url}/process.Process/Connect", headers=headers).raise_for_status()
    return rig.seen[-1].headers.get("X-Aenv-Receipts")


def test_each_gateway_shows_the_receipt_of_a_stream_that_broke_at_another(headers, rig):
    other = rig.add_gateway()
    with rig.http.stream("POST", "/process.Process/Start", headers=headers) as stream:
        chunks = stream.iter_raw()
        assert next(chunks) == OUTPUT
        name = rig.seen[-1].headers["X-Aenv-Stream"]
        assert receipts_through(rig, other, headers) is None
    assert [receipts_through(rig, url, headers) for url in (other, rig.url)] == [f"{name}={len(OUTPUT)}"] * 2


def test_a_dead_gateway_is_passed_over_but_not_a_stalled_one(headers, rig, tmp_path, monkeypatch):
    monkeypatch.setattr("aenv_site.gateway.processes.peers.GIVE_UP_AFTER_S", 0.05)
    path = tmp_path / "a.peer"
    with closing(socket.create_server(str(path), family=socket.AF_UNIX)), pytest.raises(httpx.HTTPError, match="503"):
        receipts_through(rig, rig.url, headers)
    monkeypatch.setattr("aenv_site.gateway.processes.peers.GIVE_UP_AFTER_S", 30)
    assert receipts_through(rig, rig.url, headers) is None
    assert not path.exists()
