"""Reports, plans and prices. An operator's key sees the cluster, and any other key its own team."""

import datetime
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from django.http import HttpResponse
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from rest_framework.request import Request
from rest_framework.response import Response

from aenv_common.api.errors import BadRequest, NotFound
from aenv_common.api.spreadsheets import Row, csv_response
from aenv_common.api.views import ApiView, route
from aenv_common.costs.history import History
from aenv_common.costs.planner import Plan
from aenv_common.costs.prices import HostPrice, PriceList, StorePrice, parse_price_list
from aenv_common.costs.wire import to_wire
from aenv_common.protocol.messages import UsageSample
from sandboxes.api.views.nodes import NodeView
from sandboxes.models import Node, Team
from sandboxes.teams import audit
from sandboxes.usage import planning, prices, tables
from sandboxes.usage.api import requests
from sandboxes.usage.api.schema import json_or_csv, shape_of
from sandboxes.usage.density import Density, density
from sandboxes.usage.metrics import ClusterCollector
from sandboxes.usage.recording import intake, pricing
from sandboxes.usage.reports import Report, report
from sandboxes.usage.scope import Scope

IF_MATCH = OpenApiParameter(
    "If-Match", str, OpenApiParameter.HEADER, description="The list's ETag. If it has changed since, the answer is 412."
)


@dataclass(frozen=True)
class DatedNodePrice:
    # A time, or "start".
    since: str
    price: HostPrice
    in_force: bool


@dataclass(frozen=True)
class DatedStorePrice:
    since: str
    price: StorePrice
    in_force: bool


@dataclass(frozen=True)
class PricedNode:
    node_id: str
    name: str
    # The one in force.
    price: HostPrice | None
    history: tuple[DatedNodePrice, ...]


@dataclass(frozen=True)
class PricedStore:
    price: StorePrice | None
    history: tuple[DatedStorePrice, ...]


class UsageView(ApiView):
    tag = "usage"

    def scope(self, query: dict[str, Any]) -> Scope:
        team = None if self.key.operator else self.team
        if query.get("team") in (self.team.name, str(self.team.pk)):
            team = self.team
        elif "team" in query:
            self.require_operator("Another team's usage")
            team = _named(Team, query["team"])
        node = None
        if "node" in query:
            self.require_operator("A node's usage")
            node = _named(Node, query["node"])
        metadata = query.get("metadata", {})
        return Scope.between(query.get("start"), query.get("end"), node=node, team=team, metadata=metadata)


class PriceView(UsageView):
    def set_price(self, owner: str, name: str, kind: type[HostPrice | StorePrice]) -> None:
        since, price = self.body.pop("since", None), kind(**self.body)
        since = pricing.set_price(owner, price, since)
        audit.record(None, "price.set", name, f"{price}, {prices.from_when(since)}")

    def remove_price(self, owner: str, name: str) -> None:
        since = self.query.get("since")
        pricing.remove_price(owner, since)
        audit.record(None, "price.delete", name, "" if since is None else prices.from_when(since))


class Samples(NodeView):
    def post(self, request: Request) -> HttpResponse:
        return self.reply(intake.receive(self.node, self.read(UsageSample)))


class CostReport(UsageView):
    @route("getUsageReport", json_or_csv(Report), query=requests.ReportQuery)
    def get(self) -> HttpResponse:
        """What the hosts cost, split into groups and idle capacity, beside each provider's bill."""
        query = self.query
        if query["groupBy"] == "node":
            self.require_operator("A split by node")
        made = report(self.scope(query), query["groupBy"], query.get("currency"), query["limit"], _price_list(query))
        return _respond(made, query, "split", tables.report_table)


class DensityReport(UsageView):
    @route("getDensity", json_or_csv(Density), query=requests.DensityQuery)
    def get(self) -> HttpResponse:
        """Allocated and used CPU and memory over time, and their ratios."""
        made = density(self.scope(self.query))
        return _respond(made, self.query, "points", tables.density_table)


class Planner(UsageView):
    @route("getPlan", json_or_csv(Plan), query=requests.PlanQuery)
    def get(self) -> HttpResponse:
        """The hosts that some work needs. Ratios that are left out are measured over `start`, `end` and `node`."""
        query = self.query
        source: dict[str, Any] = {name: query.pop(name) for name in ("start", "end", "node") if name in query}
        if source and {"cpu_ratio", "memory_ratio", "mean_cpu_ratio"} <= query.keys():
            raise BadRequest(f"{', '.join(source)}: nothing is measured when all three ratios are given.")
        inputs = {name: value for name, value in query.items() if name not in ("format", "prices")}
        measured = self.scope(source) if self.key.operator else None
        made = planning.plan(**inputs, measured=measured, prices=_price_list(query))
        return _respond(made, query, "plan", lambda _, plan: tables.provider_rows(plan))


class NodePrices(UsageView):
    @route("listNodePrices", {200: shape_of(PricedNode)(many=True)}, operator=True)
    def get(self) -> Response:
        known = prices.histories()
        return Response(to_wire([_priced_node(node, known[node.id]) for node in Node.objects.order_by("name")]))


