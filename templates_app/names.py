"""The spelling of template names and tags. Both are folded to lower case."""

import re
import uuid

from aenv_common.api.errors import BadRequest

WORD = re.compile(r"[a-z0-9][a-z0-9._-]{0,127}")
RULE = "up to 128 letters, digits, dots, dashes and underscores, starting with a letter or a digit"
# These would be read as routes under /templates/.
RESERVED_NAMES = ("aliases", "tags")


def split(reference: str) -> tuple[str, str | None]:
    """`name` or `name:tag`, as its name and its tag."""
    name, colon, tag = reference.strip().lower().partition(":")
    return name, tag if colon else None


def as_build_id(tag: str) -> uuid.UUID | None:
    try:
        build_id = uuid.UUID(tag)
    except ValueError:
        return None
    return build_id if str(build_id) == tag else None


def check_name(name: str, of: str = "template") -> str:
    if not WORD.fullmatch(name):
        raise BadRequest(f"{name[:140]!r} cannot be a {of}'s name. Use {RULE}.")
    if name in RESERVED_NAMES:
        raise BadRequest(f"The name {name!r} is reserved. Choose another.")
    return name


def check_tag(text: str) -> str:
    """Accepts `tag`, and `name:tag` as the SDKs also spell it."""
    name, tag = split(text)
    if tag is None:
        tag = name
    if not (WORD.fullmatch(name) and WORD.fullmatch(tag)):
        raise BadRequest(f"{text[:140]!r} cannot be a tag. Use {RULE}.")
    if as_build_id(tag):
        raise BadRequest(f"The tag {tag!r} would be read as a build ID. Choose one that is not a UUID.")
    return tag
