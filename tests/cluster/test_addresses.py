import socket

import pytest
from e2b import Sandbox

from tests.support.counter import output
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

pytestmark = pytest.mark.cluster


def test_a_sandbox_reaches_neither_another_node_nor_a_replica_at_an_address_that_its_node_does_not_use(cluster, keep):
    sandbox = keep(Sandbox.create())
    home = cluster.node_of(sandbox)
    (other,) = (node for node in cluster.nodes if node is not home)
    with socket.create_server((cluster.bridge.observer, 0)) as on_replica:
        targets = ((other.host.address, other.row()["url"].rpartition(":")[2]), on_replica.getsockname())
        script = "".join(f"(exec 3<>/dev/tcp/{host}/{port}) 2>/dev/null && echo open; " for host, port in targets)

        assert NodeHost(cluster, home).sh(script + "true").split() == ["open", "open"]
        wait_until(lambda: output(sandbox, script + "true") == "", what="a lease to close both")
