"""Decides on uploads and downloads. The gateway asks here, without the file, and then moves the bytes itself."""

import posixpath
from urllib.parse import unquote

import msgspec
from django.http import HttpResponse

from aenv_common.api.errors import BadRequest
from sandboxes.console import files
from sandboxes.console.grants import FAILURE_HEADER, GRANT_HEADER, RECHECK_HEADER, Failure, Grant
from sandboxes.console.pages import WRITE, Visit, page
from sandboxes.models import Role
from sandboxes.teams import audit


def _grant(visit: Visit, sandbox_id: str, path: str, action: str, image_type: str | None = None) -> HttpResponse:
    sandbox = visit.sandbox(sandbox_id)
    files.check_awake(sandbox)
    visit.record(action, sandbox.id, files.check_path(path))
    then = visit.url("files", sandbox.id, path=posixpath.dirname(path))
    grant = Grant(sandbox.id, path, then, image_type, action)
    return HttpResponse(msgspec.json.encode(grant), headers={GRANT_HEADER: "1"})


def _explain(visit: Visit, failure: Failure) -> HttpResponse:
    """A transfer is recorded before it begins, so that none can go unrecorded. This corrects its entry."""
    grant = failure.grant
    same = {"actor": visit.user.username, "target": grant.sandbox_id, "detail": grant.path[: audit.MAX_TEXT_CHARS]}
    if entry := visit.team.audit_entries.filter(action=grant.action, **same).order_by("-id").first():
        entry.action = f"{grant.action}_failed"
        entry.detail += f": {failure.message}".replace("\0", "\ufffd")
        entry.save(update_fields=["action", "detail"])
    return visit.render("sandbox/transfer_failed", failure.status, failure=failure)


@page(Role.MEMBER)
def download(visit: Visit, sandbox_id: str) -> HttpResponse:
    if RECHECK_HEADER in visit.request.headers:
        return HttpResponse(status=204)
    if failure := visit.request.headers.get(FAILURE_HEADER):
        return _explain(visit, msgspec.json.decode(unquote(failure), type=Failure))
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
