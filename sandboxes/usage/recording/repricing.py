"""Brings a node's rows of usage in line with a change to its prices.

Each row of `SandboxUsage` has one price. An hour, a day or `EVER` in which the price changes is therefore several rows,
and each after the first starts at its change. So any price can be corrected for as long as its rows are kept.
"""

from collections.abc import Mapping
from itertools import pairwise

from django.db.models import QuerySet

from aenv_common.api.errors import BadRequest
from aenv_common.costs.history import START, History
from aenv_common.costs.prices import HostPrice
from sandboxes.models.usage import SandboxUsage, Span, TeamUsage
from sandboxes.usage.ledger import SANDBOX_COLUMNS, Additions, Sums, sums_by, tariff_of
from sandboxes.usage.recording import totals
from sandboxes.usage.scope import LATEST, finest_span, moment

_NEVER = int(LATEST.timestamp()) + Span.DAY


def row_start(span: int, at: int, last_change: int = START) -> int:
    """The start of the row of that span which holds the moment `at`."""
    return max(at - at % span if span else START, last_change)


def reprice(node_id: str, old: History[HostPrice], new: History[HostPrice], kept_from: Mapping[str, int]) -> None:
    """The caller holds `Books.locked()`."""
    # They have the old prices.
    totals.add_up()
    edges = sorted({START, *old.changes, *new.changes, _NEVER})
    # Newest first, so that the row to split still starts at one of the old changes.
    for at, until in reversed(list(pairwise(edges))):
        if at in new.changes and at not in old.changes:
            _split(node_id, old, at, until, kept_from)
    for at, until in pairwise(edges):
        if new.at(at) != old.at(at):
            _set_tariff(node_id, at, until, tariff_of(new.at(at)))
    for at in set(old.changes).difference(new.changes):
        _join(node_id, at, new.last_change(at))


def _rows(node_id: str, *spans: Span) -> QuerySet[SandboxUsage]:
    return SandboxUsage.objects.filter(node_id=node_id, span__in=spans or Span.values)


def _split(node_id: str, old: History[HostPrice], at: int, until: int, kept_from: Mapping[str, int]) -> None:
    """Gives the time from `at` to `until` rows of its own. The rows of the next finer span say what belongs in them."""
    finest, last_change, tariff = finest_span(kept_from, at), old.last_change(at), tariff_of(old.at(at))
    if at % finest and _rows(node_id, finest).filter(start=row_start(finest, at, last_change)).exists():
        before, after = (f"{moment(at - at % finest + step):%Y-%m-%d %H:%M}" for step in (0, finest))
        raise BadRequest(
            f"The node's usage at {moment(at):%Y-%m-%d %H:%M} UTC is by now kept only by the {finest.name.lower()},"
            f" so its price cannot change then. Choose {before} or {after} UTC."
        )
    for finer, span in pairwise(Span):
        if (head := row_start(span, at, last_change)) == at:
            continue
        end = min(until, row_start(span, at) + span) if span else until
        tail = _rows(node_id, finer).filter(start__gte=max(at, kept_from.get(str(finer), 0)), start__lt=end)
        # Rows that span `EVER` are for a whole team.
        templates = dict(tail.values_list("sandbox_id", "template")) if span else {}
        moves = Additions(SandboxUsage, SANDBOX_COLUMNS)
        for (team, *sandbox), sums in sums_by(tail, "team_id", *(["sandbox_id"] if span else [])).items():
            sandbox_id = "".join(sandbox)
            rest = (team, tariff, node_id, sandbox_id, templates.get(sandbox_id, ""))
            moves.add((span.value, head, *rest), sums.negated())
            moves.add((span.value, at, *rest), sums)
        moves.write()
        _rows(node_id, span).filter(start=head, **Sums()._asdict()).delete()


def _set_tariff(node_id: str, start: int, end: int, tariff: str) -> None:
    stale = _rows(node_id).filter(start__gte=start, start__lt=end).exclude(tariff=tariff)
    moves, vacated = Additions(TeamUsage, TeamUsage.KEY), set()
    for (span, at, team, old), sums in sums_by(stale.exclude(span=Span.EVER), *TeamUsage.KEY).items():
        moves.add((span, row_start(span, at), team, old), sums.negated())
        moves.add((span, row_start(span, at), team, tariff), sums)
        vacated.add(old)
    moves.write()
    TeamUsage.objects.filter(tariff__in=vacated, **Sums()._asdict()).delete()
    stale.update(tariff=tariff)


def _join(node_id: str, at: int, last_change: int) -> None:
    """Adds the rows that start at a change that is no more to the rows before them, which have the same price."""
    for span in Span:
        if (head := row_start(span, at, last_change)) == at:
            continue
        tail, moves = _rows(node_id, span).filter(start=at), Additions(SandboxUsage, SANDBOX_COLUMNS)
        for (_, _, *rest), sums in sums_by(tail, *SANDBOX_COLUMNS).items():
            moves.add((span.value, head, *rest), sums)
        moves.write()
        tail.delete()
