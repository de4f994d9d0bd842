"""A node shares its host's network with Docker, ufw and systemd."""

import json
import os
from pathlib import Path

from hostagent.network import host
from tests.network.rig import OTHER_SERVER, on_own_host, sh

DOCKERS_FIREWALL = (
    "add table ip filter; add chain ip filter FORWARD { type filter hook forward priority 0; policy drop; }"
)


@on_own_host
async def test_sandboxes_pass_dockers_default_but_no_rule_of_the_operators_and_the_exception_is_removed(rig):
    sh(f"nft '{DOCKERS_FIREWALL}; add rule ip filter FORWARD ip daddr {OTHER_SERVER} reject with tcp reset'")
    before = sh("nft --stateless list table ip filter")
    guest = await rig.guest(await rig.network())
    await rig.network()

    assert await rig.gets_a_datagram_from(guest)
    assert (await rig.reaches(guest), await rig.reaches(guest, OTHER_SERVER)) == (True, False)
    assert sh("nft list table ip filter").count("accept") == 2
    await host.tear_down(rig.config.folders)
    assert sh("nft --stateless list table ip filter") == before


@on_own_host
async def test_a_stop_cuts_off_no_docker_that_started_later_and_makes_no_router_of_the_host(rig):
    await rig.network()
    stranger = await rig.neighbour("eth1", "198.51.100.1", "198.51.100.2")
    container = await rig.neighbour("veth0", "192.0.2.1", "192.0.2.2")
    sh("ip link add docker0 up type bridge; ip address flush veth0; ip link set veth0 master docker0")
    sh("ip address add 192.0.2.1/24 dev docker0")

    await host.tear_down(rig.config.folders)

    assert await rig.gets_a_datagram_from(container)
    assert not await rig.gets_a_datagram_from(stranger)


@on_own_host
async def test_a_host_that_was_a_router_stays_one(rig):
    sh("echo 1 > /proc/sys/net/ipv4/ip_forward")
    await rig.network()
    assert await rig.gets_a_datagram_from(await rig.neighbour("eth1", "198.51.100.1", "198.51.100.2"))
    await host.tear_down(rig.config.folders)
    assert sh("nft list tables") == ""


@on_own_host
async def test_a_host_on_which_the_first_release_turned_forwarding_on_becomes_no_router(rig):
    claims = Path(f"/run/aenv/net-{os.stat('/proc/self/ns/net').st_ino}")
    sh(f"echo 1 > /proc/sys/net/ipv4/ip_forward; mkdir {claims}; touch {claims}/forwarding-was-off")
    await rig.network()
    assert not await rig.gets_a_datagram_from(await rig.neighbour("eth1", "198.51.100.1", "198.51.100.2"))


@on_own_host
async def test_a_slots_links_have_addresses_that_systemd_leaves_alone_and_learn_no_neighbour(rig):
    network = await rig.network()
    assert await rig.reaches(await rig.guest(network))
    link, router = network.link(0), rig.config.folders.run / "net/0"

    sh("mount -t sysfs sys /sys")
    # NET_ADDR_SET. systemd replaces an address of the kind NET_ADDR_RANDOM.
    assert sh(f"cat /sys/class/net/{link}/addr_assign_type") == "3"
    for listing in (f"ip -json neighbour show dev {link}", f"nsenter --net={router} ip -json neighbour"):
        assert {state for entry in json.loads(sh(listing)) for state in entry["state"]} == {"PERMANENT"}
