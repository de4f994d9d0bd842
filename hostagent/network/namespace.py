"""A network namespace that outlives the host agent, because it is pinned to a file."""

import asyncio
import os
import socket
from contextlib import suppress
from pathlib import Path

from aenv_common.connections import without_pacing
from hostagent.host import linux
from hostagent.host.commands import run, run_blocking
from hostagent.network.addresses import GUEST_IP

_SYSCTLS = {
    "ipv4/ip_forward": "1",
    # A refusal should be prompt however many come.
    "ipv4/icmp_ratelimit": "0",
    "ipv6/conf/all/disable_ipv6": "1",
    "ipv6/conf/default/disable_ipv6": "1",
}


class Namespace:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.fd = os.open(path, os.O_RDONLY)

    @classmethod
    def create(cls, path: Path) -> "Namespace":
        """It blocks."""
        path.touch()
        with linux.in_network(None):
            for name, value in _SYSCTLS.items():
                with suppress(FileNotFoundError):
                    linux.write_setting(f"/proc/sys/net/{name}", value)
            linux.mount("/proc/thread-self/ns/net", path, flags=linux.MS_BIND)
        return cls(path)

    def enable_ipv6_on_loopback(self) -> None:
        """gVisor copies the addresses that it finds, so this gives its guest ::1. No other link gets IPv6."""
        with linux.in_network(self.fd), suppress(FileNotFoundError):
            linux.write_setting("/proc/sys/net/ipv6/conf/lo/disable_ipv6", 0)

    def ip(self, script: str) -> None:
        """It blocks."""
        run_blocking(["ip", "-batch", "-"], script=script, network_fd=self.fd)

    async def nft(self, script: str) -> None:
        await run(["nft", "-f", "-"], script=script, network_fd=self.fd)

    def open_socket(
        self, kind: int = socket.SOCK_STREAM, family: int = socket.AF_INET, protocol: int = 0
    ) -> socket.socket:
        if self.fd < 0:
            raise ConnectionAbortedError("The sandbox's network is gone")
        with linux.in_network(self.fd):
            return socket.socket(family, kind | socket.SOCK_NONBLOCK, protocol)

    async def connect(self, address: str, port: int) -> socket.socket:
        connection = self.open_socket()
        if address == GUEST_IP:
            without_pacing(connection)
        try:
            await asyncio.get_running_loop().sock_connect(connection, (address, port))
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
