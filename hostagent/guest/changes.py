"""Exports the writable layer as an OCI layer tar, or applies such a tar. The daemon runs this as a child process."""

import contextlib
import errno
import io
import itertools
import os
import shutil
import stat
import sys
import tarfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple, cast

from .layout import UPPER_DIR
from .rootfs import trust
from .rootfs.accounts import read_text
from .rootfs.image import RESOLV_CONF
from .rootfs.layers import WRITES_DIR
from .sudo import STAND_IN

WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"
_XATTR_HEADER = "SCHILY.xattr."
_OVERLAY_XATTRS = "trusted.overlay."
_COPY_BYTES = 1 << 20
# Each write to the daemon's pipe wakes the daemon, and then the host agent.
_OUTPUT_BUFFER_BYTES = 1 << 18
_NS_PER_S = 10**9
# Smaller files are not worth reading twice to find their zeros.
_SPARSE_FROM_BYTES = 8 << 20
# Python's tarfile misreads a sparse member whose stored size does not fit the plain header.
_MAX_SPARSE_DATA_BYTES = 7 << 30
_MAX_SPARSE_DATA_SHARE = 0.9
# Finding a file's data takes reading all of its zeros. Of a file that is longer than this and than twice the disk, only
# the ends are read, because the rest would cost the guest all of its other files.
_MAX_READ_BYTES = 128 << 30
_END_BYTES = 1 << 30
# Well below PATH_MAX.
_MAX_PATH_BYTES = 3000
_MOUNT_POINTS = {".aenv", "dev", "proc", "sys"}
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}
_FORMATS = {kind: file_format for file_format, kind in _TYPES.items()}


def _shortened(path: str) -> contextlib.AbstractContextManager[str]:
    """A path to the same place that system calls accept, however deep that is."""
    return contextlib.nullcontext(path) if 4 * len(path) <= _MAX_PATH_BYTES else _through_descriptors(path)


@contextlib.contextmanager
def _through_descriptors(path: str) -> Iterator[str]:
    rest = os.fsencode(path)
    with contextlib.ExitStack() as stack:
        while len(rest) > _MAX_PATH_BYTES:
            cut = rest.rindex(b"/", 0, _MAX_PATH_BYTES)
            fd = os.open(rest[:cut], os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, fd)
            rest = b"/proc/self/fd/%d%b" % (fd, rest[cut:])
        yield os.fsdecode(rest)


def _xattrs(path: str) -> dict[str, bytes]:
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listxattr(path, follow_symlinks=False):
            found[name] = os.getxattr(path, name, follow_symlinks=False)
    return found


class _Found(NamedTuple):
    name: str
    # It leads to the file only until the walk goes on.
    path: str
    status: os.stat_result
    xattrs: dict[str, bytes]
    # Whether it is a folder that hides what the image has there.
    opaque: bool


def _walk(tops: dict[str, list[str]]) -> Iterator[_Found]:
    """`tops` and all below them as an overlay joins them, each folder directly before its contents.

    Each name comes with the layers that have it, the uppermost first.
    """
    pending = sorted(tops.items(), reverse=True)
    while pending:
        name, layers = pending.pop()
        # Processes go on running, and may delete or replace a file that was just listed.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), _shortened(f"{layers[0]}/{name}") as path:
            status, xattrs = os.lstat(path), _xattrs(path)
            if not stat.S_ISDIR(status.st_mode):
                yield _Found(name, path, status, xattrs, False)
                continue
            marked = xattrs.get(_OVERLAY_XATTRS + "opaque") == b"y"
            joined = layers[:1] if marked else [layers[0], *_folders_from_the_top(layers[1:], name)]
            yield _Found(name, path, status, xattrs, marked or len(joined) < len(layers))
            pending += sorted(_children(joined, f"{name}/").items(), reverse=True)


def _folders_from_the_top(layers: list[str], name: str) -> Iterator[str]:
    for layer in layers:
        with _shortened(f"{layer}/{name}") as path:
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                return
        yield layer


