"""Makes layer tars from short descriptions, and describes trees as shortly."""

import io
import tarfile

from templates_app.builder.imaging.contents import Contents
from templates_app.builder.imaging.tree import HardLink


def member(name, kind, content=b"", *, xattrs=None, **fields):
    header = tarfile.TarInfo(name)
    header.type, header.size = kind, len(content)
    header.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    header.pax_headers = {
        f"SCHILY.xattr.{key}": value.decode("utf-8", "surrogateescape") for key, value in (xattrs or {}).items()
    }
    for field, value in fields.items():
        setattr(header, field, value)
    return header, content


def file(name, content=b"", **fields):
    return member(name, tarfile.REGTYPE, content, **fields)


def folder(name, **fields):
    return member(name, tarfile.DIRTYPE, **fields)


def symlink(name, target):
    return member(name, tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return member(name, tarfile.LNKTYPE, linkname=target)


def tar(*members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for header, content in members:
            archive.addfile(header, io.BytesIO(content))
    return out.getvalue()


def listing(entries):
    """Each path with its bytes, its link's target, or None for a directory."""
    found = {}
    with Contents() as contents:
        for path, item in entries:
            if isinstance(item, HardLink):
                found["/".join(path)] = found["/".join(item.to)]
            elif path:
                found["/".join(path)] = None if item.is_dir else item.target or b"".join(contents.pieces(item))
    return found
