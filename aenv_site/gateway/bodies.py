import asyncio

from aiohttp import web

from aenv_common.api.errors import ApiError

BODY_TIMEOUT_S = 60


async def read_body(request: web.Request, limit_bytes: int, too_large: str) -> bytes:
    """A body that says it is too large is refused unread."""
    if (request.content_length or 0) > limit_bytes:
        raise ApiError(413, too_large)
    if request.content.is_eof() and request.content_length is not None:
        return request.content.read_nowait()
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > limit_bytes:
                    raise ApiError(413, too_large)
    except TimeoutError:
        raise ApiError(408, f"The request's body did not arrive within {BODY_TIMEOUT_S} s.") from None
    return bytes(body)
