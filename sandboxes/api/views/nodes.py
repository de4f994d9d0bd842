"""The routes that host agents call. They speak `aenv_common.protocol.messages`, and are not part of the public API."""

import hmac
from typing import TypeVar

import msgspec
from django.conf import settings
from django.http import HttpResponse
from rest_framework.request import Request

from aenv_common.api.errors import ApiError, BadRequest
from aenv_common.api.views import ApiView
from aenv_common.protocol.messages import Enrolment, NodeReport, ReportChanges, UsageSample
from sandboxes import routing
from sandboxes.models import Node
from sandboxes.nodes.urls import check_url
from sandboxes.upkeep import heartbeats


class _AnyHeartbeat(msgspec.Struct):
    since: str | None = None


Message = TypeVar("Message", Enrolment, _AnyHeartbeat, NodeReport, ReportChanges, UsageSample)


class NodeView(ApiView):
    authentication_classes = []
    schema = None

    @property
    def token(self) -> str:
        return self.request.META.get("HTTP_AUTHORIZATION", "").removeprefix("Bearer ")

    @property
    def node(self) -> Node:
        if node := routing.node_with_token(self.token):
            return node
        raise ApiError(401, "This node's token is not known: it was revoked or replaced. Use `aenv join --again`.")

    def read(self, kind: type[Message]) -> Message:
        """Unlike a form, this passes over unknown fields, because a node may be of a newer release."""
        try:
            return msgspec.json.decode(self.request.body, type=kind)
        except (ValueError, RecursionError) as error:
            raise BadRequest(
                f"The body is not a valid {kind.__name__.removeprefix('_Any')}: {error}. Do the versions of aenv match?"
            ) from None

    def reply(self, message: msgspec.Struct) -> HttpResponse:
        return HttpResponse(msgspec.json.encode(message), content_type="application/json")


class Enrol(NodeView):
    def post(self, request: Request) -> HttpResponse:
        if not self.token or not hmac.compare_digest(self.token.encode(), settings.AENV_JOIN_TOKEN.encode()):
            raise ApiError(401, "Wrong join token. Set AENV_JOIN_TOKEN to join_token from the server's data folder.")
        name = self.read(Enrolment).name
        if not (0 < len(name) <= 255 and name.isprintable()):
            raise BadRequest("A node's name must be 1 to 255 printable characters. Set AENV_NODE_NAME.")
        return self.reply(heartbeats.enrol(name))


class Heartbeat(NodeView):
    def post(self, request: Request) -> HttpResponse:
        node = self.node
        if self.read(_AnyHeartbeat).since is not None:
            return self.reply(heartbeats.record_changes(node, self.read(ReportChanges)))
        report = self.read(NodeReport)
        if (report.url.removesuffix("/"), report.pinned_tls) != (node.url, node.pinned_tls):
            sender = request.headers.get("X-Forwarded-For") or request.META["REMOTE_ADDR"]
            check_url(report.url, pinned_tls=report.pinned_tls, sender=sender, over_tls=request.is_secure())
        return self.reply(heartbeats.record_heartbeat(node, report))
