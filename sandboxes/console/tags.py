"""Template tags and filters. A missing value shows as a dash, never as a zero."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from django import template
from django.utils import timezone
from django.utils.html import format_html

from aenv_common.costs import figures
from sandboxes.console.queries.search import Term
from sandboxes.console.standing import standing_of
from sandboxes.models import Role
from sandboxes.states import Reason

register = template.Library()
DASH = "\N{EN DASH}"


@register.simple_tag(takes_context=True)
def to(context: Mapping[str, Any], route: str, *arguments: Any, **query: Any) -> str:
    """The address of a page of the current team."""
    return context["visit"].url(route, *arguments, **query)


@register.simple_tag(takes_context=True)
def matching(context: Mapping[str, Any], name: str, sign: str, value: str, also: str = "") -> str:
    """The address of the list of the sandboxes that match one term."""
    return context["visit"].url("sandboxes", q=f"{also} {Term(name, sign, value)}".strip())


@register.simple_tag
def badge(standing: str, word: str = "") -> str:
    return format_html('<span class="state {}">{}</span>', standing, word or standing)


@register.simple_tag
def state(name: str, end_reason: str = "", hibernated: bool | None = None) -> str:
    standing = standing_of(name, end_reason)
    return badge(standing, "hibernated" if hibernated else words(name) if standing == "changing" else standing)


@register.simple_tag
def icon(name: str) -> str:
    return format_html('<svg class="icon" aria-hidden="true"><use href="#icon-{}"/></svg>', name)


@register.simple_tag
def copyable(text: str) -> str:
    return format_html('<button type="button" class="id" data-copy="{0}" title="Copy">{0}</button>', text)


@register.simple_tag
def meter(used: float | None, limit: float | None) -> str:
    share_pct = min(100 * used / limit, 100) if used and limit else 0
    return format_html(
        '<span class="meter" aria-hidden="true"><span style="width:{}%"></span></span>', round(share_pct)
    )


@register.filter
def words(name: str) -> str:
    return name.replace("_", " ")


@register.filter
def ending(reason: str) -> str:
    return "killed" if reason == Reason.REQUESTED else words(reason)


@register.filter
def subject(action: str) -> str:
    return action.partition(".")[0]


@register.filter
def get(mapping: Mapping[str, Any], key: str) -> Any:
    return mapping.get(key)


@register.filter
def pairs(mapping: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """`mapping.items` would find an entry that is called "items" first."""
    return list(mapping.items())


@register.filter
def mib(amount: int | None) -> int | None:
    return None if amount is None else amount << 20


@register.filter
def number(value: float | Decimal | None, places: int = 0, unit: str = "") -> str:
    """A small value gets more places, so that 0.4 is not 0."""
    return figures.figure(value, places) + unit if isinstance(value, int | float | Decimal) else DASH


@register.filter
def exactly(value: Decimal | None) -> str:
    return figures.exactly(value) if isinstance(value, Decimal) else DASH


@register.filter
def percent(value: float | Decimal | None, places: int = 1) -> str:
    return f"{figures.percentage(value, places)}%" if isinstance(value, int | float | Decimal) else DASH


@register.filter
def cores(value: float | None) -> str:
    """100% is one core."""
    return f"{100 * value:,.0f}%" if isinstance(value, int | float) else DASH


@register.filter
def times(value: float | Decimal | None) -> str:
    return f"{figures.multiple(value)}\N{MULTIPLICATION SIGN}" if isinstance(value, int | float | Decimal) else DASH


@register.filter
def money(amount: float | Decimal | None, currency: str) -> str:
    return _symbol(currency) + figures.cost(amount) if isinstance(amount, int | float | Decimal) else DASH


@register.filter
def price(amount: Decimal | None, currency: str) -> str:
    """A price, with every digit that it was given."""
    return _symbol(currency) + figures.exactly(amount, 2) if isinstance(amount, Decimal) else DASH


def _symbol(currency: str) -> str:
    return "$" if currency == "USD" else "CN¥"


@register.filter
def size(amount: float | None) -> str:
    if not isinstance(amount, int | float):
        return DASH
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(max(int(min(amount, 2**63)).bit_length() - 1, 0) // 10, len(units) - 1)
    value = min(amount, 2**63) / 1024**power
    return f"{value:,.{1 if power and value < 100 else 0}f}".removesuffix(".0") + f" {units[power]}"


@register.filter
def ms(value: float | None) -> str:
    if not isinstance(value, int | float):
        return DASH
    if value < 1000:
        return f"{value:.{1 if value < 10 else 0}f} ms"
    return f"{value / 1000:.2f} s" if value < 10_000 else span(timedelta(milliseconds=value))


@register.filter
def precisely(length: timedelta) -> str:
    return ms(max(length / timedelta(milliseconds=1), 0))


@register.filter
def span(length: timedelta | None) -> str:
    if not isinstance(length, timedelta):
        return DASH
    minutes, seconds = divmod(max(int(length.total_seconds()), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days:,}d {hours}h"
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m {seconds}s" if 0 < minutes < 10 else f"{minutes}m" if minutes else f"{seconds}s"


def _relative(moment: datetime | None, sign: int, suffix: str) -> str:
    if not isinstance(moment, datetime) or moment.tzinfo is None:
        return DASH
    exact = f"{moment:%Y-%m-%d %H:%M:%S} {moment.tzname()}"
    text = span(sign * (timezone.now() - moment)) + suffix
    return format_html('<time datetime="{}" title="{}" tabindex="0">{}</time>', moment.isoformat(), exact, text)


@register.filter
def age(moment: datetime | None) -> str:
    return _relative(moment, 1, "")


@register.filter
def ago(moment: datetime | None) -> str:
    return _relative(moment, 1, " ago")


@register.filter
def left(moment: datetime | None) -> str:
    return _relative(moment, -1, "")


@register.filter
def clock(moment: datetime | float) -> str:
    exact = moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
    return format_html('<time title="{}">{}</time>', f"{exact:%Y-%m-%d %H:%M:%S} UTC", f"{exact:%H:%M:%S.%f}"[:-3])


@register.simple_tag(takes_context=True)
def action(
    context: Mapping[str, Any],
    label: str,
    route: str,
    *arguments: Any,
    needs: str = Role.MEMBER,
    why_not: str = "",
    style: str = "",
    at_once: bool = False,
    **query: Any,
) -> str:
    """A button that opens a dialog, or that posts `at_once`. One that cannot be used says why."""
    visit = context["visit"]
    if needs == "operator":
        why_not = why_not if visit.is_operator else "Only an operator can do this."
    elif not visit.role.covers(Role(needs)):
        why_not = f"This needs the {needs} role."
    if why_not:
        button = '<button type="button" class="button {}" aria-disabled="true" title="{}">{}</button>'
        return format_html(button, style, why_not, label)
    url = visit.url(route, *arguments, **query)
    if not at_once:
        return format_html('<a class="button {}" href="{}" data-dialog>{}</a>', style, url, label)
    token = format_html('<input type="hidden" name="csrfmiddlewaretoken" value="{}">', context["csrf_token"])
    button = '<form method="post" action="{}">{}<button class="button {}">{}</button></form>'
    return format_html(button, url, token, style, label)
