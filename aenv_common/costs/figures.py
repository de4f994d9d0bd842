"""Numbers as people read them, in the console and the CLI. Rounding may drop digits, but never change the meaning."""

from collections.abc import Collection
from decimal import Decimal
from fractions import Fraction

Number = int | float | Decimal
MOST_PLACES = 9


def places_for(value: Number | Fraction, places: int, *, digits: int = 0, never: Collection[int] = (0,)) -> int:
    """At least `places`, and more to keep that many significant `digits`, or not to round to a value in `never`."""
    exact = Fraction(value)
    while exact and places < MOST_PLACES:
        shown = round(exact, places)
        if abs(shown) * 10**places >= 10**digits // 10 and (shown == exact or shown not in never):
            break
        places += 1
    return places


def figure(value: Number, places: int = 0, *, digits: int = 2, never: Collection[int] = (0,)) -> str:
    """With `places` decimals, and those further ones that `places_for` asks for, unless they are zeros."""
    if not Decimal(value).is_finite():
        return str(value)
    needed = places if isinstance(value, int) else places_for(value, places, digits=digits, never=never)
    if value and not round(Fraction(value), needed):
        return f"{value:.2g}"
    return _trimmed(f"{value:,.{needed}f}", places)


def exactly(value: Decimal, places: int = 0) -> str:
    """Every digit, for what somebody typed, such as a price."""
    return _trimmed(f"{value:,f}", places)


def cost(amount: Number) -> str:
    """A small amount has four places or more, unless it is whole cents."""
    return figure(amount, 2 if not -10 < amount < 10 or amount == round(amount, 2) else 4, digits=3)


def multiple(value: Number) -> str:
    """One that is nearly 1 still tells which side is the larger."""
    return figure(value, 1, never=(0, 1))


def percentage(value: Number, places: int = 1) -> str:
    """Without the sign. Only none is 0, and only all is 100."""
    step = Decimal(1).scaleb(-places)
    if 0 < value < step:
        return f"<{step:f}"
    if 100 - step < value < 100:
        return f">{100 - step:f}"
    return figure(value, places, digits=0)


def _trimmed(text: str, places: int) -> str:
    whole, _, decimals = text.partition(".")
    return f"{whole}.{decimals.rstrip('0').ljust(places, '0')}".removesuffix(".")
