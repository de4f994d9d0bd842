import asyncio
import json

from tests.network.rig import PORT, SERVER, on_own_host, sh

SIZE_BYTES = 256 << 10


def queues(rig, network):
    """The root queue of each direction of the first slot."""
    router = rig.config.folders.run / "net/0"
    commands = (
        f"tc -s -json qdisc show dev {network.link(0)}",
        f"nsenter --net={router} tc -s -json qdisc show dev uplink",
    )
    return [json.loads(sh(command))[0] for command in commands]


@on_own_host
async def test_the_limit_holds_back_both_directions_and_loses_nothing(rig):
    loop, network = asyncio.get_running_loop(), await rig.network(AENV_SANDBOX_NETWORK_MIB_S="2")

    async def receive(connection):
        size = 0
        while size < SIZE_BYTES:
            size += len(await loop.sock_recv(connection, SIZE_BYTES))
        return size

    with (
        await (await rig.guest(network)).connect(SERVER, PORT) as near,
        (await loop.sock_accept(rig.listener))[0] as far,
    ):
        for sender, receiver in ((near, far), (far, near)):
            _, size = await asyncio.gather(loop.sock_sendall(sender, bytes(SIZE_BYTES)), receive(receiver))
            assert size == SIZE_BYTES

    for queue in queues(rig, network):
        assert queue["options"]["rate"] == 2 << 20
        assert queue["bytes"] > SIZE_BYTES
        assert queue["overlimits"] > 0


@on_own_host
async def test_there_is_no_limit_by_default(rig):
    network = await rig.network()
    await rig.guest(network)
    assert [queue["kind"] for queue in queues(rig, network)] == ["noqueue"] * 2


@on_own_host
async def test_a_sandboxs_own_limit_lowers_the_nodes_and_never_raises_it(rig):
    network = await rig.network(AENV_SANDBOX_NETWORK_MIB_S="10000")
    slot = await network.create()
    try:
        for own_mib_s, expected_mib_s in ((3, 3), (20_000, 10_000)):
            await network.limit_bandwidth(slot, own_mib_s)
            assert [queue["options"]["rate"] for queue in queues(rig, network)] == [expected_mib_s << 20] * 2
    finally:
        slot.close()
