"""Adds samples to the minutes, hours and days that they fall in, and drops rows that have outlived their retention."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cache

import msgspec
from django.conf import settings
from django.db import connection, transaction
from django.db.models import Q
from django.utils import timezone

from aenv_common.protocol.messages import UsageSample
from sandboxes.db.lists import one_of
from sandboxes.models import Sandbox
from sandboxes.models.usage import Books, HostUsage, Sample, SandboxUsage, Span, Stream, TeamUsage
from sandboxes.usage import latencies, prices, store
from sandboxes.usage.ledger import IDLE, SANDBOX_COLUMNS, Additions, Sums, tariff_of
from sandboxes.usage.recording import hosts, totals
from sandboxes.usage.recording.repricing import row_start
from sandboxes.usage.recording.slices import Slice, slices
from sandboxes.usage.scope import SPANS
from templates_app.models import Template

# Together these bound how long one transaction keeps others from writing.
NODES_AT_ONCE = 10
SAMPLES_AT_ONCE = 200
SANDBOXES_AT_ONCE = 5000
ROWS_DELETED_AT_ONCE = 5000
# The first half of the key of a node's advisory lock.
_NODE_LOCKS = 1


def roll_up() -> None:
    """Runs that overlap share the nodes between them, so more workers catch up sooner."""
    waiting = list(Sample.objects.values_list("node_id", flat=True).distinct())
    for first in range(0, len(waiting), NODES_AT_ONCE):
        more = True
        while more:
            with transaction.atomic():
                more = _roll_up_some(Books.steady(), _lock_free(waiting[first : first + NODES_AT_ONCE]))
    totals.add_up()
    latencies.catch_up()


def prune() -> None:
    """Rows go a whole hour or day at a time, so that any period has a span that covers each of its ends."""
    now, kept = int(time.time()), settings.AENV_USAGE_RETENTION
    with transaction.atomic():
        books = Books.locked()
        for span, unit in zip(SPANS, (Span.HOUR, Span.DAY, Span.DAY), strict=True):
            horizon = (now - kept[span.name.lower()]) // unit * unit
            books.kept_from[str(span)] = max(horizon, books.kept_from.get(str(span), 0))
        books.save()
    for span in SPANS:
        for model in (SandboxUsage, TeamUsage, HostUsage):
            old = model.objects.filter(span=span, start__lt=books.kept_from[str(span)])
            while model.objects.filter(id__in=old.values("id")[:ROWS_DELETED_AT_ONCE]).delete()[0]:
                pass
    store.prune(books.kept_from[str(Span.DAY)])
    # Any sample that so old a stream could send again is older than every row that is kept.
    Stream.objects.filter(heard_at__lt=timezone.now() - timedelta(seconds=kept["day"], days=2)).delete()


def _lock_free(node_ids: list[str]) -> list[str]:
    """Locks those of the nodes that no other roll-up is at, until the transaction ends. SQLite has one writer."""
    if connection.vendor != "postgresql":
        return node_ids
    with connection.cursor() as cursor:
        free = "SELECT id FROM unnest(%s::text[]) AS id WHERE pg_try_advisory_xact_lock(%s, hashtext(id))"
        cursor.execute(free, [node_ids, _NODE_LOCKS])
        return [node_id for (node_id,) in cursor.fetchall()]


def _roll_up_some(books: Books, node_ids: list[str]) -> bool:
    """Whether these nodes may have more."""
    taken, pieces, sandbox_ids, size = [], [], set[str](), 0
    for row in Sample.objects.filter(node_id__in=node_ids).order_by("id")[:SAMPLES_AT_ONCE]:
        sample = msgspec.msgpack.decode(row.body, type=UsageSample)
        taken.append(row.id)
        pieces += [(row.node_id, piece) for piece in slices(sample)]
        sandbox_ids.update(sample.sandboxes)
        if (size := size + len(sample.sandboxes)) >= SANDBOXES_AT_ONCE:
            break
    if not taken:
        return False
    kept_from = {span: books.kept_from.get(str(span), 0) for span in SPANS}
    by_team = _add_to_ledgers(pieces, _owners(sandbox_ids), kept_from)
    # Once a minute is gone there is nothing to correct its ratios with, so a sample as late as that leaves a gap.
    recent = [(node, piece) for node, piece in pieces if piece.host and piece.minute >= kept_from[Span.MINUTE]]
    totals.leave(by_team, hosts.add_to_nodes(recent))
    Sample.objects.filter(id__in=taken).delete()
    return len(taken) == SAMPLES_AT_ONCE or size >= SANDBOXES_AT_ONCE


def _owners(sandbox_ids: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Each sandbox's team, and the name of its template."""
    found = Sandbox.objects.filter(id__in=one_of(sandbox_ids)).annotate(builds=Q(hidden=True, source=None))
    rows, as_text = found.values_list("id", "team_id", "template_name", "template_id", "builds"), cache(str)
    # A build's sandbox knows only the ID of the template that it builds.
    built = {template_id for *_, template_id, builds in rows if builds}
    names = dict(Template.objects.filter(id__in=built).values_list("id", "name"))
    owners = {}
    for sandbox_id, team_id, name, template_id, builds in rows:
        name = name or (f"{names.get(template_id, template_id)} (build)" if builds else template_id)
        owners[sandbox_id] = (as_text(team_id), name)
    return owners


def _add_to_ledgers(
    pieces: Sequence[tuple[str, Slice]], owners: Mapping[str, tuple[str, str]], kept_from: Mapping[Span, int]
) -> Additions:
    """Writes the sandboxes' rows, and returns what is to be added to the teams'."""
    histories = prices.histories({node for node, _ in pieces})
    by_sandbox, by_team = Additions(SandboxUsage, SANDBOX_COLUMNS), Additions(TeamUsage, TeamUsage.KEY)
    for node, piece in pieces:
        # The price of the sample's own time, however late it arrives.
        tariff, last_change = tariff_of(histories[node].at(piece.minute)), histories[node].last_change(piece.minute)
        # What a sandbox that nobody owns has used stays with the idle capacity.
        entries = [
            (name, *owners[name], sums) for name, sums in piece.sandboxes.items() if name in owners and any(sums)
        ]
        if piece.host:
            idle_us = piece.length_ms * 1000 - sum(sums.share_us for *_, sums in entries)
            entries.append(("", IDLE, "", Sums(share_us=idle_us)))
        spans = [span.value for span in SPANS if piece.minute >= kept_from[span]]
        buckets = [(span, row_start(span, piece.minute, last_change)) for span in spans]
        of_teams = defaultdict(list)
        for sandbox_id, team, template, sums in entries:
            of_teams[team].append(sums)
            for span, start in buckets:
                by_sandbox.add((span, start, team, tariff, node, sandbox_id, template), sums)
        for team, parts in of_teams.items():
            sums = Sums.total(parts)
            by_sandbox.add((Span.EVER.value, last_change, team, tariff, node, "", ""), sums)
            for span in spans:
                by_team.add((span, row_start(span, piece.minute), team, tariff), sums)
    by_sandbox.write()
    return by_team
