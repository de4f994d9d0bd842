"""What it takes for there to be several gateways, and several web processes behind them."""


def sockets_beside(first: str, count: int) -> list[str]:
    """The socket of each web process, given that of the first."""
    return [first, *(f"{first}-{number}" for number in range(2, count + 1))]
