"""The report of `aenv bench --only training`."""

from typing import Any

from aenv.display.output import Columns, show_table
from aenv.display.text import number

Json = dict[str, Any]


def show_training(report: Json) -> None:
    work, held = report["workload"], report["held"]
    print(
        f"\nThe workload is synthetic, with seed {work['seed']}. Groups of {work['group_size']} sandboxes of "
        f"{work['cpu_count']} vCPU and {work['memory_mib']} MiB are forked from one set-up, whose service holds "
        f"{work['service_mib']} MiB. A step writes a file and runs tests. The pause for the model after it, "
        f"{work['mean_pause_s']} s on average, is set so that steps take {work['busy_share_of_vcpus']:.1%} of a "
        "sandbox's vCPUs, as AgentENV reports. The ratios follow largely from those choices.\n"
    )
    rows = [{**report["alone"], "sandboxes": "one step at a time", "verdict": ""}]
    rows += [{**level, "verdict": level["failure"] or "held"} for level in report["levels"]]
    columns: Columns = {
        "SANDBOXES": "sandboxes",
        "STEPS": "steps",
        "P50 MS": lambda row: number(row["p50_ms"], 0),
        "P95 MS": lambda row: number(row["p95_ms"], 0),
        "": "verdict",
    }
    show_table(rows, columns)
    if held is None:
        print("\nNo level held, so there is no ratio and no saving. Try again on an idle host.")
        return
    print(f"\nThe node held {held['sandboxes']} sandboxes.")
    if report["reached_limit"]:
        print("That was the limit, so it may hold more. Raise --training-limit to find out.")
    _show_ratios(held["ratios"], report["agentenv"])
    _show_saving(held, report["agentenv"]["savings_pct"])


def _show_ratios(ratios: Json, published: Json) -> None:
    columns: Columns = {
        "ALLOCATED / USED": lambda row: row[0],
        "WHOLE HOST": lambda row: number(ratios[f"{row[1]}Host"]["mean"], 1, "x"),
        "AGENTENV'S": lambda row: number(published[f"{row[1]}_ratio"], 1, "x"),
        "SANDBOXES ALONE": lambda row: number(ratios[f"{row[1]}Sandboxes"]["mean"], 1, "x"),
    }
    print()
    show_table([("CPU", "cpu"), ("Memory", "memory")], columns)
    print("The whole host includes all else that runs on it: under `aenv up`, the control plane and this client.")


def _show_saving(held: Json, published: Json) -> None:
    plan, price = held["plan"], held["host_price"]
    own = {"provider": "Self-hosted", "cost": plan["totalCost"], "savingPct": None}
    columns: Columns = {
        f"{held['sandboxes']} SANDBOXES FOR 720 H": "provider",
        f"COST {plan['currency']}": lambda row: number(row["cost"]),
        "SAVING": lambda row: number(row["savingPct"], 1, "%"),
        "AGENTENV'S": lambda row: number(published.get(row["provider"]), 1, "%"),
    }
    print()
    show_table([own, *plan["providers"]], columns)
    source = (
        "an assumption: its share, half by CPUs and half by memory, of the host in AgentENV's comparison. "
        "`aenv nodes price` sets the real one"
        if price["assumed"]
        else "as set with `aenv nodes price`"
    )
    print(f"The host costs {number(price['amount'])} {price['currency']} for 720 hours, {source}.")
    print(
        "The month is an extrapolation from the minutes measured: the host stays that full, and none is spare. "
        f"Providers' prices are those of {plan['pricesDate']}, for sandboxes that never sleep. Storage, traffic, "
        "discounts and the work of running the host are not counted."
    )
