"""Adds samples to the minutes, hours and days that they fall in, and drops rows that have outlived their retention."""

import time
from collections.abc import Iterable, Mapping
from datetime import timedelta

import msgspec
from django.conf import settings
from django.db import transaction
from django.utils import timezone

from aenv_common.protocol.messages import UsageSample
from sandboxes.models import Sandbox
from sandboxes.models.usage import Books, HostUsage, NodePrice, Sample, SandboxUsage, Span, Stream, TeamUsage
from sandboxes.usage import latencies, store
from sandboxes.usage.ledger import IDLE, UNPRICED, Additions, Sums
from sandboxes.usage.recording import hosts
from sandboxes.usage.recording.slices import Slice, slices
from sandboxes.usage.scope import SPANS

# Together these bound how long one transaction keeps others from writing.
SAMPLES_AT_ONCE = 200
SANDBOXES_AT_ONCE = 5000
ROWS_DELETED_AT_ONCE = 5000


def roll_up() -> None:
    while Sample.objects.exists():
        with transaction.atomic():
            _roll_up_some(Books.locked())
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


def _roll_up_some(books: Books) -> None:
    taken, pieces, sandbox_ids, size = [], [], set[str](), 0
    for row in Sample.objects.order_by("id")[:SAMPLES_AT_ONCE]:
        sample = msgspec.msgpack.decode(row.body, type=UsageSample)
        taken.append(row.id)
        pieces += [(row.node_id, piece) for piece in slices(sample)]
        sandbox_ids.update(sample.sandboxes)
        if (size := size + len(sample.sandboxes)) >= SANDBOXES_AT_ONCE:
            break
    kept_from = {span: books.kept_from.get(str(span), 0) for span in SPANS}
    _add_to_ledgers(pieces, _owners(sandbox_ids), kept_from)
    # Once a minute is gone there is nothing to correct its ratios with, so a sample as late as that leaves a gap.
    hosts.add_slices([(node, piece) for node, piece in pieces if piece.host and piece.minute >= kept_from[Span.MINUTE]])
    Sample.objects.filter(id__in=taken).delete()


def _owners(sandbox_ids: Iterable[str]) -> dict[str, tuple[str, str]]:
    rows = Sandbox.objects.filter(id__in=sandbox_ids).values_list("id", "team_id", "template_name", "template_id")
    return {sandbox_id: (str(team_id), name or template_id) for sandbox_id, team_id, name, template_id in rows}


def _add_to_ledgers(
    pieces: Iterable[tuple[str, Slice]], owners: Mapping[str, tuple[str, str]], kept_from: Mapping[Span, int]
) -> None:
    tariffs = dict(NodePrice.objects.values_list("node_id", "tariff"))
    by_sandbox = Additions(SandboxUsage, ("span", "start", "team_id", "tariff", "node_id", "sandbox_id", "template"))
    by_team = Additions(TeamUsage, TeamUsage.KEY)
    for node, piece in pieces:
        tariff = tariffs.get(node, UNPRICED)
        # What a sandbox that nobody owns has used stays with the idle capacity.
        entries = [
            (name, *owners[name], sums) for name, sums in piece.sandboxes.items() if name in owners and any(sums)
        ]
        if piece.host:
            idle_us = piece.length_ms * 1000 - sum(sums.share_us for *_, sums in entries)
            entries.append(("", IDLE, "", Sums(share_us=idle_us)))
        buckets = [
            (span.value, piece.minute - piece.minute % span) for span in SPANS if piece.minute >= kept_from[span]
        ]
        for sandbox_id, team, template, sums in entries:
            by_sandbox.add((Span.EVER.value, 0, team, tariff, node, "", ""), sums)
            for span, start in buckets:
                by_sandbox.add((span, start, team, tariff, node, sandbox_id, template), sums)
                by_team.add((span, start, team, tariff), sums)
    by_sandbox.write()
    by_team.write()
