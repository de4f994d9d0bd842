"""Rules for looking into a sandbox. Whole files go through the gateway instead."""

import codecs
import posixpath

from aenv_common.api.errors import BadRequest, Conflict, NotFound
from sandboxes.models import Sandbox
from sandboxes.nodes.client import check_live
from sandboxes.nodes.guest import Entry, GuestClient, GuestError
from sandboxes.states import AWAKE, State

MAX_PATH_CHARS = 4096
MAX_TEXT_BYTES = 256 << 10
MAX_IMAGE_BYTES = 8 << 20
# Not SVG, which can hold scripts.
IMAGE_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
}


def check_awake(sandbox: Sandbox) -> None:
    """The console never resumes a sandbox just to look into it."""
    if sandbox.state not in AWAKE:
        verb = "has" if sandbox.state == State.ENDED else "is"
        raise Conflict(f"The sandbox {verb} {sandbox.state.replace('_', ' ')}.")
    check_live(sandbox.node)


def check_service(sandbox: Sandbox, name: str) -> str:
    """Without a name: the main service of a Compose stack, and "" for any other sandbox."""
    known = sandbox.services or []
    if name and name not in known:
        raise NotFound(f"The sandbox has no service {name[:64]!r}. Its services: {', '.join(known) or 'none'}.")
    return name or next(iter(known), "")


def check_path(path: str) -> str:
    if len(path) > MAX_PATH_CHARS or "\0" in path:
        raise BadRequest(f"A path has at most {MAX_PATH_CHARS} characters, and no NUL.")
    return path


def image_type(path: str) -> str | None:
    return IMAGE_TYPES.get(posixpath.splitext(path)[1].lower())


def size_of(guest: GuestClient, entry: Entry) -> int | None:
    """For a link, the size of its target, or None if that has no name to look up."""
    try:
        return guest.stat(entry.symlink_target).size if entry.symlink_target else entry.size
    except GuestError:
        return None


def text_of(guest: GuestClient, path: str) -> tuple[str | None, bool]:
    """The file's first `MAX_TEXT_BYTES` as UTF-8, or None if it is binary, and whether it has more."""
    # Its stated size cannot tell: it may be growing, or be in /proc.
    start = guest.read_file(path, MAX_TEXT_BYTES + 1)
    is_cut = len(start) > MAX_TEXT_BYTES
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    text = decoder.decode(start[:MAX_TEXT_BYTES].removeprefix(codecs.BOM_UTF8), final=not is_cut)
    return None if "\0" in text else text, is_cut
