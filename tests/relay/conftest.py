from tests.guest.examples import pytest_configure  # noqa: F401
