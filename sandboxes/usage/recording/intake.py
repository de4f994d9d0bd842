"""Takes in each sample once. It does little, because nodes call it all the time: `rollup` does the rest."""

import msgspec
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from aenv_common.api.errors import BadRequest
from aenv_common.protocol.messages import USAGE_FORMAT, UsageReceipt, UsageSample
from sandboxes.db.lists import one_of
from sandboxes.models import Node, Sandbox
from sandboxes.models.usage import Sample, Stream
from sandboxes.states import State


def receive(node: Node, sample: UsageSample) -> UsageReceipt:
    if sample.format != USAGE_FORMAT:
        raise BadRequest(f"The sample is in format {sample.format}, and this aenv reads {USAGE_FORMAT}. Upgrade aenv.")
    elsewhere = Sandbox.objects.filter(id__in=one_of(sample.sandboxes)).exclude(node=node)
    # A node may report only sandboxes that are on it, or have been.
    never_here = set(elsewhere.exclude(events__node_id=node.id).values_list("id", flat=True))
    own = {sandbox_id: used for sandbox_id, used in sample.sandboxes.items() if sandbox_id not in never_here}
    counted = msgspec.structs.replace(sample, sandboxes=own)
    with transaction.atomic():
        stream, _ = Stream.objects.select_for_update().get_or_create(
            node=node, name=sample.stream, defaults={"heard_at": timezone.now()}
        )
        if not any(first <= sample.number <= last for first, last in stream.received):
            stream.received, stream.heard_at = _merged([*stream.received, [sample.number] * 2]), timezone.now()
            stream.save(update_fields=["received", "heard_at"])
            Sample.objects.create(node_id=node.id, body=msgspec.msgpack.encode(counted))
    # A node that was unreachable when a paused sandbox left it has not been told.
    paused = [sandbox_id for sandbox_id, used in sample.sandboxes.items() if used.paused_ms]
    left = Q(state=State.ENDED) | (~Q(node=node) & ~Q(state=State.RESUMING))
    gone = Sandbox.objects.filter(left, id__in=one_of(paused)).values_list("id", flat=True) if paused else ()
    return UsageReceipt(list(gone))


def _merged(ranges: list[list[int]]) -> list[list[int]]:
    merged: list[list[int]] = []
    for first, last in sorted(ranges):
        if merged and first == merged[-1][1] + 1:
            merged[-1][1] = last
        else:
            merged.append([first, last])
    return merged
