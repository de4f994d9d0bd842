"""The OpenAPI document, the health checks, and the parts of E2B's API that aenv lacks."""

from drf_spectacular.views import SpectacularJSONAPIView
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from aenv_common.api.errors import ApiError
from aenv_common.api.views import ApiView, route
from sandboxes.lifecycle import warmup
from sandboxes.models import Node
from sandboxes.upkeep import health
from templates_app import catalogue


class OpenApiDocument(ApiView, SpectacularJSONAPIView):
    schema = None


class Troubles(serializers.Serializer[object]):
    troubles = serializers.ListField(child=serializers.CharField())


def _serving_despite(troubles: list[str]) -> Response:
    return Response({"troubles": troubles}) if troubles else Response(status=204)


class Health(ApiView):
    authentication_classes = []

    @route("getHealth", {204: None, 200: Troubles})
    def get(self) -> Response:
        """204 if a sandbox of template `base` can be created, and 200 if so despite some nodes' troubles.

        503, with the cause, if it cannot, if every node has troubles, or if the control plane has.
        """
        of_control_plane, of_nodes = health.control_plane_troubles(), health.node_troubles()
        nodes = list(Node.objects.accepting())
        if of_control_plane or (nodes and all(node.troubles for node in nodes)):
            raise ApiError(503, " ".join(of_control_plane + of_nodes))
        try:
            base = catalogue.resolve(None, "base")
        except ApiError as error:
            raise ApiError(503, error.message) from None
        if not nodes:
            raise ApiError(503, "No node is connected and taking sandboxes. Start a host agent, or undrain one.")
        if not warmup.find_warm(base, warmup.machine_of(base), nodes):
            raise ApiError(503, "Template 'base' has yet to be booted and captured.")
        return _serving_despite(of_nodes)


class Alive(ApiView):
    """For a supervisor: this replica's gateway and web process answer."""

    authentication_classes = []
    schema = None

    def get(self, request: Request) -> Response:
        return Response(status=204)


class Ready(Alive):
    """For a load balancer: so does its database. Troubles that no other replica would escape are only listed."""

    def get(self, request: Request) -> Response:
        return _serving_despite(health.control_plane_troubles() + health.node_troubles())


class Unsupported(ApiView):
    schema = None

    def check_permissions(self, request: Request) -> None:
        """Refuses every method, whatever its input. `sandboxes.api.urls` gives the feature and the remedy."""
        raise ApiError(
            501, "aenv does not support {feature}. {remedy}".format(**self.kwargs), error_code="not_supported"
        )
