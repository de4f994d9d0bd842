"""Reports and plans, for a terminal."""

from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any

from aenv.display.output import Columns, show_table
from aenv.display.text import printable, size
from aenv_common.costs import figures

Json = dict[str, Any]
RATIO_NAMES = {
    "cpuHost": "CPU, whole host",
    "cpuSandboxes": "CPU, sandboxes alone",
    "memoryHost": "Memory, whole host",
    "memorySandboxes": "Memory, sandboxes alone",
}


def _shown(value: str | float | None, spell: Callable[[Decimal], str], unit: str = "") -> str:
    return "-" if value is None else spell(Decimal(str(value))) + unit


def _money(amount: str | None) -> str:
    return _shown(amount, figures.cost)


def _hours(amount: str | None) -> str:
    return _shown(amount, lambda hours: figures.figure(hours, 3))


def _times(ratio: str | float | None) -> str:
    return _shown(ratio, figures.multiple, "x")


def _rate(amount: str) -> str:
    return figures.exactly(Decimal(amount), 2)


def _local(moment: str) -> str:
    """As --start, --end and --since take it."""
    return datetime.fromisoformat(moment).astimezone().isoformat(timespec="minutes").replace("+00:00", "Z")


def _since(dated: Json) -> str:
    return "start" if dated["since"] == "start" else _local(dated["since"])


def host_price(price: Json | None) -> str:
    if not price:
        return "-"
    return f"{_rate(price['amount'])} {price['currency']} for {figures.exactly(Decimal(price['hours']))} h"


def _price(price: Json) -> str:
    if "amount" in price:
        return host_price(price)
    return (
        f"{_rate(price['gibMonth'])} {price['currency']} a GiB-month, {_rate(price['thousandReads'])} for 1,000 reads,"
        f" {_rate(price['thousandWrites'])} for 1,000 writes, {_rate(price['gibRead'])} a GiB read"
    )


def history_lines(name: str, history: list[Json]) -> Iterator[str]:
    for dated in history:
        yield f"{name} costs {_price(dated['price'])}, since {_since(dated)}{' (in force)' * dated['inForce']}"


def show_prices(nodes: list[Json], store: Json, providers: Json) -> None:
    rows = []
    for priced in (*nodes, store | {"name": "(store)"}):
        dated = [(_since(each), _price(each["price"]), "yes" * each["inForce"]) for each in priced["history"]]
        rows += [(priced["name"], *each) for each in dated or [("-", "-", "")]]
    headings = ("NODE", "SINCE", "PRICE", "IN FORCE")
    show_table([dict(zip(headings, row, strict=True)) for row in rows], {name: name for name in headings})
    print(
        f"\nThe providers' list in force is that of {providers['date']}, at {providers['cnyPerUsd']} CNY for 1 USD.\n"
    )
    columns: Columns = {
        "PROVIDER": "name",
        "A VCPU-HOUR": lambda row: f"{_rate(row['cpuHour'])} {row['currency']}",
        "A GIB-HOUR": lambda row: f"{_rate(row['memoryGiBHour'])} {row['currency']}",
    }
    show_table(providers["providers"], columns)


def show_plan(plan: Json) -> None:
    work, currency = plan["workload"], plan["currency"]
    print(f"{work['count']} sandboxes of {work['cpu']} vCPU and {work['memoryGiB']} GiB, for {work['hours']} hours")
    limit = "CPU" if plan["limitedBy"] == "cpu" else "memory"
    print(f"Hosts: {plan['hosts']}, limited by {limit}. A sandbox-hour: {_money(plan['sandboxHourCost'])} {currency}.")
    cpu, memory, mean = (
        _shown(work[name], figures.exactly, "x") for name in ("cpuRatio", "memoryRatio", "meanCpuRatio")
    )
    print(f"Ratios: at least {cpu} for CPU and {memory} for memory, and {mean} for CPU on average.")
    for warning in plan["warnings"]:
        print(f"Warning: {printable(warning)}")
    _show_providers(plan)


def show_report(report: Json) -> None:
    print(f"From {_local(report['start'])} to {_local(report['end'])}\n")
    ratios = [{"name": name, **report["ratios"][kind]} for kind, name in RATIO_NAMES.items()]
    ratio_columns: Columns = {
        "ALLOCATED / USED": "name",
        "MEAN": lambda row: _times(row["mean"]),
        "P5": lambda row: _times(row["p5"]),
        "MINIMUM": lambda row: _times(row["minimum"]),
    }
    show_table(ratios, ratio_columns)
    print(f"{report['ratios']['counted']}\n")

    rows = [group | {"name": "(none)" if group["name"] is None else group["name"]} for group in report["groups"]]
    rows += [report["others"] | {"name": "(others)"}] if report["others"] else []
    rows += [{"name": "(idle)", "cost": report["idleCost"], "usage": {}}]
    rows += [{"name": "(store)", "cost": report["storeCost"], "usage": {}}] if report.get("storeCost") else []
    rows += [{"name": "(total)", "cost": report["totalCost"], "usage": report["usage"]}]
    group_columns: Columns = {
        report["groupBy"].removeprefix("metadata.").upper(): "name",
        f"COST {report['currency']}": lambda row: _money(row["cost"]),
        "RUNNING H": lambda row: _hours(row["usage"].get("runningHours")),
        "HIBERNATED H": lambda row: _hours(row["usage"].get("hibernatedHours")),
        "PAUSED H": lambda row: _hours(row["usage"].get("pausedHours")),
        "CPU H": lambda row: _hours(row["usage"].get("cpuHours")),
        "MEMORY GIB H": lambda row: _hours(row["usage"].get("memoryGiBHours")),
    }
    show_table(rows, group_columns)
    if report.get("store"):
        _show_store(report["store"], report["currency"])
    if unpriced := report["unpricedNodes"]:
        remedy = "An operator can set one with `aenv nodes price NODE AMOUNT --currency USD`."
        report = report | {
            "verdict": f"The cost is not known until these have a price: {', '.join(unpriced)}. {remedy}"
        }
    _show_providers(report)


def _show_store(store: Json, currency: str) -> None:
    held = "at the next collection"
    if store["storedBytes"] is not None:
        held = f"{_hours(store['gibHours'])} GiB h, and {size(store['storedBytes'])} at the end"
    rows = [{"what": "Storage", "use": held, "cost": store["storageCost"]}]
    if store["reads"] is not None:
        requests = f"{store['reads']:,} reads, {store['writes']:,} writes"
        rows.append({"what": "Requests", "use": requests, "cost": store["requestCost"]})
        rows.append({"what": "Traffic", "use": f"{size(store['readBytes'])} read", "cost": store["trafficCost"]})
    print()
    show_table(rows, {"OBJECT STORE": "what", "MEASURED": "use", f"COST {currency}": lambda row: _money(row["cost"])})
    if store["storageCost"] is None:
        print("The total leaves the store out. `aenv store-price AMOUNT --currency USD` sets its prices.")


def _show_providers(result: Json) -> None:
    own = {"provider": "Self-hosted", "cost": result["totalCost"], "multiple": None, "savingPct": None, "rule": ""}
    columns: Columns = {
        "WHERE": "provider",
        f"COST {result['currency']}": lambda row: _money(row["cost"]),
        "MULTIPLE": lambda row: _times(row["multiple"]),
        "SAVING": lambda row: _shown(row["savingPct"], figures.percentage, "%"),
        "BILLS": "rule",
    }
    print()
    show_table([own, *result["providers"]], columns)
    print()
    for sentence in (result["verdict"], f"Prices are those of {result['pricesDate']}.", *result["assumptions"]):
        print(printable(sentence))
