"""The process that hashes, compresses and sends layers, at low priority.

As a thread of the server it could not yield the CPU to sandboxes: whenever it was set aside while it held the
interpreter's lock, every guest's reads would wait for it.
"""

import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

import msgspec

from aenv_common.store.errors import StorageError, from_name, from_os_error
from aenv_common.store.manifest import cut
from aenv_common.store.objects import ObjectStore, open_store
from aenv_common.store.publish import upload_layer
from hostagent.storage.daemon.layers.local import LocalLayer, relatives_of
from hostagent.storage.protocol import Config

_NICENESS = 15
_CANCEL = b"cancel"
_MESSAGE_BYTES = 65536
_PR_SET_PDEATHSIG = 1


def store_layer(store: ObjectStore, stem: str, check_wanted: Callable[[], None]) -> None:
    def pieces() -> Iterator[tuple[int, bytes]]:
        for piece in local.pieces():
            check_wanted()
            yield piece

    local = LocalLayer.load(stem)
    upload_layer(store, os.path.basename(stem), cut(pieces()), local.file.fd, check_wanted, relatives_of(stem))


class Uploader:
    """The server's handle on that process, which starts with the first job. It takes one at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._hurried = False

    def begin(self, config: Config, stem: str) -> None:
        if self._channel is None or self._process is None or self._process.poll() is not None:
            self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                argv = [sys.executable, "-m", __name__]
                self._process = subprocess.Popen(argv, stdin=theirs.fileno(), process_group=0)
            self.hurry(self._hurried)
        self._channel.send(msgspec.json.encode((config, stem)))

    def finish(self) -> None:
        assert self._channel
        answer = self._channel.recv(_MESSAGE_BYTES)
        if not answer:
            raise StorageError("The uploading process died.")
        if failure := msgspec.json.decode(answer):
            raise from_name(*failure)

    def cancel(self) -> None:
        with suppress(OSError):
            if self._channel:
                self._channel.send(_CANCEL, socket.MSG_DONTWAIT)

    def hurry(self, hurried: bool) -> None:
        """Gives the uploader normal priority while a caller waits for an upload."""
        self._hurried = hurried
        with suppress(OSError):
            if self._process and self._process.returncode is None:
                # By group, because that reaches all of its threads.
                os.setpriority(os.PRIO_PGRP, self._process.pid, 0 if hurried else _NICENESS)


def main() -> None:
    def check_wanted() -> None:
        if select.select([channel], [], [], 0)[0]:
            raise StorageError("The upload was cancelled.")

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    channel = socket.socket(fileno=sys.stdin.fileno())
    store_at = lru_cache(1)(open_store)
    while message := channel.recv(_MESSAGE_BYTES):
        if message == _CANCEL:
            continue
        config, stem = msgspec.json.decode(message, type=tuple[Config, str])
        failure = None
        try:
            store_layer(store_at(config.store_url, config.token), stem, check_wanted)
        except (StorageError, OSError) as error:
            cause = from_os_error(error) if isinstance(error, OSError) else error
            failure = (type(cause).__name__, str(cause))
        channel.send(msgspec.json.encode(failure))


if __name__ == "__main__":
    main()
