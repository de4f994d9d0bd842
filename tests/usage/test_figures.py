"""Rounding may drop digits, but never change what a figure says."""

from decimal import Decimal

import pytest

from sandboxes.console import tags


@pytest.mark.parametrize(
    ("spell", "arguments", "shown"),
    [
        (tags.number, (), {0: "0", 7: "7", 0.4: "0.4", 1.44: "1.4", 3.0: "3", 12345.6: "12,346", 3e-12: "3e-12"}),
        (tags.number, (2,), {0: "0.00", 0.5: "0.50", 0.004: "0.004", -0.00123: "-0.0012", 1.234: "1.23"}),
        (tags.times, (), {0.004: "0.004x", 0.46: "0.46x", 0.996: "0.996x", 1: "1.0x", 1.04: "1.04x", 6.79: "6.8x"}),
        (tags.percent, (), {0: "0.0%", 0.01: "<0.1%", 99.99: ">99.9%", 100: "100.0%", -0.04: "-0.04%", 5.26: "5.3%"}),
        (tags.money, ("USD",), {0: "$0.00", 4: "$4.00", 1.2345: "$1.2345", 1234.567: "$1,234.57", 4e-7: "$0.0000004"}),
        (tags.price, ("USD",), {720: "$720.00", 1234.56789: "$1,234.56789"}),
    ],
)
def test_a_figure_keeps_its_meaning(spell, arguments, shown):
    spelled = {value: spell(Decimal(str(value)), *arguments).replace("\N{MULTIPLICATION SIGN}", "x") for value in shown}
    assert spelled == shown
    assert spell(None, *arguments) == tags.DASH


def test_floats_and_whole_numbers_are_figures_too():
    assert [tags.number(value) for value in (0.4, 1200, float("inf"))] == ["0.4", "1,200", "inf"]
    assert (tags.money(2, "USD"), tags.percent(99.99), tags.percent(0.1)) == ("$2.00", ">99.9%", "0.1%")
