"""The operations on one sandbox."""

import msgspec
from rest_framework.response import Response

from aenv_common.api.errors import ApiError, Conflict
from aenv_common.api.views import route
from sandboxes import lifecycle, snapshots
from sandboxes.api import hang_ups, requests, responses
from sandboxes.api.base import SandboxView
from sandboxes.api.network_options import NetworkUpdate
from sandboxes.models import Sandbox
from sandboxes.network import Network


class Pause(SandboxView):
    @route("pauseSandbox", {204: None}, body=requests.Pause)
    def post(self, sandboxID: str) -> None:
        """409 means that it was already paused, and nothing else."""
        sandbox = self.access(sandboxID)
        if not lifecycle.pause(sandbox, **self.body):
            raise Conflict(f"Sandbox {sandbox.id!r} is already paused.")
        self.timed(sandbox)


class Connect(SandboxView):
    @route("connectSandbox", {200: responses.Access, 201: responses.Access}, body=requests.Connect)
    def post(self, sandboxID: str) -> Response:
        """Resumes it if it is paused (201), and makes it last at least `timeout`."""
        sandbox = self.access(sandboxID)
        resumed = lifecycle.connect(sandbox, **self.body)
        return Response(responses.Access(self.timed(sandbox)).data, 201 if resumed else 200)


class ConnectV1(Connect):
    @route("connectSandboxV1", {200: responses.Access, 201: responses.Access}, body=requests.Connect)
    def post(self, sandboxID: str) -> Response:
        return super().post(self.request, sandboxID=sandboxID)


class Resume(SandboxView):
    @route("resumeSandbox", {201: responses.Access}, body=requests.Resume)
    def post(self, sandboxID: str) -> Sandbox:
        sandbox = self.access(sandboxID)
        if not lifecycle.resume(sandbox, **self.body):
            raise Conflict(f"Sandbox {sandbox.id!r} is already running.")
        return self.timed(sandbox)


class Fork(SandboxView):
    @route("forkSandbox", {201: responses.ForkResult(many=True)}, body=requests.Fork)
    def post(self, sandboxID: str) -> list[Sandbox | ApiError]:
        """Starts `count` copies from one capture, or from its pause. Each succeeds or fails by itself."""
        parent = self.access(sandboxID)
        results = lifecycle.fork(parent, **self.body)
        hang_ups.kill_if_abandoned(self.request, (each for each in results if isinstance(each, Sandbox)))
        self.timed(parent)
        return results


class Rollback(SandboxView):
    @route("rollBackSandbox", {200: responses.Access}, body=requests.Rollback)
    def post(self, sandboxID: str) -> Sandbox:
        """Puts it back to one of its snapshots, under the same ID and tokens."""
        sandbox = self.access(sandboxID)
        lifecycle.roll_back(sandbox, snapshots.access(self.team, self.body["snapshotID"]), requests.LONG_TIMEOUT_S)
        return self.timed(sandbox)


class Timeout(SandboxView):
    @route("setTimeout", {204: None}, body=requests.Timeout)
    def post(self, sandboxID: str) -> None:
        """It expires `timeout` from now, even if that is sooner."""
        lifecycle.set_timeout(self.access(sandboxID), **self.body)


class Refresh(SandboxView):
    @route("refreshSandbox", {204: None}, body=requests.Refresh)
    def post(self, sandboxID: str) -> None:
        """It expires no sooner than `duration` from now."""
        lifecycle.extend(self.access(sandboxID), self.body["duration"])


class PausedRetention(SandboxView):
    @route("setPausedRetention", {204: None}, body=requests.PausedRetention)
    def put(self, sandboxID: str) -> None:
        lifecycle.set_retention(self.access(sandboxID), self.body["paused_retention"])


class NetworkPolicy(SandboxView):
    @route("setNetwork", {204: None}, body=NetworkUpdate)
    def put(self, sandboxID: str) -> None:
        """Replaces where it may connect. What is left out is cleared."""
        lifecycle.set_network(self.access(sandboxID), msgspec.convert(self.body, Network))
