"""Nodes, and what they cost."""

import re
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any

import typer

from aenv.commands.options import Filter, Output, connect, list_by_default, named, pairs
from aenv.display import costs, text
from aenv.display.output import Columns, show, show_json, wants_json
from aenv.errors import CommandError
from aenv_common.costs.money import LARGEST, PLACES

app = typer.Typer()
nodes = typer.Typer(help="List, drain, revoke and price the nodes. For operators.")
PANEL = "Cluster and cost"
UNITS_S = {"m": 60, "h": 3600, "d": 86400}
GROUPINGS = ("team", "template", "node")


class Currency(StrEnum):
    CNY = "CNY"
    USD = "USD"


class CsvTable(StrEnum):
    SPLIT = "split"
    PROVIDERS = "providers"
    STORE = "store"


TIMES = "30m, 24h or 7d ago, or a date or time, which is local unless it ends in Z or an offset."
Start = Annotated[str | None, typer.Option("--start", "--since", help=f"{TIMES} By default, 30 days before the end.")]
End = Annotated[str | None, typer.Option("--end", "--until", help="The same. By default, now.")]
Since = Annotated[
    str | None,
    typer.Option(
        help=f"When it takes effect: `start`, {TIMES} The date of an earlier price corrects that one."
        " By default a first price covers the past, and any other holds from now."
    ),
]


def _state_of(node: dict[str, Any]) -> str:
    if not node["live"]:
        return f"{node['state']}, last heard {text.ago(node['heardAt'])}"
    remaining = node["remaining"]
    state = "live" if remaining is None else f"draining, {remaining} to go" if remaining else "drained"
    return f"{state}, in trouble" if node.get("troubles") else state


NODE_COLUMNS: Columns = {
    "NAME": "name",
    "STATE": _state_of,
    "RUNTIME": "runtime",
    "SANDBOXES": lambda row: f"{row['sandboxCount']} of {row['maxSandboxes']}",
    "CPU": "cpuCount",
    "MEMORY FREE": lambda row: f"{text.size(row['memoryAvailableMB'] << 20)} of {text.size(row['memoryMB'] << 20)}",
    "PRICE": lambda row: costs.host_price(row["price"]),
}


def _decimal(typed: str) -> Decimal:
    if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{0,12})?|\.[0-9]{1,12}", typed):
        raise typer.BadParameter(f"{typed!r} is not a plain number, such as 15270.53.")
    number = Decimal(typed)
    if number >= LARGEST or number != round(number, PLACES):
        raise typer.BadParameter(f"It must be below {LARGEST:,}, with at most {PLACES} decimal places.")
    return Decimal(f"{number.normalize():f}")


def _number(help: str) -> Any:
    return typer.Option(parser=_decimal, metavar="NUMBER", help=help)


def _moment(flag: str, typed: str | None) -> str | None:
    """A time without a zone is local."""
    if typed is None:
        return None
    try:
        if span := re.fullmatch(r"([0-9]{1,4})([mhd])", typed):
            return (datetime.now(UTC) - timedelta(seconds=int(span[1]) * UNITS_S[span[2]])).isoformat()
        return datetime.fromisoformat(typed).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        raise CommandError(f"{flag} takes 30m, 24h, 7d or a time such as 2026-07-01T09:00, not {typed!r}.") from None


def _since(typed: str | None) -> str | None:
    return typed if typed == "start" else _moment("--since", typed)


def _period(start: str | None, end: str | None) -> dict[str, str | None]:
    return {"start": _moment("--start or --since", start), "end": _moment("--end or --until", end)}


def _node_path(node: str) -> str:
    from aenv.client.api import segment

    return f"/prices/nodes/{segment(node)}"


@named(nodes, "list", "ls")
def list_nodes(output: Output = None) -> None:
    """List the nodes."""
    api = connect()
    rows = api.get("/nodes")
    prices = {row["nodeID"]: row["price"] for row in api.get("/prices/nodes")}
    show([row | {"price": prices.get(row["nodeID"])} for row in rows], NODE_COLUMNS, output)
    for row in rows:
        for trouble in row.get("troubles", ()):
            text.note(f"{row['name']}: {trouble}")


list_by_default(nodes, list_nodes)


@nodes.command("price")
def set_price(
    node: Annotated[str, typer.Argument(help="A name or an ID.")],
    amount: Annotated[Decimal, typer.Argument(parser=_decimal, help="For 720 hours.")],
    currency: Annotated[Currency, typer.Option(case_sensitive=False)],
    since: Since = None,
) -> None:
    """Say what a node costs, for `aenv report`."""
    priced = connect().call("PUT", _node_path(node), amount=f"{amount:f}", currency=currency.value, since=_since(since))
    for line in costs.history_lines(priced["name"], priced["history"]):
        text.note(line)


@app.command()
def store_price(
    gib_month: Annotated[Decimal, typer.Argument(parser=_decimal, help="For keeping a GiB for 720 hours.")],
    currency: Annotated[Currency, typer.Option(case_sensitive=False)],
    reads: Annotated[Decimal | None, _number("For 1,000 GET or HEAD requests. By default, 0.")] = None,
    writes: Annotated[Decimal | None, _number("For 1,000 PUT or LIST requests. By default, 0.")] = None,
    gib_read: Annotated[Decimal | None, _number("For a GiB of traffic out of the store. By default, 0.")] = None,
    since: Since = None,
) -> None:
    """Say what the object store costs, for `aenv report`. For operators."""
    given = {"gibMonth": gib_month, "thousandReads": reads, "thousandWrites": writes, "gibRead": gib_read}
    amounts = {name: f"{amount or 0:f}" for name, amount in given.items()}
    priced = connect().call("PUT", "/prices/store", currency=currency.value, since=_since(since), **amounts)
    for line in costs.history_lines("The object store", priced["history"]):
        text.note(line)


