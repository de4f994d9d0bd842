"""Nodes and API keys. A key has no role, so only an operator's may make more of them."""

import uuid
from contextlib import suppress
from typing import Any

from django.db.models import QuerySet
from rest_framework import serializers as s
from rest_framework.response import Response

from aenv_common.api.errors import Conflict, NotFound
from aenv_common.api.forms import Flag, Form, Text
from aenv_common.api.views import ApiView, route
from sandboxes.models import ApiKey, Node, Team
from sandboxes.models.teams import digest_of
from sandboxes.teams import audit
from sandboxes.upkeep import draining, heartbeats


class ShownNode(s.Serializer[object]):
    nodeID = s.CharField(source="id")
    name = s.CharField()
    live = s.BooleanField(source="is_live", help_text="Whether its heartbeats arrive.")
    heardAt = s.DateTimeField(source="heard_at", allow_null=True)
    runtime = s.CharField(allow_blank=True)
    cpuCount = s.IntegerField(source="cpu_count")
    memoryMB = s.IntegerField(source="memory_total_mib")
    memoryAvailableMB = s.IntegerField(source="memory_available_mib")
    sandboxCount = s.IntegerField(source="sandbox_count")
    maxSandboxes = s.IntegerField(source="max_sandboxes")
    state = s.CharField(help_text="`ready`, `draining`, `stopped` (after a drain), `silent`, `lost` or `revoked`.")
    troubles = s.ListField(child=s.CharField(), help_text="What is wrong with it now, such as a full disk.")
    version = s.CharField(allow_blank=True)
    remaining = s.SerializerMethodField(help_text="Draining: the sandboxes and snapshots that still depend on it.")

    def get_remaining(self, node: Node) -> int | None:
        return draining.remaining(node) if node.draining or node.leaving else None


class NewKey(Form):
    name = Text(max_length=128)
    team = Text(max_length=64, required=False, help_text="A team's name. By default, the caller's team.")
    operator = Flag(default=False)


class ShownKey(s.Serializer[Any]):
    keyID = s.UUIDField(source="id")
    name = s.CharField()
    team = s.CharField(source="team.name")
    hint = s.CharField(help_text="The two ends of the key.")
    operator = s.BooleanField()
    createdAt = s.DateTimeField(source="created_at")
    lastUsedAt = s.DateTimeField(source="last_used_at", allow_null=True)


class IssuedKey(ShownKey):
    key = s.CharField(help_text="It cannot be shown again.")


class Nodes(ApiView):
    @route("listNodes", {200: ShownNode(many=True)}, operator=True)
    def get(self) -> QuerySet[Node]:
        return Node.objects.order_by("name")


class Drain(ApiView):
    @route("drainNode", {200: ShownNode}, operator=True)
    def put(self, node: str) -> Node:
        """It takes no new sandboxes, and its own move to other nodes. It may be stopped once `remaining` is 0."""
        found = heartbeats.access_node(node)
        draining.set_draining(found, True)
        return found

    @route("undrainNode", {200: ShownNode}, operator=True)
    def delete(self, node: str) -> Node:
        found = heartbeats.access_node(node)
        draining.set_draining(found, False)
        return found


class NodeCredential(ApiView):
    @route("revokeNode", {200: ShownNode}, operator=True)
    def delete(self, node: str) -> Node:
        """The node is shut out at once, and its running sandboxes are lost. Drain it first to keep them."""
        found = heartbeats.access_node(node)
        heartbeats.revoke(found)
        return found


class Keys(ApiView):
    @route("listApiKeys", {200: ShownKey(many=True)}, operator=True)
    def get(self) -> QuerySet[ApiKey]:
        """Every team's keys."""
        return ApiKey.objects.select_related("team").order_by("team__name", "created_at")

    @route("createApiKey", {201: IssuedKey}, body=NewKey, operator=True)
    def post(self) -> Response:
        team = Team.objects.filter(name=self.body.get("team", self.team.name)).first()
        if team is None:
            raise NotFound(f"No team is called {self.body['team']!r}. Teams are made in the console.")
        secret = team.issue_key(self.body["name"], operator=self.body["operator"], made_by_id=self.key.made_by_id)
        key = ApiKey.objects.get(digest=digest_of(secret))
        audit.record(team, "key.create", str(key), "for an operator" if key.operator else "")
        return Response({**ShownKey(key).data, "key": secret}, 201)


class OneKey(ApiView):
    @route("revokeApiKey", {204: None}, operator=True)
    def delete(self, keyID: str) -> None:
        key = None
        with suppress(ValueError):
            key = ApiKey.objects.filter(id=uuid.UUID(keyID)).first()
        if key is None:
            raise NotFound(f"No key has the ID {keyID[:64]!r}. GET /api-keys lists them.")
        if key == self.key:
            raise Conflict("A key cannot revoke itself, which could lock you out. Use another operator's key.")
        key.delete()
        audit.record(key.team, "key.revoke", str(key))
