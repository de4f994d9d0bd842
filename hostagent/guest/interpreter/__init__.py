"""E2B's code interpreter protocol. The daemon imports none of this until it is first used."""

from ..rootfs import mounts
from ..serving.server import Exchange


async def handle(exchange: Exchange) -> None:
    mounts.repair()
    # Sandboxes that never run code do not pay for loading this.
    from . import routes

    await routes.handle(exchange)
