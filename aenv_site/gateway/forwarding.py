"""Who sent a request, and what of its headers may be passed on."""

from aiohttp import web
from django.conf import settings
from multidict import CIMultiDict

from aenv_common.relay import end_to_end


def address_of(request: web.Request) -> str:
    if settings.AENV_BEHIND_PROXY and (hops := request.headers.getall("X-Forwarded-For", None)):
        # Only the last entry was written by the operator's proxy.
        return hops[-1].rpartition(",")[2].strip()[:64]
    return request.remote or "unknown"


def forwarded_headers(request: web.Request) -> CIMultiDict[str]:
    """The request's headers, less those that only our own processes may set, plus where it came from."""
    headers = end_to_end(request.headers)
    for name in [name for name in headers if name.lower().startswith(("x-aenv-", "x-forwarded-", "forwarded"))]:
        headers.popall(name, None)
    proxied_tls = settings.AENV_BEHIND_PROXY and request.headers.get("X-Forwarded-Proto") == "https"
    headers["X-Forwarded-Proto"] = "https" if request.secure or proxied_tls else "http"
    headers["X-Forwarded-For"] = address_of(request)
    return headers
