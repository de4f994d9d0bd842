"""Nodes, and what they cost."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any

import typer

from aenv.commands.options import Filter, Output, connect, list_by_default, named, pairs
from aenv.display import costs, text
from aenv.display.output import Columns, show, show_json, wants_json
from aenv.errors import CommandError

app = typer.Typer()
nodes = typer.Typer(help="List, drain, revoke and price the nodes. For operators.")
PANEL = "Cluster and cost"
UNITS_S = {"m": 60, "h": 3600, "d": 86400}
GROUPINGS = ("team", "template", "node")


class Currency(StrEnum):
    CNY = "CNY"
    USD = "USD"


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
    return Decimal(typed)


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
) -> None:
    """Say what a node costs, for `aenv report`."""
    from aenv.client.api import segment

    priced = connect().call("PUT", f"/prices/nodes/{segment(node)}", amount=str(amount), currency=currency.value)
    text.note(f"{priced['name']} costs {costs.host_price(priced['price'])}")


@app.command()
def store_price(
    gib_month: Annotated[Decimal, typer.Argument(parser=_decimal, help="For keeping a GiB for 720 hours.")],
    currency: Annotated[Currency, typer.Option(case_sensitive=False)],
    reads: Annotated[Decimal | None, _number("For 1,000 GET or HEAD requests. By default, 0.")] = None,
    writes: Annotated[Decimal | None, _number("For 1,000 PUT or LIST requests. By default, 0.")] = None,
    gib_read: Annotated[Decimal | None, _number("For a GiB of traffic out of the store. By default, 0.")] = None,
) -> None:
    """Say what the object store costs, for `aenv report`. For operators."""
    given = {"gibMonth": gib_month, "thousandReads": reads, "thousandWrites": writes, "gibRead": gib_read}
    amounts = {name: f"{amount or 0:f}" for name, amount in given.items()}
    connect().call("PUT", "/prices/store", currency=currency.value, **amounts)
    text.note("The object store has its prices, which hold for its past too.")


@app.command()
def report(
    since: Annotated[str, typer.Option(help="30m, 24h, 7d, or a date or time.")] = "30d",
    until: Annotated[str | None, typer.Option(help="The same. By default, now.")] = None,
    by: Annotated[str, typer.Option(help="team, template, node, or a metadata key such as run.")] = "team",
    metadata: Filter = None,
    team: Annotated[str | None, typer.Option(help="Only this team.")] = None,
    node: Annotated[str | None, typer.Option(help="Only this node.")] = None,
    currency: Annotated[Currency | None, typer.Option(case_sensitive=False)] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, help="How many groups.")] = 20,
    output: Output = None,
) -> None:
    """Show how densely sandboxes ran, what they cost, and what providers would have billed."""
    from aenv.client.api import metadata_filter

    scope = {"start": _moment("--since", since), "end": _moment("--until", until), "team": team, "node": node}
    scope["metadata"] = metadata_filter(pairs("--metadata", metadata))
    group_by = by if by in GROUPINGS or by.startswith("metadata.") else f"metadata.{by}"
    api = connect()
    made = api.get("/usage/report", groupBy=group_by, currency=currency, limit=limit, **scope)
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
    output: Output = None,
) -> None:
    """Compare the cost of some work on your hosts and at providers. With all three ratios it needs no server."""
    from aenv_common.costs import planner, prices
    from aenv_common.costs.money import Invalid
    from aenv_common.costs.wire import to_wire

    if cpu_ratio is None or memory_ratio is None or mean_cpu_ratio is None:
        work = {"count": count, "cpu": cpu, "memoryGiB": memory_gib, "hours": hours, "currency": currency.value}
        host = {"hostCpu": host_cpu, "hostMemoryGiB": host_memory_gib, "hostPrice": host_price}
        ratios = {"cpuRatio": cpu_ratio, "memoryRatio": memory_ratio, "meanCpuRatio": mean_cpu_ratio}
        made = connect().get("/usage/plan", **work, **host, **ratios)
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
