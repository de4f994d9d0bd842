"""The prices of the nodes and the store, and the providers' price lists."""

import datetime
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from django import forms
from django.http import HttpResponse
from django.utils import timezone

from aenv_common.api.errors import NotFound
from aenv_common.costs.history import START, History
from aenv_common.costs.prices import HostPrice, PriceList, StorePrice, parse_price_list
from aenv_common.costs.wire import to_wire
from sandboxes.console.forms import cost as cost_forms
from sandboxes.console.pages import FORM, Visit, page
from sandboxes.models import Node, Role
from sandboxes.models.usage import StoredPriceList
from sandboxes.teams import audit
from sandboxes.upkeep.heartbeats import access_node
from sandboxes.usage import prices
from sandboxes.usage.recording import pricing
from sandboxes.usage.scope import moment


@dataclass(frozen=True)
class Priced:
    """A node or the store."""

    owner: str
    # As the audit trail names it, and as a sentence does.
    target: str
    name: str
    kind: type[HostPrice | StorePrice]
    form: type[forms.Form]


def _standing(date: Any, in_force: Any) -> str:
    return "in force" if date == in_force else "upcoming" if date > in_force else "earlier"


def _rows(history: History[Any]) -> list[dict[str, Any]]:
    """Newest first."""
    in_force = history.date_at(prices.next_minute())
    return [
        {
            "since": prices.spell_since(since),
            "date": None if since == START else moment(since),
            "covers_past": since not in history.changes,
            "price": price,
            "standing": _standing(since, in_force),
        }
        for since, price in reversed(list(history.prices.items()))
    ]


@page(Role.VIEWER)
def listed(visit: Visit) -> HttpResponse:
    known = prices.histories()
    nodes = [(node, _rows(known[node.id])) for node in Node.objects.order_by("name")] if visit.is_operator else []
    in_force = prices.price_list_for(timezone.now().date()).date
    saved = set(StoredPriceList.objects.values_list("date", flat=True))
    lists = [
        (each, _standing(each.date, in_force), "" if each.date in saved else "This list comes with aenv.")
        for each in reversed(prices.price_lists())
    ]
    return visit.render("prices", nodes=nodes, store=_rows(known[prices.STORE]), lists=lists)


@page(Role.ADMIN, FORM, operator=True)
def price_node(visit: Visit, node_id: str) -> HttpResponse:
    node = access_node(node_id)
    return _change(visit, Priced(node.id, node.name, f"node {node.name}", HostPrice, cost_forms.NodePrice))


@page(Role.ADMIN, FORM, operator=True)
def price_store(visit: Visit) -> HttpResponse:
    name = "the object store"
    return _change(visit, Priced(prices.STORE, name, name, StorePrice, cost_forms.StorePrice))


def _change(visit: Visit, priced: Priced) -> HttpResponse:
    """Adds a price, unless the parameter `correct` or `remove` has the date of one."""
    history = prices.history_of(priced.owner)
    if visit.asked("remove"):
        return _remove(visit, priced, history, prices.parse_since(visit.asked("remove")))
    corrected = prices.parse_since(visit.asked("correct")) if visit.asked("correct") else None
    seen = _seen(visit, history)

    def act(asked: dict[str, Any]) -> HttpResponse:
        date, price = asked.pop("since", None), priced.kind(**asked)
        since = prices.next_minute(date.timestamp()) if date else corrected
        since = pricing.set_price(priced.owner, price, since, instead_of=corrected, seen=seen)
        told = f"{price}, {prices.from_when(since)}"
        audit.record(None, "price.set", priced.target, told)
        return visit.go("prices", notice=f"The price of {priced.name} is {told}.")

    def form(*arguments: Any, **options: Any) -> forms.Form:
        made = priced.form(*arguments, **options)
        if corrected == START or not history.prices:
            del made.fields["since"]
        elif corrected is None:
            made.fields["since"].help_text = "Empty means from now."
        return made

    if corrected is not None:
        title = f"Correct a price of {priced.name}"
        intro = (
            f"This changes what reports say for all of the time that the price {prices.from_when(corrected)} covers."
        )
        initial = asdict(prices.dated_price(history, corrected)) | {"since": moment(corrected)}
    elif history.prices:
        title, intro = f"New price of {priced.name}", "The time before it keeps the price that it had."
        initial = asdict(history.at(prices.next_minute()))  # type: ignore[arg-type]
    else:
        title, intro, initial = f"Price of {priced.name}", "This first price also covers the past.", {}
    return visit.form(
        form, act, template="price_form", initial=initial, seen=seen, title=title, intro=intro, submit="Save"
    )


def _remove(visit: Visit, priced: Priced, history: History[Any], since: int) -> HttpResponse:
    told = f"{prices.dated_price(history, since)}, {prices.from_when(since)}"

    def act(seen: str) -> HttpResponse:
        pricing.remove_price(priced.owner, since, seen=seen)
        audit.record(None, "price.delete", priced.target, told)
        return visit.go("prices", notice=f"Removed a price of {priced.name}: {told}.")

    other = history.without(since).at(since)
    then = f"Reports then charge {other} for that time." if other else "No price is then left."
    return _confirm(
        visit, act, history, title=f"Remove a price of {priced.name}", submit="Remove", intro=f"{told}. {then}"
    )


def _seen(visit: Visit, current: object) -> str:
    """What the prices were when the form was first shown."""
    return visit.request.POST.get("seen") or prices.digest(current)


def _confirm(visit: Visit, act: Callable[[str], HttpResponse], current: object, **context: Any) -> HttpResponse:
    seen = _seen(visit, current)
    return visit.confirm(partial(act, seen), template="price_form", seen=seen, danger=True, **context)


def _access_list(date: str) -> PriceList:
    try:
        return prices.price_list_of(datetime.date.fromisoformat(date))
    except ValueError:
        raise NotFound(f"There is no price list of {date[:40]!r}.") from None


@page(Role.ADMIN, FORM, operator=True)
def edit_list(visit: Visit, date: str) -> HttpResponse:
    found = _access_list(date)
    before, seen = to_wire(found), _seen(visit, found)

    def act(document: dict[str, Any]) -> HttpResponse:
        edited = parse_price_list(document)
        prices.save_price_list(edited, opened=found.date, seen=seen)
        audit.record(None, "price_list.save", str(edited.date))
        return visit.go("prices", notice=f"Saved the price list of {edited.date}.")

    kind = partial(cost_forms.PriceListForm, before["providers"])
    return visit.form(
        kind, act, template="price_list", initial=before, seen=seen, title="Edit price list", submit="Save"
    )


@page(Role.ADMIN, FORM, operator=True)
def delete_list(visit: Visit, date: str) -> HttpResponse:
    found = _access_list(date)

    def act(seen: str) -> HttpResponse:
        prices.delete_price_list(found.date, seen=seen)
        audit.record(None, "price_list.delete", str(found.date))
        return visit.go("prices", notice=f"Deleted the price list of {found.date}.")

    intro = "Reports go back to the list that was in force before it."
    return _confirm(visit, act, found, title=f"Delete the list of {found.date}", submit="Delete", intro=intro)