class OneNodePrice(PriceView):
    @route("setNodePrice", {200: shape_of(PricedNode)}, body=requests.NewNodePrice, operator=True)
    def put(self, node: str) -> Response:
        """`node` is a name or an ID. A price with the same `since` is replaced, which is how to correct one."""
        found = _named(Node, node)
        self.set_price(found.id, found.name, HostPrice)
        return Response(to_wire(_priced_node(found, prices.history_of(found.id))))

    @route("deleteNodePrice", {204: None}, query=requests.PriceQuery, operator=True)
    def delete(self, node: str) -> None:
        found = _named(Node, node)
        self.remove_price(found.id, found.name)


class StorePrices(PriceView):
    @route("getStorePrice", {200: shape_of(PricedStore)}, operator=True)
    def get(self) -> Response:
        return Response(to_wire(_priced_store()))

    @route("setStorePrice", {200: shape_of(PricedStore)}, body=requests.NewStorePrice, operator=True)
    def put(self) -> Response:
        """What the object store charges. A price with the same `since` is replaced, which is how to correct one."""
        self.set_price(prices.STORE, "the object store", StorePrice)
        return Response(to_wire(_priced_store()))

    @route("deleteStorePrice", {204: None}, query=requests.PriceQuery, operator=True)
    def delete(self) -> None:
        self.remove_price(prices.STORE, "the object store")


class PriceLists(UsageView):
    @route("listPriceLists", {200: shape_of(PriceList)(many=True)})
    def get(self) -> Response:
        """Oldest first."""
        return Response(to_wire(prices.price_lists()))


class CurrentPriceList(UsageView):
    @route("getCurrentPriceList", {200: shape_of(PriceList)})
    def get(self) -> Response:
        """The one in force today."""
        return _tagged(prices.price_list_for(timezone.now().date()))


class OnePriceList(UsageView):
    @route("getPriceList", {200: shape_of(PriceList)})
    def get(self, date: str) -> Response:
        return _tagged(prices.price_list_of(_day(date)))

    @route("savePriceList", {200: shape_of(PriceList)}, body=shape_of(PriceList), headers=[IF_MATCH], operator=True)
    def put(self, date: str) -> Response:
        """The body may leave out `date` and `format`."""
        saved = parse_price_list({"date": _day(date).isoformat(), **self.body})
        if saved.date != _day(date):
            raise BadRequest(f"The list is dated {saved.date}, but the path says {date}. Make them agree.")
        prices.save_price_list(saved, seen=_seen(self.request))
        audit.record(None, "price_list.save", str(saved.date))
        return _tagged(prices.price_list_of(saved.date))

    @route("deletePriceList", {204: None}, headers=[IF_MATCH], operator=True)
    def delete(self, date: str) -> None:
        prices.delete_price_list(_day(date), seen=_seen(self.request))
        audit.record(None, "price_list.delete", date)


class Prometheus(UsageView):
    @route("getPrometheusMetrics", {(200, "text/plain"): OpenApiTypes.STR}, operator=True)
    def get(self) -> HttpResponse:
        return HttpResponse(generate_latest(ClusterCollector()), content_type=CONTENT_TYPE_PLAIN_0_0_4)


def _respond(
    result: object, query: dict[str, Any], default: str, rows: Callable[[str, Any], Iterable[Row]]
) -> HttpResponse:
    """`rows` makes the result's CSV table of a name, which is `default` unless the query gives one."""
    if query["format"] == "json":
        return Response(to_wire(result))
    table = query.get("table", default)
    return csv_response(f"aenv-{table}", rows(table, result))


def _dated(kind: type, history: History[Any]) -> tuple[Any, tuple[Any, ...]]:
    """The price in force, and all of them."""
    now = prices.next_minute()
    current = history.date_at(now)
    dated = (kind(prices.spell_since(since), price, since == current) for since, price in history.prices.items())
    return history.at(now), tuple(dated)


def _priced_node(node: Node, history: History[HostPrice]) -> PricedNode:
    return PricedNode(node.id, node.name, *_dated(DatedNodePrice, history))


def _priced_store() -> PricedStore:
    return PricedStore(*_dated(DatedStorePrice, prices.history_of(prices.STORE)))


def _tagged(found: PriceList) -> Response:
    return Response(to_wire(found), headers={"ETag": f'"{prices.digest(found)}"'})


def _seen(request: Request) -> str:
    return request.headers.get("If-Match", "").removeprefix("W/").strip('"*')


def _named(model: type[Node | Team], reference: str) -> Any:
    for row in model.objects.all():
        if reference in (row.name, str(row.pk)):
            return row
    raise NotFound(f"No {model._meta.verbose_name} has the name or ID {reference[:255]!r}.")


def _price_list(query: dict[str, Any]) -> PriceList | None:
    return prices.price_list_of(query["prices"]) if "prices" in query else None


def _day(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise BadRequest(f"{text[:30]!r} is not a day, such as 2026-07-26.") from None
