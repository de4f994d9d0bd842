"""The gateway's part in the console: its static files, and the files that people move in and out of sandboxes."""

import asyncio
import importlib.util
import posixpath
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote, urlencode

import aiohttp
import msgspec
from aiohttp import hdrs, web
from django.conf import settings
from django.utils.http import content_disposition_header
from multidict import CIMultiDict

from aenv_common.api.errors import ApiError, BadRequest, Conflict
from aenv_common.protocol.messages import ENVD_PORT, NODE_TOKEN_HEADER
from aenv_common.relay import WayBack, end_to_end
from aenv_common.relay.flows import BUFFER_BYTES, Broken
from aenv_common.relay.framing import Head
from aenv_common.relay.upstream import Answer, Body, Pool
from aenv_site.gateway.bodies import BODY_TIMEOUT_S
from aenv_site.gateway.forwarding import forwarded_headers
from aenv_site.gateway.guards.revocation import only_while
from aenv_site.gateway.lookups import Lookups
from aenv_site.gateway.processes.web import WebProcesses
from aenv_site.gateway.sandbox_traffic.nodes import NodeAddress, node_at
from sandboxes.console.grants import FAILURE_HEADER, GRANT_HEADER, RECHECK_HEADER, Failure, Grant
from sandboxes.nodes.guest import MAX_ERROR_BYTES, error_in

