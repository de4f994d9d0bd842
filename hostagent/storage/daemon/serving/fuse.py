"""The kernel's FUSE protocol, as far as a flat folder of fixed-size files needs it.

It is spoken here rather than through libfuse, which cannot take over a connection that another process began.
Nothing is kept for a lookup or an open, and every request may be repeated, so a new server simply carries on.

The kernel fails a request if it has to fault in the buffer of a process that is being killed. So buffers are written
to before they are passed to it.

Where the keeper has asked for it, the kernel tells a writer at once that its write is done, and sends the pages later,
in long runs. Nobody would hear of such a write's failure, so it is never failed while its writer lives.
"""

import errno
import fcntl
import logging
import os
import re
import struct
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from stat import S_IFDIR, S_IFREG
from typing import NamedTuple, Protocol

from aenv_common.store.errors import StorageError, StoreUnavailable, from_os_error, is_out_of_space
from hostagent.storage.daemon.disk import Disk, Retired
from hostagent.storage.daemon.keeper import MAX_REQUEST_BYTES
from hostagent.storage.daemon.layers.view import Buffers, Fault, NotLocal, View
from hostagent.storage.daemon.prefetch import MAX_RECORDED_READS
from hostagent.storage.daemon.serving.stalled import Stalled, is_ending

log = logging.getLogger(__name__)

# A failed read can end a sandbox, so it waits out a restart of the object store or of the gateway.
_STORE_TIMEOUT_S = 60
_WAITING_REQUESTS = 64

_LOOKUP, _FORGET, _GETATTR, _SETATTR, _OPEN, _READ, _WRITE, _STATFS, _RELEASE = 1, 2, 3, 4, 14, 15, 16, 17, 18
_OPENDIR, _READDIR, _RELEASEDIR, _INTERRUPT, _DESTROY, _BATCH_FORGET = 27, 28, 29, 36, 38, 42
_NOTIFY_INVAL_INODE, _NOTIFY_RESEND = 2, 7
_KEEP_CACHE, _NO_FLUSH = 2, 32
_FROM_CACHE = 1
_SETS_MODE_OWNER_OR_SIZE = 15
_IOC_CLONE = 0x8004E500
_ROOT = 1
# When a name expires and the kernel finds it changed, it detaches every bind mount of it.
_VALID_S = 10**9

# The common header with its process ID, and the handle, offset, size and flags that follow it in a read or a write.
_REQUEST = struct.Struct("<4xIQQ8xI4xQQII")
_ARGUMENTS_AT, _WRITE_DATA_AT = 40, 80
_REPLY = struct.Struct("<IiQ")
_WRITTEN = struct.Struct("<I4x")
_ATTRIBUTES = struct.Struct("<QQQ36xII12xI4x")
_VALIDITY = struct.pack("<Q8x", _VALID_S)
_FILE_NAME = re.compile(rb"[0-9a-f]{16}\0")
_FIXED_ANSWERS: dict[int, Buffers] = {
    _OPENDIR: [bytes(16)],
    _STATFS: [struct.pack("<40xIII28x", 4096, 255, 4096)],
    **{operation: [] for operation in (_RELEASE, _RELEASEDIR, _DESTROY, _READDIR)},
}


class Shown(Protocol):
    shown: dict[int, View]

    def load(self, inode: int, then: Callable[[bool], None]) -> None:
        """Try to add a file to `shown`, without blocking. `then` is told whether there is such a file."""


class _Transfer(NamedTuple):
    unique: int
    inode: int
    offset: int
    size: int
    # None for a read.
    data: bytes | memoryview | None
    # For a write from the kernel's cache, the process that has opened the file.
    writer: int | None

    def kept(self) -> "_Transfer":
        """For later, when its buffer has been used again."""
        return self._replace(data=bytes(self.data)) if isinstance(self.data, memoryview) else self


