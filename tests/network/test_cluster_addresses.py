"""Other nodes and replicas are closed to sandboxes, though their addresses are public."""

import msgspec
import pytest
from django.db.models import F

from aenv_common.protocol.messages import Lease, NodeReport
from hostagent.network import host
from sandboxes.models import ClusterAddress, Node
from sandboxes.nodes import addresses
from sandboxes.upkeep import heartbeats
from tests.network.rig import HOST, OTHER_SERVER, SERVER, on_own_host, sh


@on_own_host
async def test_the_addresses_of_a_lease_close_also_to_running_sandboxes_and_through_a_restart(rig):
    network = await rig.network()
    guest = await rig.guest(network)
    assert await rig.reaches(guest)

    await network.close_cluster((HOST, SERVER))
    assert (await rig.reaches(guest), await rig.reaches(guest, OTHER_SERVER)) == (False, True)

    successor = await rig.network()
    await successor.close_cluster(None)
    assert not await rig.reaches(guest)
    await successor.close_cluster(())
    assert await rig.reaches(guest)

    await successor.close_cluster((SERVER,))
    await host.tear_down(rig.config.folders)
    assert rig.config.folders.tag not in sh("nft list tables")


@on_own_host
async def test_the_operator_opens_one_by_naming_it_and_not_by_a_range(rig):
    network = await rig.network(AENV_ALLOW_CIDRS=f"203.0.113.0/24,{SERVER}")
    await network.close_cluster((SERVER, OTHER_SERVER))
    guest = await rig.guest(network)
    assert (await rig.reaches(guest), await rig.reaches(guest, OTHER_SERVER)) == (True, False)


@on_own_host
async def test_a_node_reports_its_public_addresses_and_that_of_its_url(rig):
    await rig.neighbour("inner", "10.0.0.1", "10.0.0.2")
    network = await rig.network(AENV_NODE_URL="https://203.0.113.9:8001")
    assert network.public_addresses == (HOST, "203.0.113.9")


def report(*own):
    sizes = dict.fromkeys(("cpu_count", "memory_total_mib", "memory_available_mib", "max_sandboxes"), 1)
    empty = {"url": "", "platform": "", "cpu_features": [], "sandboxes": [], "exits": [], "captures": {}}
    return msgspec.convert({"runtime": "gvisor", "epoch": 0, "addresses": own, **sizes, **empty}, NodeReport)


def test_each_lease_has_the_addresses_of_all_hosts_until_one_has_been_gone_for_a_day(db):
    def beat(name, *own):
        lease = heartbeats.record_heartbeat(Node.objects.get_or_create(name=name)[0], report(*own))
        return msgspec.json.decode(msgspec.json.encode(lease), type=Lease).addresses

    addresses.exchange([HOST])
    beat("a", SERVER)
    assert beat("b", OTHER_SERVER) == beat("a", SERVER) == (HOST, SERVER, OTHER_SERVER)

    ClusterAddress.objects.exclude(address=SERVER).update(seen_at=F("seen_at") - addresses.FORGET_AFTER)
    beat("c", "203.0.113.4")
    assert beat("a", SERVER) == (SERVER, "203.0.113.4")


@pytest.mark.parametrize("text", ["203.0.113.1 } accept", "203.0.113.1\n", "203.0.113.256", "203.0.113.01", "::1"])
def test_only_an_address_passes_for_one(text):
    with pytest.raises(msgspec.ValidationError):
        report(text)
