"""The agent's listeners in a sandbox's router."""

import asyncio
import subprocess
from contextlib import closing

from aenv_common.protocol.messages import NetworkPolicy
from hostagent.host import linux
from hostagent.network.addresses import ROUTER_IP
from hostagent.network.dns import Resolver
from hostagent.network.namespace import Namespace
from hostagent.network.policy import Rules
from hostagent.network.services import Services


def test_a_new_policy_gets_the_ports_while_a_starting_process_still_holds_the_old_listeners(tmp_path):
    async def main():
        with closing(Namespace.create(tmp_path / "router")) as router:
            linux.unmount(router.path)
            router.ip(f"link set lo up\naddress add {ROUTER_IP}/32 dev lo\n")
            resolver = Resolver(router, (), Rules(NetworkPolicy()), print)
            old = Services(router, resolver, None)
            # Every child is in this state until its exec.
            with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[each.fileno() for each in old._listeners]):
                old.close()
                with closing(Services(router, resolver, None)), await router.connect(ROUTER_IP, 53) as client:
                    assert client.getpeername() == (ROUTER_IP, 53)

    asyncio.run(main())
