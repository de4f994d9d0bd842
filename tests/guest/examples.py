"""How many examples the property tests of the node, the guest, the relay and the storage try."""

from hypothesis import settings

_soak = False


def pytest_configure(config):
    """Each of those folders' conftest.py imports this hook."""
    global _soak
    _soak = config.getoption("--soak")


def examples(count):
    """Settings for `count` fixed examples under --soak, and for a quarter of them otherwise."""
    return settings(max_examples=count if _soak else count // 4, derandomize=True, deadline=None, database=None)