def _children(layers: Sequence[str], prefix: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for layer in layers:
        with _shortened(f"{layer}/{prefix}.") as path:
            for child in os.listdir(path):
                found.setdefault(prefix + child, []).append(layer)
    return found


def _find_data(fd: int, size_bytes: int, disk_bytes: int) -> list[tuple[int, int]]:
    """The offset and length of each part that is not all zeros. gVisor cannot report holes, so this reads them."""
    parts: list[tuple[int, int]] = []
    zeros = bytes(_COPY_BYTES)
    offsets, count = range(0, size_bytes, _COPY_BYTES), _END_BYTES // _COPY_BYTES
    spans = [offsets[:count], offsets[-count:]] if size_bytes > max(_MAX_READ_BYTES, 2 * disk_bytes) else [offsets]
    buffer = bytearray(_COPY_BYTES)
    for offset in itertools.chain(*spans):
        length = min(_COPY_BYTES, size_bytes - offset)
        if not zeros.startswith(memoryview(buffer)[: min(os.preadv(fd, [buffer], offset), length)]):
            start = parts.pop()[0] if parts and sum(parts[-1]) == offset else offset
            parts.append((start, offset + length - start))
    return parts


class Exporter:
    """Writes headers itself, because tarfile remembers every member and fails on a file that shrinks meanwhile."""

    def __init__(self, upper: str, out: BinaryIO, saved: Sequence[str] = ()) -> None:
        """The files of the `saved` layers, the uppermost first, count as changes too."""
        # Whether to leave out long runs of zeros, in GNU tar's sparse format 1.0. The tar is then not a valid OCI
        # layer.
        self.sparse = False
        self._upper = upper
        self._saved = saved
        self._out = out
        self._first_names: dict[tuple[int, int], str] = {}
        self._extra_certificates = read_text(upper + trust.DROP_IN)
        self._bundle = os.path.realpath(trust.bundle_path())

    def run(self) -> None:
        tops = _children([self._upper, *self._saved], "")
        for found in _walk({name: layers for name, layers in tops.items() if name not in _MOUNT_POINTS}):
            with contextlib.suppress(FileNotFoundError):
                self._add(found)
        disk, (seen_at, writes) = os.path.dirname(self._upper), os.path.split(WRITES_DIR)
        for found in _walk({writes: [disk]}):
            with contextlib.suppress(FileNotFoundError):
                self._add_verbatim(found._replace(name=f"{seen_at[1:]}/{found.name}"))
        self._out.write(bytes(2 * tarfile.BLOCKSIZE))

    def _add_verbatim(self, found: _Found) -> None:
        """What a writable mount has changed keeps the overlay's own marks, and is unpacked before that is mounted."""
        name, path, status, xattrs, _ = found
        if stat.S_ISSOCK(status.st_mode):
            return
        member = self._describe(name, status, xattrs)
        if member.issym():
            member.linkname = os.readlink(path)
        if member.isreg():
            self._add_file(member, path, status)
        else:
            self._write(member)

    def _add(self, found: _Found) -> None:
        name, path, status, xattrs, opaque = found
        if stat.S_ISSOCK(status.st_mode) or f"/{name}" in (RESOLV_CONF, trust.DROP_IN):
            return
        if stat.S_ISCHR(status.st_mode) and status.st_rdev == 0:
            folder, base = os.path.split(name)
            self._write(tarfile.TarInfo(os.path.join(folder, WHITEOUT + base)))
            return
        own = {key: value for key, value in xattrs.items() if not key.startswith(_OVERLAY_XATTRS)}
        member = self._describe(name, status, own)
        if member.issym():
            member.linkname = os.readlink(path)
            if member.linkname == STAND_IN:
                return
            # update-ca-certificates links to the drop-in, and to that link.
            if self._extra_certificates and os.path.basename(member.linkname).startswith("aenv-extra."):
                return
        if member.isreg():
            self._add_file(member, path, status)
            return
        self._write(member)
        if opaque:
            self._write(tarfile.TarInfo(f"{name}/{OPAQUE}"))

    def _describe(self, name: str, status: os.stat_result, xattrs: dict[str, bytes]) -> tarfile.TarInfo:
        member = tarfile.TarInfo(name)
        member.type = _TYPES[stat.S_IFMT(status.st_mode)]
        member.mode, member.uid, member.gid = stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid
        # Only a marker has such a name and no time.
        member.mtime = status.st_mtime or int(name.rpartition("/")[2].startswith(WHITEOUT))
        member.devmajor, member.devminor = os.major(status.st_rdev), os.minor(status.st_rdev)
        headers = {_XATTR_HEADER + key: value.decode(errors="surrogateescape") for key, value in xattrs.items()}
        # A float would round it, and build tools compare times to the nanosecond.
        if member.mtime > 0 and status.st_mtime_ns:
            headers["mtime"] = "{}.{:09}".format(*divmod(status.st_mtime_ns, _NS_PER_S))
        member.pax_headers = headers
        return member

    def _add_file(self, member: tarfile.TarInfo, path: str, status: os.stat_result) -> None:
        if self._extra_certificates and f"/{member.name}" == self._bundle:
            if own := os.fsencode(trust.without(read_text(path), self._extra_certificates)):
                member.size = len(own)
                self._write(member, io.BytesIO(own).read)
            return
        inode = status.st_dev, status.st_ino
        if inode in self._first_names:
            member.type, member.linkname = tarfile.LNKTYPE, self._first_names[inode]
            self._write(member)
            return
        # Python's `open` would make more system calls than all the rest of a small file's export.
        fd = os.open(path, os.O_RDONLY)
        try:
            member.size = status.st_size
            if self.sparse and member.size >= _SPARSE_FROM_BYTES:
                self._write_sparse(member, fd)
            else:
                self._write(member, partial(os.read, fd))
        finally:
            os.close(fd)
        if status.st_nlink > 1:
            self._first_names[inode] = member.name

    def _write_sparse(self, member: tarfile.TarInfo, fd: int) -> None:
        disk = os.statvfs(self._upper)
        parts = _find_data(fd, member.size, disk.f_blocks * disk.f_frsize)
        data_bytes = sum(length for _, length in parts)
        # A sparse member is unpacked at each start, where a plain one can be shared.
        if data_bytes > min(_MAX_SPARSE_DATA_BYTES, member.size * _MAX_SPARSE_DATA_SHARE):
            self._write(member, partial(os.read, fd))
            return
        # An empty part at the end tells GNU tar the file's size.
        listed = [*parts, (member.size, 0)]
        listing = b"%d\n" % len(listed) + b"".join(b"%d\n%d\n" % part for part in listed)
        listing += bytes(-len(listing) % tarfile.BLOCKSIZE)
        marks = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": str(member.size)}
        member.pax_headers, member.size = {**member.pax_headers, **marks}, len(listing) + data_bytes
        self._out.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8") + listing)
        for offset, length in parts:
            os.lseek(fd, offset, os.SEEK_SET)
            self._copy(partial(os.read, fd), length)
        self._out.write(bytes(-member.size % tarfile.BLOCKSIZE))

    def _write(self, member: tarfile.TarInfo, read: Callable[[int], bytes] = bytes) -> None:
        self._out.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        self._copy(read, member.size)
        self._out.write(bytes(-member.size % tarfile.BLOCKSIZE))

    def _copy(self, read: Callable[[int], bytes], left_bytes: int) -> None:
        while left_bytes:
            step_bytes = min(left_bytes, _COPY_BYTES)
            left_bytes -= self._out.write(read(step_bytes) or bytes(step_bytes))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _under(root: str, name: str) -> str:
    return os.path.join(root, os.path.normpath(f"/{name}").lstrip("/"))


def apply(root: str, source: BinaryIO) -> None:
    """Unpacks a layer tar over `root`. An opaque marker must precede its folder's other contents, as in our exports."""
    folder_times = []
    with tarfile.open(fileobj=source, mode="r|", encoding="utf-8", bufsize=64 << 10) as archive:
        for member in archive:
            with _shortened(_under(root, member.name)) as path:
                _unpack(root, path, member, archive)
            if member.isdir():
                folder_times.append((_under(root, member.name), _time_ns(member)))
    for folder, time_ns in folder_times:
        with _shortened(folder) as path:
            os.utime(path, ns=(time_ns, time_ns))


def _time_ns(member: tarfile.TarInfo) -> int:
    seconds, _, fraction = member.pax_headers.get("mtime", "").partition(".")
    if seconds.isdecimal() and fraction.isdecimal():
        return int(seconds + fraction[:9].ljust(9, "0"))
    return int(member.mtime * _NS_PER_S)


def _unpack(root: str, path: str, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
    folder, base = os.path.split(path)
    # A guest's own file may have such a name too, but has a time.
    is_marker = member.isreg() and not member.size and not member.mtime
    if is_marker and base == OPAQUE:
        for child in os.listdir(folder):
            _remove(f"{folder}/{child}")
    elif is_marker and base.startswith(WHITEOUT) and base.removeprefix(WHITEOUT) not in ("", ".", ".."):
        _remove(f"{folder}/{base.removeprefix(WHITEOUT)}")
    else:
        os.makedirs(folder, exist_ok=True)
        _create(root, path, member, archive)
        # For hard links too: gVisor's overlay gives a file to whoever links to it.
        _set_attributes(path, member)


def _create(root: str, path: str, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
    if member.isdir() and _is_folder(path):
        return
    _remove(path)
    if member.isdir():
        os.mkdir(path)
    elif member.issym():
        os.symlink(member.linkname, path)
    elif member.islnk():
        with _shortened(_under(root, member.linkname)) as original:
            os.link(original, path, follow_symlinks=False)
    elif member.isdev():
        os.mknod(path, _FORMATS[member.type], os.makedev(member.devmajor, member.devminor))
    elif member.isreg():
        with open(path, "wb") as file:
            _fill(file, member, archive)


def _fill(file: BinaryIO, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
    # tarfile would generate a sparse member's zeros, and cannot skip them in a stream. So read only the stored parts.
    parts = cast(list[tuple[int, int]] | None, member.sparse)
    stored = tarfile.TarInfo()
    stored.offset_data = member.offset_data
    stored.size = member.size if parts is None else sum(length for _, length in parts)
    content = cast(BinaryIO, archive.extractfile(stored))
    for offset, length in [(0, member.size)] if parts is None else parts:
        for position in range(offset, offset + length, _COPY_BYTES):
            chunk = content.read(min(_COPY_BYTES, offset + length - position))
            # A sparse file must not come back larger than the disk.
            if chunk != bytes(len(chunk)):
                file.seek(position)
                file.write(chunk)
    file.truncate(member.size)


def _set_attributes(path: str, member: tarfile.TarInfo) -> None:
    # In this order, since a change of owner clears the set-id bits and file capabilities.
    os.lchown(path, member.uid, member.gid)
    if not member.issym():
        os.chmod(path, member.mode)
    for header, value in member.pax_headers.items():
        if header.startswith(_XATTR_HEADER):
            try:
                name = header.removeprefix(_XATTR_HEADER)
                os.setxattr(path, name, value.encode(errors="surrogateescape"), follow_symlinks=False)
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:
                    raise
    time_ns = _time_ns(member)
    os.utime(path, ns=(time_ns, time_ns), follow_symlinks=False)


if __name__ == "__main__":
    try:
        if sys.argv[1] == "export":
            with open(sys.stdout.fileno(), "wb", _OUTPUT_BUFFER_BYTES) as output:
                Exporter(UPPER_DIR, output, sys.argv[2:]).run()
        else:
            apply("/", sys.stdin.buffer)
    except (OSError, tarfile.TarError) as failure:
        sys.exit(f"could not {sys.argv[1]} the changed files: {failure}")
