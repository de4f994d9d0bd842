"""Which URLs a node may give as its own. No test here connects to one."""

import msgspec
import pytest
from django.test import Client

from aenv_common.api.errors import BadRequest
from sandboxes.nodes.urls import check_url

REMOTE = "192.0.2.7"


@pytest.mark.parametrize(
    ("url", "how", "why"),
    [
        *((f"http://{host}:1", {}, "loopback") for host in ("127.0.0.1", "0x7f.1", "0.0.0.0", "[::1]", "a.localhost.")),
        ("http://[::ffff:127.0.0.1]:1", {}, "loopback"),
        ("http://127.0.0.1:1", {"pinned_tls": True}, "loopback"),
        ("http://169.254.0.1", {"sender": "127.0.0.1"}, "link-local"),
        ("https://node.example:1", {"over_tls": True}, "AENV_NODE_TLS"),
        *((url, {}, "is not like") for url in ("", "ftp://a", "http://a/any?", "http://a#", "http://a:b", "http://[")),
    ],
)
def test_a_url_that_could_lead_to_another_service_is_refused(url, how, why):
    with pytest.raises(BadRequest, match=why):
        check_url(url, **{"pinned_tls": False, "sender": REMOTE, "over_tls": False} | how)


def test_a_heartbeat_moves_a_node_only_to_a_url_that_is_its_own(play_node):
    node = play_node("a")

    def moved_to(url, sender, secure=False, **fields):
        headers = {"Authorization": f"Bearer {node.row.node_token}", "X-Forwarded-For": sender}
        body = msgspec.json.encode(node.report(url=url, **fields))
        Client().post("/internal/nodes/heartbeat", body, "application/json", secure=secure, headers=headers)
        node.row.refresh_from_db()
        return node.row.url == url

    assert not moved_to("http://127.0.0.1:1", REMOTE)
    assert not moved_to("https://node.example:1", REMOTE, secure=True)
    assert moved_to("https://node.example:1", REMOTE, secure=True, pinned_tls=True)
    assert moved_to("http://node.example:1", REMOTE)
    assert moved_to("http://127.0.0.1:1", "127.0.0.1")
