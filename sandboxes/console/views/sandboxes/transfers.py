"""Decides on uploads and downloads. The gateway asks here, without the file, and then moves the bytes itself."""

import posixpath

import msgspec
from django.http import HttpResponse

from aenv_common.api.errors import BadRequest
from sandboxes.console import files
from sandboxes.console.grants import GRANT_HEADER, RECHECK_HEADER, Grant
from sandboxes.console.pages import WRITE, Visit, page
from sandboxes.models import Role


def _grant(visit: Visit, sandbox_id: str, path: str, action: str, image_type: str | None = None) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id)
    files.check_awake(sandbox)
    visit.record(action, sandbox.id, files.check_path(path))
    then = visit.url("files", sandbox.id, path=posixpath.dirname(path))
    grant = Grant(sandbox.id, path, then, image_type)
    return HttpResponse(msgspec.json.encode(grant), headers={GRANT_HEADER: "1"})


@page(Role.MEMBER)
def download(visit: Visit, sandbox_id: str) -> HttpResponse:
    if RECHECK_HEADER in visit.request.headers:
        return HttpResponse(status=204)
    path = visit.asked("path")
    if visit.asked("inline") and (image_type := files.image_type(path)):
        return _grant(visit, sandbox_id, path, "file.view", image_type)
    return _grant(visit, sandbox_id, path, "file.download")


@page(Role.MEMBER, WRITE)
def upload(visit: Visit, sandbox_id: str) -> HttpResponse:
    name = visit.request.POST.get("name", "")
    if name in ("", ".", "..") or "/" in name:
        raise BadRequest("Choose a file to upload. Its name cannot hold a slash.")
    return _grant(visit, sandbox_id, posixpath.join(visit.asked("path"), name), "file.upload")