@app.command("prices")
def list_prices(output: Output = None) -> None:
    """List the dated prices of the nodes and the object store, and the providers' prices in force. For operators."""
    api = connect()
    known = {"nodes": api.get("/prices/nodes"), "store": api.get("/prices/store")}
    known["providers"] = api.get("/prices/lists/current")
    if wants_json(output):
        show_json(known)
    else:
        costs.show_prices(known["nodes"], known["store"], known["providers"])


@app.command()
def remove_price(
    since: Annotated[str, typer.Option(help="The price's date, as `aenv prices` shows it.")],
    node: Annotated[str | None, typer.Argument(help="A name or an ID.")] = None,
    store: Annotated[bool, typer.Option("--store", help="Of the object store.")] = False,
) -> None:
    """Remove one dated price, so that the one before it holds on. For operators."""
    if store == (node is not None):
        raise CommandError("Name either a node or --store.")
    connect().send("DELETE", "/prices/store" if node is None else _node_path(node), query={"since": _since(since)})
    text.note("Removed the price. `aenv prices` lists those that are left.")


@app.command()
def report(
    start: Start = None,
    end: End = None,
    by: Annotated[str, typer.Option(help="team, template, node, or a metadata key such as run.")] = "team",
    metadata: Filter = None,
    team: Annotated[str | None, typer.Option(help="Only this team.")] = None,
    node: Annotated[str | None, typer.Option(help="Only this node.")] = None,
    currency: Annotated[Currency | None, typer.Option(case_sensitive=False)] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, help="How many groups.")] = 20,
    csv: Annotated[CsvTable | None, typer.Option(help="Print this table as CSV, with the period in each row.")] = None,
    output: Output = None,
) -> None:
    """Show how densely sandboxes ran, what they cost, and what providers would have billed."""
    from aenv.client.api import metadata_filter

    if csv and output:
        raise CommandError("Give either --csv or --output.")
    scope = _period(start, end) | {"team": team, "node": node}
    scope["metadata"] = metadata_filter(pairs("--metadata", metadata))
    group_by = by if by in GROUPINGS or by.startswith("metadata.") else f"metadata.{by}"
    api = connect()
    query = {"groupBy": group_by, "currency": currency, "limit": limit, **scope}
    if csv:
        sys.stdout.buffer.write(api.send("GET", "/usage/report", query=query | {"format": "csv", "table": csv}).content)
        return
    made = api.get("/usage/report", **query)
    scope |= {"start": made["start"], "end": made["end"]}
    made["ratios"] = made["ratios"] or api.get("/usage/density", **scope)["ratios"]
    if wants_json(output):
        show_json(made)
    else:
        costs.show_report(made)


@app.command()
def plan(
    count: Annotated[int, typer.Option(min=1, help="Sandboxes at once.")],
    cpu: Annotated[Decimal, _number("vCPUs of each.")],
    memory_gib: Annotated[Decimal, _number("Memory of each.")],
    hours: Annotated[Decimal, _number("How long they run.")],
    host_cpu: Annotated[Decimal, _number("A host's CPUs.")],
    host_memory_gib: Annotated[Decimal, _number("A host's memory.")],
    host_price: Annotated[Decimal, _number("A host's price for 720 hours.")],
    currency: Annotated[Currency, typer.Option(case_sensitive=False)],
    cpu_ratio: Annotated[Decimal | None, _number("Allocated over used CPU, at the busiest moment.")] = None,
    memory_ratio: Annotated[Decimal | None, _number("The same for memory.")] = None,
    mean_cpu_ratio: Annotated[Decimal | None, _number("Allocated over used CPU, on average.")] = None,
    start: Start = None,
    end: End = None,
    node: Annotated[str | None, typer.Option(help="Measure only this node.")] = None,
    output: Output = None,
) -> None:
    """Compare the cost of some work on your hosts and at providers. With all three ratios it needs no server.

    A ratio that you leave out is measured in the busy times from --start to --end.
    """
    from aenv_common.costs import planner, prices
    from aenv_common.costs.money import Invalid
    from aenv_common.costs.wire import to_wire

    if cpu_ratio is None or memory_ratio is None or mean_cpu_ratio is None:
        work = {"count": count, "cpu": cpu, "memoryGiB": memory_gib, "hours": hours, "currency": currency.value}
        host = {"hostCpu": host_cpu, "hostMemoryGiB": host_memory_gib, "hostPrice": host_price}
        ratios = {"cpuRatio": cpu_ratio, "memoryRatio": memory_ratio, "meanCpuRatio": mean_cpu_ratio}
        made = connect().get("/usage/plan", **work, **host, **ratios, **_period(start, end), node=node)
    elif start or end or node:
        raise CommandError("Nothing is measured when all three ratios are given. Leave out --start, --end and --node.")
    else:
        try:
            workload = planner.Workload(count, cpu, memory_gib, hours, cpu_ratio, memory_ratio, mean_cpu_ratio)
            machine = planner.Host(host_cpu, host_memory_gib, prices.HostPrice(host_price, currency.value))
            made = to_wire(planner.plan(workload, machine, prices.bundled()))
        except Invalid as error:
            raise CommandError(str(error)) from None
    if wants_json(output):
        show_json(made)
    else:
        costs.show_plan(made)
