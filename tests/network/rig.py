"""A node's network on a host of the test's own: new namespaces, linked only to one more that stands for the outside.

A slot's guest namespace, which gVisor would take over, plays the sandbox.
"""

import asyncio
import select
import socket
import subprocess
from contextlib import ExitStack
from functools import wraps
from inspect import signature
from pathlib import Path

from hostagent import config
from hostagent.host import linux
from hostagent.host.commands import run
from hostagent.network.namespace import Namespace
from hostagent.network.slots import Network

# Reserved for documentation. The firewall takes them for public addresses.
HOST, SERVER, OTHER_SERVER = "203.0.113.1", "203.0.113.2", "203.0.113.3"
PORT = 7000


def on_own_host(test):
    """Runs an async test, whose first argument is a `Rig`, in a thread that has left this machine's network."""

    async def with_rig(arguments):
        with ExitStack() as stack:
            await test(await Rig.make(stack), **arguments)

    def apart(arguments):
        linux.unshare(linux.CLONE_NEWNET | linux.CLONE_NEWNS)
        linux.mount("none", "/", flags=linux.MS_REC | linux.MS_SLAVE)
        Path("/run/aenv").mkdir(exist_ok=True)
        linux.mount("tmpfs", "/run/aenv", "tmpfs")
        asyncio.run(with_rig(arguments))

    @wraps(test)
    def in_thread(**arguments):
        asyncio.run(linux.in_own_thread(lambda: apart(arguments)))

    in_thread.__signature__ = signature(test).replace(parameters=list(signature(test).parameters.values())[1:])
    return in_thread


def sh(script):
    return subprocess.run(script, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Rig:
    def __init__(self, stack):
        self._stack = stack

    @classmethod
    async def make(cls, stack):
        rig = cls(stack)
        # A new namespace starts with this machine's setting.
        linux.write_setting("/proc/sys/net/ipv4/ip_forward", 0)
        rig.outside = await rig.neighbour("eth0", HOST, SERVER, OTHER_SERVER)
        rig.listener = stack.enter_context(rig.outside.open_socket())
        rig.listener.bind(("", PORT))
        rig.listener.listen()
        return rig

    async def neighbour(self, link, near, *far):
        """Another machine, whose router is this host."""
        other = Namespace.create(Path("/run/aenv", link))
        self._stack.callback(other.close)
        script = f"link add {link} up type veth peer name far netns {other.path}\naddress add {near}/24 dev {link}"
        await run(["ip", "-batch", "-"], script=script)
        addresses = "".join(f"address add {address}/24 dev far\n" for address in far)
        other.ip(f"link set far up\n{addresses}route add default via {near}")
        return other

    async def network(self, **settings):
        required = {"AENV_NODE_DIR": "/node", "AENV_PARTS_DIR": "/", "AENV_CONTROL_URL": "http://127.0.0.1"}
        self.config = config.load({**required, "AENV_RUNTIME": "gvisor", "AENV_DNS_SERVERS": SERVER, **settings})
        return await Network.open(self.config)

    async def guest(self, network):
        slot = await network.create()
        guest = Namespace(slot.guest_namespace)
        self._stack.callback(slot.close)
        self._stack.callback(guest.close)
        return guest

    async def reaches(self, source, address=SERVER):
        try:
            (await source.connect(address, PORT)).close()
        except ConnectionRefusedError:
            return False
        return True

    async def gets_a_datagram_from(self, source):
        """A dropped packet gets no answer, so this can only wait for a while."""
        with self.outside.open_socket(socket.SOCK_DGRAM) as receiver, source.open_socket(socket.SOCK_DGRAM) as sender:
            receiver.bind((SERVER, PORT))
            sender.sendto(b"x", (SERVER, PORT))
            return bool(select.select([receiver], [], [], 0.3)[0])
