"""Chromium in a network namespace that has only loopback, and on it only the instance's port.

Chromium aborts the requests under way whenever an interface of its namespace gains or loses an address, as the host's
do with each sandbox.
"""

import ctypes
import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

CLONE_NEWNET = 0x40000000


def _listen_in_new_namespace(port):
    """It moves the calling thread there for good."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "unshare failed")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return socket.create_server(("127.0.0.1", port)), os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _pour(source, sink):
    with suppress(OSError):
        while piece := source.recv(1 << 16):
            sink.sendall(piece)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _join(inside, port):
    with inside, socket.create_connection(("127.0.0.1", port)) as outside:
        threading.Thread(target=_pour, args=(inside, outside), daemon=True).start()
        _pour(outside, inside)


def _forward(listener, port):
    with suppress(OSError):
        while True:
            threading.Thread(target=_join, args=(listener.accept()[0], port), daemon=True).start()


@contextmanager
def isolated_chromium(port, folder):
    """Yields the path of a program to start in Chromium's place."""
    with ThreadPoolExecutor(1) as thread:
        listener, namespace = thread.submit(_listen_in_new_namespace, port).result()
    program = folder / "chromium"
    program.write_text(f'#!/bin/sh\nexec nsenter --net=/proc/{os.getpid()}/fd/{namespace} chromium "$@"\n')
    program.chmod(0o755)
    threading.Thread(target=_forward, args=(listener, port), daemon=True).start()
    try:
        yield program
    finally:
        listener.shutdown(socket.SHUT_RDWR)
        listener.close()
        os.close(namespace)
