"""The rows that all nodes add to: those of each team, and of the cluster.

A node's roll-up only leaves a subtotal for them, and so waits for no other node's. Adding the subtotals up is the one
step that workers take in turns, and its cost does not depend on the number of sandboxes.
"""

import msgspec
from django.db import transaction

from sandboxes.models.usage import Books, Span, Subtotal, TeamUsage
from sandboxes.usage.ledger import Additions, Sums
from sandboxes.usage.recording import hosts

SUBTOTALS_AT_ONCE = 200


class _Body(msgspec.Struct, tag_field="format", tag=1):
    """A stored format. Each team's row comes with its `TeamUsage.KEY`."""

    teams: list[tuple[tuple[int, int, str, str], Sums]]
    minutes: list[hosts.Minute]


def leave(teams: Additions, minutes: list[hosts.Minute]) -> None:
    Subtotal.objects.create(body=msgspec.msgpack.encode(_Body(teams.totals(), minutes)))


def add_up() -> None:
    more = Subtotal.objects.exists()
    while more:
        with transaction.atomic():
            more = _add_up_some(Books.for_totals()) == SUBTOTALS_AT_ONCE


def _add_up_some(books: Books) -> int:
    taken = dict(Subtotal.objects.order_by("id").values_list("id", "body")[:SUBTOTALS_AT_ONCE])
    teams, minutes = Additions(TeamUsage, TeamUsage.KEY), list[hosts.Minute]()
    for raw in taken.values():
        body = msgspec.msgpack.decode(raw, type=_Body)
        for row, sums in body.teams:
            teams.add(row, sums)
        minutes += body.minutes
    teams.write()
    hosts.add_to_cluster([each for each in minutes if each.start >= books.kept_from.get(str(Span.MINUTE), 0)])
    Subtotal.objects.filter(id__in=taken).delete()
    return len(taken)