SANDBOX = "/console/t/{team}/sandboxes/{sandbox_id}"
CSRF_FIELD = "csrfmiddlewaretoken"
# A browser spells a quote in a file's name as it spells "%22". So the page's script percent-encodes the whole name.
ENCODED_FIELD = "encoded_file"
MAX_PAGE_BYTES = 16 << 20
# As the HTML standard has browsers write it, where a backslash escapes nothing. aiohttp reads it as it would a mail's.
_FILE_PART = re.compile(r'form-data; name="([^"]*)"; filename="([^"]*)"')
# Control characters, and those that break a line or reorder it, which could disguise a file's type.
_UNSAFE_IN_NAMES = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
# Each use checks the file's ETag, so an upgrade shows at once.
STATIC_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
# None of the guest's headers is passed on, and nothing that it sends can run.
DOWNLOAD_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _package_folder(name: str) -> Path:
    """Finds the package without importing it."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(name=name)
    return Path(spec.origin).parent


def static_routes() -> list[web.AbstractRouteDef]:
    site = _package_folder("aenv_site")
    # A wheel has the first, and a checkout the second.
    ours = site / "static" if (site / "static").is_dir() else site.parent / "static"
    plotly = _package_folder("plotly") / "package_data" / "plotly.min.js"

    async def serve_plotly(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(plotly)

    return [
        web.get(f"{settings.STATIC_URL}plotly.min.js", serve_plotly),
        web.static(f"{settings.STATIC_URL}admin", _package_folder("django") / "contrib/admin/static/admin"),
        web.static(settings.STATIC_URL, ours),
    ]


class Refused(Exception):
    """Django gave no grant, or explains a failure, and its answer goes to the browser."""

    def __init__(self, head: Head, content: bytes) -> None:
        self.answer = web.Response(status=head.status, headers=end_to_end(head.headers), body=content)


class Transfers:
    """Django authorises each transfer from the request's headers. The file's bytes never pass through Django."""

    def __init__(self, lookups: Lookups, django: WebProcesses, to_nodes: Pool[NodeAddress]) -> None:
        self._lookups, self._django, self._to_nodes = lookups, django, to_nodes

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(f"{SANDBOX}/download", self._download, allow_head=False),
            web.post(f"{SANDBOX}/upload", self._upload),
        ]

    async def _download(self, request: web.Request) -> web.StreamResponse:
        grant = await self._get_grant(request)
        name = _UNSAFE_IN_NAMES.sub("_", posixpath.basename(grant.path)) or "file"
        headers = DOWNLOAD_HEADERS | {
            hdrs.CONTENT_TYPE: grant.image_type or "application/octet-stream",
            hdrs.CONTENT_DISPOSITION: content_disposition_header(not grant.image_type, name) or "",
        }
        async with self._call_guest(request, grant, "GET") as answer:
            back = WayBack(request)
            return await back.finish(answer, back.open(answer.head, CIMultiDict(headers)))

    async def _upload(self, request: web.Request) -> web.StreamResponse:
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S) as until_granted:
                grant = await self._pass_files(request, until_granted)
        except TimeoutError:
            raise ApiError(408, f"The form's first file did not begin within {BODY_TIMEOUT_S} s.") from None
        except (ValueError, AssertionError) as error:
            raise BadRequest(f"The form is malformed: {str(error)[:200]}") from None
        if request.headers.get(hdrs.ACCEPT) == "application/json":
            return web.Response(status=204)
        return web.Response(status=303, headers={hdrs.LOCATION: grant.then})

    async def _pass_files(self, request: web.Request, until_granted: asyncio.Timeout) -> Grant:
        """Takes a form whose CSRF token comes before its files."""
        token, grant = "", None
        if request.content_type == "multipart/form-data":
            async for part in await request.multipart():
                if not isinstance(part, aiohttp.BodyPartReader):
                    raise BadRequest("The form cannot have nested parts.")
                name = _file_name(part)
                if name is None and part.name == CSRF_FIELD:
                    token = (await part.read_chunk())[:100].decode(errors="replace")
                elif name is None and part.name is None:
                    raise BadRequest("A part of the form has a Content-Disposition that cannot be read.")
                elif name:
                    grant = await self._get_grant(request, {CSRF_FIELD: token, "name": name})
                    until_granted.reschedule(None)
                    async with self._call_guest(request, grant, "POST", _pieces_of(part)):
                        pass
        # A form without a file goes to Django too, which shows the error.
        return grant or await self._get_grant(request, {CSRF_FIELD: token})

    async def _get_grant(self, request: web.Request, form: dict[str, str] | None = None) -> Grant:
        body = urlencode(form, errors="replace").encode() if form else b""
        answer, content = await self._ask(request.method, request.rel_url.raw_path_qs, forwarded_headers(request), body)
        if GRANT_HEADER not in answer.headers:
            raise Refused(answer, content)
        return msgspec.json.decode(content, type=Grant)

    async def _may_go_on(self, request: web.Request) -> bool:
        answer, _ = await self._follow_up(request, RECHECK_HEADER, "1")
        return answer.status == 204 or answer.status >= 500

    async def _report(self, request: web.Request, grant: Grant, error: ApiError) -> Refused:
        failure = msgspec.json.encode(Failure(grant, error.status, error.message))
        return Refused(*await self._follow_up(request, FAILURE_HEADER, quote(failure)))

    async def _follow_up(self, request: web.Request, header: str, value: str) -> tuple[Head, bytes]:
        """An upload needs the same role as a download, whose route takes no form."""
        headers = forwarded_headers(request)
        headers[header] = value
        return await self._ask("GET", f"{posixpath.dirname(request.rel_url.raw_path)}/download", headers, b"")

    async def _ask(self, method: str, target: str, headers: CIMultiDict[str], form: bytes) -> tuple[Head, bytes]:
        headers[hdrs.CONTENT_TYPE] = "application/x-www-form-urlencoded"
        try:
            return await self._django.ask(method, target, headers, form, MAX_PAGE_BYTES)
        except Broken:
            raise ApiError(503, "The console is not running. The operator will find why in logs/web.log.") from None

    @asynccontextmanager
    async def _call_guest(
        self, request: web.Request, grant: Grant, method: str, body: Body = b""
    ) -> AsyncIterator[Answer]:
        """Reports to the console a transfer that ends before the guest has agreed to it."""
        agreed = False
        try:
            async with self._exchange(request, grant, method, body) as answer:
                agreed = True
                yield answer
        except ApiError as error:
            if agreed:
                raise
            raise await self._report(request, grant, error) from None
        except BaseException:
            if not agreed:
                with suppress(ApiError):
                    await self._report(request, grant, BadRequest("The transfer was broken off."))
            raise

    @asynccontextmanager
    async def _exchange(self, request: web.Request, grant: Grant, method: str, body: Body) -> AsyncIterator[Answer]:
        route = await self._lookups.routes.get(grant.sandbox_id)
        if route is None or not route.running:
            raise Conflict("The sandbox is no longer running.")
        node = node_at(route.node_url, route.node_tls)
        target = f"{node.prefix}/proxy/{route.sandbox_id}/{ENVD_PORT}/files?path={quote(grant.path, errors='replace')}"
        headers = CIMultiDict({"Host": node.authority, NODE_TOKEN_HEADER: route.node_token})
        headers[hdrs.CONTENT_TYPE] = "application/octet-stream"
        try:
            with (
                only_while(request, partial(self._may_go_on, request)),
                await self._to_nodes.send(node, method, target, headers, body) as answer,
            ):
                if answer.head.status != 200:
                    raise error_in(answer.head.status, await answer.read(MAX_ERROR_BYTES))
                yield answer
        except Broken:
            raise ApiError(502, "The transfer broke off. The sandbox may have stopped, or its disk be full.") from None


def _file_name(part: aiohttp.BodyPartReader) -> str | None:
    """None if the part is no file, and "" for a field in which none was chosen."""
    found = _FILE_PART.fullmatch(part.headers.get(hdrs.CONTENT_DISPOSITION, ""))
    if found is None:
        return part.filename
    if found[1] == ENCODED_FIELD:
        return unquote(found[2])
    return re.sub("%(22|0A|0D)", lambda escape: unquote(escape[0]), found[2])


async def _pieces_of(part: aiohttp.BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        if piece := await part.read_chunk(BUFFER_BYTES):
            yield piece