class FileSystem:
    def __init__(self, device_fd: int, can_resend: bool, files: Shown, make_room: Callable[[], bool]) -> None:
        self.stalled = Stalled()
        self._fd = device_fd
        self._files = files
        self._make_room = make_room
        self._waiting = ThreadPoolExecutor(_WAITING_REQUESTS, "wait")
        if can_resend:
            os.write(device_fd, _REPLY.pack(_REPLY.size, _NOTIFY_RESEND, 0))
        else:
            # Requests taken through a clone fail when it closes. Otherwise, after a crash, they would hang for ever.
            self._fd = os.open("/dev/fuse", os.O_RDWR)
            fcntl.ioctl(self._fd, _IOC_CLONE, struct.pack("I", device_fd))

    def serve(self) -> None:
        """Answer requests until the file system is unmounted. Several threads may do so."""
        buffer = bytearray(b"\1") * (MAX_REQUEST_BYTES + 4096)
        request = memoryview(buffer)
        into = [buffer]
        while True:
            try:
                length = os.readv(self._fd, into)
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                raise
            operation, unique, inode, pid, handle, offset, size, flags = _REQUEST.unpack_from(buffer)
            if operation == _READ:
                self._transfer(_Transfer(unique, inode, offset, size, None, None))
            elif operation == _WRITE:
                data, writer = request[_WRITE_DATA_AT:length], handle if flags & _FROM_CACHE else None
                self._transfer(_Transfer(unique, inode, offset, size, data, writer))
            elif operation in (_LOOKUP, _GETATTR, _SETATTR, _OPEN):
                self._describe(operation, unique, inode, pid, bytes(request[_ARGUMENTS_AT:length]))
            elif operation not in (_FORGET, _BATCH_FORGET, _INTERRUPT):
                # After ENOSYS the kernel stops asking, and skips fsync: a disk matters only while its host is up.
                self._reply(unique, _FIXED_ANSWERS.get(operation, errno.ENOSYS))

    def drop_pages(self, inode: int) -> None:
        with suppress(FileNotFoundError):
            os.write(self._fd, _REPLY.pack(_REPLY.size + 24, _NOTIFY_INVAL_INODE, 0) + struct.pack("<Qqq", inode, 0, 0))

    def _transfer(self, request: _Transfer, until: float | None = None) -> None:
        """With `until`, this thread may wait for the object store up to that time."""
        while file := self._files.shown.get(request.inode):
            try:
                answer = _read_or_write(file, request.offset, request.size, request.data, until is not None)
            except Retired:
                continue
            except NotLocal:
                self._waiting.submit(self._transfer, request.kept(), time.monotonic() + _STORE_TIMEOUT_S)
                return
            except Exception as error:
                if self._should_retry(request, file, error, until):
                    continue
                return
            if (fault := file.fault) and _is_over(fault, request, has_waited=until is not None):
                file.fault = None
            self._reply(request.unique, answer)
            return
        self._after_loading(request.inode, request.unique, errno.EIO, partial(self._transfer, request.kept()))

    def _should_retry(self, request: _Transfer, file: View, error: Exception, until: float | None) -> bool:
        """If not, the request has been failed or put off."""
        is_full = is_out_of_space(error)
        if is_full and self._make_room():
            return True
        if request.writer is not None and isinstance(file, Disk) and not file.top.has_lost_writes:
            if not is_ending(request.writer):
                _note_fault(file, error, is_stall=True)
                self.stalled.add(request.inode, partial(self._transfer, request.kept()))
                return False
            with suppress(OSError):
                file.top.note_lost_writes()
        _note_fault(file, error, is_stall=False)
        if isinstance(error, StoreUnavailable) and until is not None and time.monotonic() < until:
            time.sleep(1)
            return True
        self._reply(request.unique, errno.ENOSPC if is_full else errno.EIO)
        return False

    def _describe(self, operation: int, unique: int, inode: int, pid: int, arguments: bytes) -> None:
        if operation == _SETATTR and arguments[0] & _SETS_MODE_OWNER_OR_SIZE:
            self._reply(unique, errno.EPERM)
            return
        if operation == _LOOKUP:
            if not _FILE_NAME.fullmatch(arguments):
                self._reply(unique, errno.ENOENT)
                return
            inode = int(arguments[:-1], 16)
        elif inode == _ROOT:
            self._reply(unique, [_VALIDITY, _ATTRIBUTES.pack(_ROOT, 0, 0, S_IFDIR | 0o111, 2, 4096)])
            return
        if file := self._files.shown.get(inode):
            self._reply(unique, _description(operation, inode, file, pid, arguments))
        else:
            again = partial(self._describe, operation, unique, inode, pid, arguments)
            self._after_loading(inode, unique, errno.ENOENT, again)

    def _after_loading(self, inode: int, unique: int, if_missing: int, work: Callable[[], None]) -> None:
        self._files.load(inode, lambda found: work() if found else self._reply(unique, if_missing))

    def _reply(self, unique: int, answer: Buffers | int) -> None:
        try:
            if isinstance(answer, int):
                os.write(self._fd, _REPLY.pack(_REPLY.size, -answer, unique))
            else:
                os.writev(self._fd, [_REPLY.pack(_REPLY.size + sum(map(len, answer)), 0, unique), *answer])
        except FileNotFoundError:
            pass  # Nobody waits for it any more.


def _description(operation: int, inode: int, file: View, pid: int, arguments: bytes) -> Buffers | int:
    writable = isinstance(file, Disk)
    if operation == _OPEN:
        if not writable and arguments[0] & os.O_ACCMODE != os.O_RDONLY:
            return errno.EROFS
        # The handle comes back with each write. Disks are cached too, because Firecracker reads a few pages at a time.
        return [struct.pack("<QI4x", pid, _KEEP_CACHE | _NO_FLUSH)]
    mode = S_IFREG | (0o666 if writable else 0o444)
    attributes = _ATTRIBUTES.pack(inode, file.size, -(-file.size // 512), mode, 1, 4096)
    if operation == _LOOKUP:
        return [struct.pack("<Q8xQQ8x", inode, _VALID_S, _VALID_S), attributes]
    return [_VALIDITY, attributes]


def _read_or_write(file: View, offset: int, size: int, data: bytes | memoryview | None, wait: bool) -> Buffers | int:
    end = min(offset + size, file.size)
    if data is None:
        if offset >= end:
            return []
        touched = file.touched
        if touched is not None and not wait and len(touched) < MAX_RECORDED_READS:
            touched.append((offset, end))
        return file.read(offset, end, wait)
    if not isinstance(file, Disk):
        return errno.EROFS
    if offset >= end:
        return errno.ENOSPC
    file.write(offset, data[: end - offset], wait)
    return [_WRITTEN.pack(end - offset)]


def _is_over(fault: Fault, succeeded: _Transfer, *, has_waited: bool) -> bool:
    if fault.is_stall:
        return succeeded.writer is not None
    return has_waited and fault.kind == StoreUnavailable.__name__


def _note_fault(file: View, error: Exception, *, is_stall: bool) -> None:
    # A guest can repeat a failing request without end.
    if (last := file.fault) and last.at > time.monotonic() - 10 and last.is_stall >= is_stall:
        return
    expected = isinstance(error, StorageError | OSError)
    cause = from_os_error(error) if isinstance(error, OSError) else error
    log.error("A write has to wait: %s" if is_stall else "A read or write failed: %s", cause, exc_info=not expected)
    file.fault = Fault(time.monotonic(), type(cause).__name__, str(cause), is_stall)
