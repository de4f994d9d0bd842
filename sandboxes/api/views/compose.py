"""The services of a sandbox that is a Compose stack."""

import re
from typing import Any

from rest_framework import serializers

from aenv_common.api.errors import BadRequest, Conflict
from aenv_common.api.views import route
from aenv_common.protocol.services import NAME_PATTERN, ServiceLog, ServiceStatus
from sandboxes.api.base import SandboxView
from sandboxes.lifecycle.transitions import wait_for_turn
from sandboxes.nodes.client import NodeClient, check_live
from sandboxes.states import AWAKE, State


class ShownService(serializers.Serializer[Any]):
    name = serializers.CharField()
    main = serializers.BooleanField()
    state = serializers.CharField(help_text="created, running, restarting or exited.")
    health = serializers.CharField(allow_null=True, help_text="starting, healthy or unhealthy, while it is checked.")
    restarts = serializers.IntegerField()
    exitCode = serializers.IntegerField(source="exit_code", allow_null=True)


class ShownServiceLog(serializers.Serializer[Any]):
    text = serializers.CharField()


class ServiceView(SandboxView):
    def node_of(self, sandbox_id: str, name: str | None = None) -> NodeClient:
        sandbox = self.access(sandbox_id)
        if name is not None and not (re.fullmatch(NAME_PATTERN, name) and name.strip(".")):
            raise BadRequest(f"The sandbox has no service {name[:64]!a}.")
        if sandbox.state not in AWAKE:
            wait_for_turn(sandbox)
        if sandbox.state == State.PAUSED:
            raise Conflict(f"Sandbox {sandbox.id!r} is paused. Resume it to reach its services.")
        check_live(sandbox.node)
        return NodeClient(sandbox.node)


class Services(ServiceView):
    @route("listServices", {200: ShownService(many=True)})
    def get(self, sandboxID: str) -> list[ServiceStatus]:
        """The services of a Compose stack. Any other sandbox has none."""
        return self.node_of(sandboxID).services(sandboxID)


class Logs(ServiceView):
    @route("getServiceLogs", {200: ShownServiceLog})
    def get(self, sandboxID: str, name: str) -> ServiceLog:
        """The last 128 KiB of what the service has printed."""
        return self.node_of(sandboxID, name).service_log(sandboxID, name)


class Stop(ServiceView):
    @route("stopService", {200: ShownService})
    def post(self, sandboxID: str, name: str) -> ServiceStatus:
        """Kills every process in the service. Its files stay, and new commands still run there."""
        return self.node_of(sandboxID, name).replace_service(sandboxID, name, "stop")


class Restart(ServiceView):
    @route("restartService", {200: ShownService})
    def post(self, sandboxID: str, name: str) -> ServiceStatus:
        """Kills every process in the service and starts it again. Answers once it is ready or has failed."""
        return self.node_of(sandboxID, name).replace_service(sandboxID, name, "restart")
