from datetime import timedelta
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request

from aenv_common.api.errors import ApiError
from aenv_common.prepared import prepared
from sandboxes.models import ApiKey
from sandboxes.models.teams import digest_of
from sandboxes.teams import audit, tokens

LAST_USE_PRECISION = timedelta(minutes=1)


@prepared
def _keys_with(digest: str) -> QuerySet[ApiKey]:
    return ApiKey.objects.select_related("team").filter(digest=digest)


class ApiKeyAuthentication(BaseAuthentication):
    """Sets `request.auth` to the caller's `ApiKey`. Nobody passes without one."""

    def authenticate(self, request: Request) -> tuple[None, ApiKey]:
        presented = request.META.get("HTTP_X_API_KEY", "").strip()
        if not presented:
            raise ApiError(401, "No API key was sent. Set E2B_API_KEY (see `aenv env`), or the X-API-Key header.")
        key = next(iter(_keys_with(digest_of(presented))), None)
        if key is None:
            raise ApiError(401, "The API key is not known to this server. `aenv env` prints its first key.")
        now = timezone.now()
        if key.last_used_at is None or now - key.last_used_at > LAST_USE_PRECISION:
            ApiKey.objects.filter(pk=key.pk).update(last_used_at=now)
        audit.actor.set(str(key))
        tokens.caller.set(key)
        return None, key


class ApiKeyScheme(OpenApiAuthenticationExtension):
    target_class = ApiKeyAuthentication
    name = "ApiKey"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "apiKey", "in": "header", "name": "X-API-Key"}
