"""The prices of the nodes and the store, and the providers' price lists."""

import datetime
from dataclasses import asdict
from functools import partial
from typing import Any

from django.http import HttpResponse

from aenv_common.api.errors import NotFound
from aenv_common.costs.prices import HostPrice, PriceList, StorePrice, parse_price_list
from aenv_common.costs.wire import to_wire
from sandboxes.console.forms import cost as cost_forms
from sandboxes.console.pages import FORM, Visit, page
from sandboxes.models import Node, Role
from sandboxes.teams import audit
from sandboxes.upkeep.heartbeats import access_node
from sandboxes.usage import prices, store


@page(Role.VIEWER)
def listed(visit: Visit) -> HttpResponse:
    priced = prices.node_prices()
    nodes = [(node, priced.get(node.id)) for node in Node.objects.order_by("name")] if visit.is_operator else []
    return visit.render("prices", nodes=nodes, store=store.price(), lists=prices.price_lists()[::-1])


@page(Role.ADMIN, FORM, operator=True)
def price_node(visit: Visit, node_id: str) -> HttpResponse:
    node = access_node(node_id)

    def act(asked: dict[str, Any]) -> HttpResponse:
        price = None if asked["amount"] is None else HostPrice(**asked)
        prices.set_node_price(node, price)
        told = f"{price.amount} {price.currency} for {price.hours} h" if price else "no price"
        audit.record(None, "price.set", node.name, told)
        return visit.go("prices", notice=f"Node {node.name} now has {'a price of ' * bool(price)}{told}.")

    before = prices.node_prices().get(node.id)
    return visit.form(
        cost_forms.NodePrice, act, initial=before and asdict(before), title=f"Price of node {node.name}", submit="Save"
    )


@page(Role.ADMIN, FORM, operator=True)
def price_store(visit: Visit) -> HttpResponse:
    def act(asked: dict[str, Any]) -> HttpResponse:
        price = None if asked["gib_month"] is None else StorePrice(**asked)
        store.set_price(price)
        audit.record(None, "price.set", "the object store", str(price or "no price"))
        return visit.go("prices", notice=f"The store now costs {price}." if price else "The store now has no price.")

    before = store.price()
    return visit.form(
        cost_forms.StorePrice, act, initial=before and asdict(before), title="Prices of the object store", submit="Save"
    )


def _access_list(date: str) -> PriceList:
    try:
        return prices.price_list_of(datetime.date.fromisoformat(date))
    except ValueError:
        raise NotFound(f"There is no price list of {date[:40]!r}.") from None


@page(Role.ADMIN, FORM, operator=True)
def edit_list(visit: Visit, date: str) -> HttpResponse:
    def act(document: dict[str, Any]) -> HttpResponse:
        edited = parse_price_list(document)
        prices.save_price_list(edited)
        audit.record(None, "price_list.save", str(edited.date))
        return visit.go("prices", notice=f"Saved the price list of {edited.date}.")

    before = to_wire(_access_list(date))
    kind = partial(cost_forms.PriceListForm, before["providers"])
    return visit.form(kind, act, template="price_list", initial=before, title="Edit price list", submit="Save")


@page(Role.ADMIN, FORM, operator=True)
def delete_list(visit: Visit, date: str) -> HttpResponse:
    found = _access_list(date)

    def act() -> HttpResponse:
        prices.delete_price_list(found.date)
        audit.record(None, "price_list.delete", str(found.date))
        return visit.go("prices", notice=f"Deleted the price list of {found.date}.")

    intro = "Reports go back to the list that was in force before it."
    return visit.confirm(act, title=f"Delete the list of {found.date}", submit="Delete", intro=intro, danger=True)
