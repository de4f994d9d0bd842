"""Template filters for what a harness has recorded."""

import re
from itertools import groupby

from django import template
from django.utils.html import format_html, format_html_join

from sandboxes.console.tags import DASH, ms, percent
from sandboxes.models import Rollout

register = template.Library()
# Controls but for tabs and the ends of lines, and the marks that make text read in another order than it ran.
_UNSEEN = re.compile("\r(?!\n)|[\0-\b\v\f\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_HEADINGS = ("diff --git ", "Only in ")


@register.filter
def visible(text: str | None) -> str:
    """Spells out what a browser would hide or obey."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text or "")


@register.filter
def reward(value: float | None) -> str:
    """Three digits, or as many more as it takes not to pass for a whole number."""
    if not isinstance(value, int | float):
        return DASH
    if value == int(value):
        return f"{int(value):,}"
    return next(text for digits in range(3, 18) if not float(text := f"{value:.{digits}g}").is_integer())


@register.filter
def rate(share: float | None) -> str:
    return percent(100 * share) if isinstance(share, int | float) else DASH


@register.filter
def seconds(value: float | None) -> str:
    return ms(1000 * value) if isinstance(value, int | float) else DASH


@register.filter
def label(rollout: Rollout) -> str:
    """What tells it from the others of its group."""
    return visible(rollout.move) or (rollout.key if rollout.index is None else f"#{rollout.index}")


@register.filter
def outcome(rollout: Rollout) -> str:
    if rollout.reward is None:
        return format_html('<span class="state failed">{} failure</span>', rollout.outcome)
    standing = "running" if rollout.reward > 0 else "ended"
    return format_html(
        '<span class="state {}"><span class="unseen">reward </span>{}</span>', standing, reward(rollout.reward)
    )


@register.filter
def coloured(patch: str) -> str:
    """A diff, with each run of lines of one kind in an element of its own."""
    in_hunk = False

    def kind_of(line: str) -> str:
        nonlocal in_hunk
        in_hunk = line.startswith("@@") or (in_hunk and not line.startswith(_HEADINGS))
        return {"+": "added", "-": "removed", "@": "hunk"}.get(line[:1], "") if in_hunk else "header"

    runs = groupby(re.findall(r".*\n|.+", visible(patch)), kind_of)
    return format_html_join("", '<span class="{}">{}</span>', ((kind, "".join(lines)) for kind, lines in runs))
