"""Reports and plans, for a terminal."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from aenv.display.output import Columns, show_table
from aenv.display.text import number, printable, size

Json = dict[str, Any]
RATIO_NAMES = {
    "cpuHost": "CPU, whole host",
    "cpuSandboxes": "CPU, sandboxes alone",
    "memoryHost": "Memory, whole host",
    "memorySandboxes": "Memory, sandboxes alone",
}


def host_price(price: Json | None) -> str:
    return f"{number(price['amount'])} {price['currency']} for {number(price['hours'], 0)} h" if price else "-"


def _money(amount: str | None) -> str:
    return number(amount, 4 if amount and 0 < Decimal(amount) < 1 else 2)


def show_plan(plan: Json) -> None:
    work, currency = plan["workload"], plan["currency"]
    print(f"{work['count']} sandboxes of {work['cpu']} vCPU and {work['memoryGiB']} GiB, for {work['hours']} hours")
    limit = "CPU" if plan["limitedBy"] == "cpu" else "memory"
    print(f"Hosts: {plan['hosts']}, limited by {limit}. A sandbox-hour: {_money(plan['sandboxHourCost'])} {currency}.")
    _show_providers(plan)


def show_report(report: Json) -> None:
    start, end = (f"{datetime.fromisoformat(report[edge]).astimezone():%F %R}" for edge in ("start", "end"))
    print(f"From {start} to {end}\n")
    ratios = [{"name": name, **report["ratios"][kind]} for kind, name in RATIO_NAMES.items()]
    ratio_columns: Columns = {
        "ALLOCATED / USED": "name",
        "MEAN": lambda row: number(row["mean"], 1, "x"),
        "P5": lambda row: number(row["p5"], 1, "x"),
        "MINIMUM": lambda row: number(row["minimum"], 1, "x"),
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
        "RUNNING H": lambda row: number(row["usage"].get("runningHours"), 3),
        "CPU H": lambda row: number(row["usage"].get("cpuHours"), 3),
        "MEMORY GIB H": lambda row: number(row["usage"].get("memoryGiBHours"), 3),
    }
    show_table(rows, group_columns)
    if report.get("store"):
        _show_store(report["store"], report["currency"])
    _show_providers(report)
    if report["unpricedNodes"]:
        print("`aenv nodes price NODE AMOUNT --currency USD` sets a node's price.")


def _show_store(store: Json, currency: str) -> None:
    held = "at the next collection"
    if store["storedBytes"] is not None:
        held = f"{number(store['gibHours'], 3)} GiB h, and {size(store['storedBytes'])} at the end"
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
        "MULTIPLE": lambda row: number(row["multiple"], 1, "x"),
        "SAVING": lambda row: number(row["savingPct"], 1, "%"),
        "BILLS": "rule",
    }
    print()
    show_table([own, *result["providers"]], columns)
    print()
    for sentence in (result["verdict"], f"Prices are those of {result['pricesDate']}.", *result["assumptions"]):
        print(printable(sentence))
