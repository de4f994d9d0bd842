"""Reports, plans and prices. An operator's key sees the cluster, and any other key its own team."""

import datetime
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from django.http import HttpResponse
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from rest_framework.request import Request
from rest_framework.response import Response

from aenv_common.api.errors import BadRequest, NotFound
from aenv_common.api.spreadsheets import csv_response
from aenv_common.api.views import ApiView, route
from aenv_common.costs.planner import Plan
from aenv_common.costs.prices import HostPrice, PriceList, StorePrice, parse_price_list
from aenv_common.costs.wire import to_wire
from aenv_common.protocol.messages import UsageSample
from sandboxes.api.views.nodes import NodeView
from sandboxes.models import Node, Team
from sandboxes.teams import audit
from sandboxes.usage import planning, prices, store, tables
from sandboxes.usage.api import requests
from sandboxes.usage.api.schema import json_or_csv, shape_of
from sandboxes.usage.density import Density, density
from sandboxes.usage.metrics import ClusterCollector
from sandboxes.usage.recording import intake
from sandboxes.usage.reports import Report, report
from sandboxes.usage.scope import DEFAULT_PERIOD, EARLIEST, Scope


@dataclass(frozen=True)
class PricedNode:
    node_id: str
    name: str
    price: HostPrice | None


@dataclass(frozen=True)
class PricedStore:
    price: StorePrice | None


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
        end = query.get("end") or timezone.now()
        start = query.get("start") or max(end, EARLIEST) - DEFAULT_PERIOD
        return Scope(start, end, node, team, query.get("metadata", {}))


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
        return _respond(made, query, split=tables.split_rows, providers=tables.provider_rows, store=tables.store_rows)


class DensityReport(UsageView):
    @route("getDensity", json_or_csv(Density), query=requests.DensityQuery)
    def get(self) -> HttpResponse:
        """Allocated and used CPU and memory over time, and their ratios."""
        made = density(self.scope(self.query))
        return _respond(made, self.query, points=tables.point_rows, ratios=lambda _: tables.ratio_rows(made.ratios))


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
        return _respond(made, query, plan=tables.provider_rows)


class NodePrices(UsageView):
    @route("listNodePrices", {200: shape_of(PricedNode)(many=True)}, operator=True)
    def get(self) -> Response:
        known = prices.node_prices()
        nodes = Node.objects.order_by("name").values_list("id", "name")
        return Response(to_wire([PricedNode(node_id, name, known.get(node_id)) for node_id, name in nodes]))


class OneNodePrice(UsageView):
    @route("setNodePrice", {200: shape_of(PricedNode)}, body=requests.NewNodePrice, operator=True)
    def put(self, node: str) -> Response:
        """`node` is a name or an ID. The price holds for the node's past too."""
        found = _named(Node, node)
        price = HostPrice(**self.body)
        prices.set_node_price(found, price)
        audit.record(None, "price.set", found.name, f"{price.amount:f} {price.currency} for {price.hours:f} hours")
        return Response(to_wire(PricedNode(found.id, found.name, prices.node_prices().get(found.id))))

    @route("deleteNodePrice", {204: None}, operator=True)
    def delete(self, node: str) -> None:
        found = _named(Node, node)
        prices.set_node_price(found, None)
        audit.record(None, "price.delete", found.name)


class StorePrices(UsageView):
    @route("getStorePrice", {200: shape_of(PricedStore)}, operator=True)
    def get(self) -> Response:
        return Response(to_wire(PricedStore(store.price())))

    @route("setStorePrice", {200: shape_of(PricedStore)}, body=requests.NewStorePrice, operator=True)
    def put(self) -> Response:
        """What the object store charges. The price holds for the past too."""
        price = StorePrice(**self.body)
        store.set_price(price)
        audit.record(None, "price.set", "the object store", str(price))
        return Response(to_wire(PricedStore(price)))

    @route("deleteStorePrice", {204: None}, operator=True)
    def delete(self) -> None:
        store.set_price(None)
        audit.record(None, "price.delete", "the object store")


class PriceLists(UsageView):
    @route("listPriceLists", {200: shape_of(PriceList)(many=True)})
    def get(self) -> Response:
        """Oldest first."""
        return Response(to_wire(prices.price_lists()))


class OnePriceList(UsageView):
    @route("getPriceList", {200: shape_of(PriceList)})
    def get(self, date: str) -> Response:
        return Response(to_wire(prices.price_list_of(_day(date))))

    @route("savePriceList", {200: shape_of(PriceList)}, body=shape_of(PriceList), operator=True)
    def put(self, date: str) -> Response:
        """The body may leave out `date` and `format`."""
        saved = parse_price_list({"date": _day(date).isoformat(), **self.body})
        if saved.date != _day(date):
            raise BadRequest(f"The list is dated {saved.date}, but the path says {date}. Make them agree.")
        prices.save_price_list(saved)
        audit.record(None, "price_list.save", str(saved.date))
        return Response(to_wire(saved))

    @route("deletePriceList", {204: None}, operator=True)
    def delete(self, date: str) -> None:
        prices.delete_price_list(_day(date))
        audit.record(None, "price_list.delete", date)


class Prometheus(UsageView):
    @route("getPrometheusMetrics", {(200, "text/plain"): OpenApiTypes.STR}, operator=True)
    def get(self) -> HttpResponse:
        return HttpResponse(generate_latest(ClusterCollector()), content_type=CONTENT_TYPE_PLAIN_0_0_4)


def _respond(result: object, query: dict[str, Any], **rows: Callable[[Any], Iterable[tables.Row]]) -> HttpResponse:
    """`rows` makes each of the result's CSV tables, the default one first."""
    if query["format"] == "json":
        return Response(to_wire(result))
    table = query.get("table", next(iter(rows)))
    return csv_response(f"aenv-{table}", rows[table](result))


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
