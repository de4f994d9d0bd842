"""The nodes' prices, and the providers' price lists."""

import datetime
import hashlib

from django.db import transaction

from aenv_common.api.errors import BadRequest, NotFound
from aenv_common.costs.prices import HostPrice, PriceList, bundled, parse_price_list
from aenv_common.costs.wire import to_wire
from sandboxes.models import Node
from sandboxes.models.usage import Books, NodePrice, SandboxUsage, Span, StoredPriceList, TeamUsage
from sandboxes.usage.ledger import UNPRICED, Additions, Sums, price_of, sums_by, tariff_of
from sandboxes.usage.recording import totals


def version() -> str:
    """Changes whenever a price does, so that whoever keeps a report's figures can tell that they are stale."""
    nodes = list(NodePrice.objects.order_by("node_id").values_list("node_id", "tariff"))
    stated = (nodes, Books.current().store_price, price_lists())
    return hashlib.sha256(repr(stated).encode()).hexdigest()[:16]


def node_prices() -> dict[str, HostPrice]:
    return {node_id: price_of(tariff) for node_id, tariff in NodePrice.objects.values_list("node_id", "tariff")}


def set_node_price(node: Node, price: HostPrice | None) -> None:
    """The price holds for the node's past too, so that it can be given late, or corrected."""
    tariff = tariff_of(price)
    with transaction.atomic():
        Books.locked()
        # They have the old price.
        totals.add_up()
        NodePrice.objects.filter(node=node).delete()
        if tariff != UNPRICED:
            NodePrice.objects.create(node=node, tariff=tariff)
        stale = SandboxUsage.objects.filter(node_id=node.id).exclude(tariff=tariff)
        moves, vacated = Additions(TeamUsage, TeamUsage.KEY), set()
        for (span, start, team, old), sums in sums_by(stale.exclude(span=Span.EVER), *TeamUsage.KEY).items():
            moves.add((span, start, team, old), Sums(*(-amount for amount in sums)))
            moves.add((span, start, team, tariff), sums)
            vacated.add(old)
        moves.write()
        TeamUsage.objects.filter(tariff__in=vacated, **Sums()._asdict()).delete()
        stale.update(tariff=tariff)


def price_lists() -> list[PriceList]:
    """Oldest first. One that an operator has saved replaces the bundled one of the same date."""
    stored = [parse_price_list(row.document) for row in StoredPriceList.objects.all()]
    return sorted({each.date: each for each in (bundled(), *stored)}.values(), key=lambda each: each.date)


def price_list_for(day: datetime.date) -> PriceList:
    """The one in force on that day, or the oldest if none was yet."""
    lists = price_lists()
    return next((each for each in reversed(lists) if each.date <= day), lists[0])


def price_list_of(date: datetime.date) -> PriceList:
    if (found := price_list_for(date)).date != date:
        raise NotFound(f"There is no price list of {date}. GET /prices/lists shows those that there are.")
    return found


def save_price_list(prices: PriceList) -> None:
    StoredPriceList.objects.update_or_create(date=prices.date, defaults={"document": to_wire(prices)})


def delete_price_list(date: datetime.date) -> None:
    price_list_of(date)
    if not StoredPriceList.objects.filter(date=date).delete()[0]:
        raise BadRequest(f"The price list of {date} comes with aenv. Save one of the same date or a later one instead.")
