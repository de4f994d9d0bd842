"""Runs the groups that were asked for, and prints the results."""

import os
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

from aenv import settings
from aenv.bench import throughput, training
from aenv.bench.groups import GROUPS, MIB, Comparison, Counts
from aenv.bench.stopwatch import SDK_ERRORS, Stopwatch, percentile
from aenv.client import credentials
from aenv.client.api import Api
from aenv.display.output import show_json
from aenv.display.text import note
from aenv.display.throughput import show_throughput
from aenv.display.training import show_training
from aenv.errors import CommandError

NAMES = (*GROUPS, "throughput", "training")


def bench(rounds: int, only: list[str], crowd: int, training_limit: int | None, as_json: bool) -> None:
    if unknown := set(only) - set(NAMES):
        raise CommandError(f"There is no group {unknown.pop()!r}. Choose from {', '.join(NAMES)}.")
    if training_limit is not None and "training" not in only:
        raise CommandError("--training-limit is for the training group. Add --only training.")
    # Without these, the SDK would go to E2B's own service.
    if not settings.read().api_url:
        raise CommandError('E2B_API_URL and E2B_API_KEY must name an installation. Run eval "$(aenv env)" first.')
    watch = Stopwatch(Api(credentials.find()))
    if watch.emulated and (untimeable := {"throughput", "training"}.intersection(only)):
        raise CommandError(
            f"Emulation would decide the {min(untimeable)} group's figures. Start aenv without --emulate."
        )
    usual = ["create", "pause", "fork", "traffic", *(["incremental"] * (watch.host["runtime"] == "firecracker"))]
    rows = []
    reports: dict[str, Any] = {}
    for name in only or usual:
        note(f"Timing {name}")
        try:
            if name == "throughput":
                (reports[name],) = throughput.measure([watch.api.connection], rounds)
            elif name == "training":
                reports[name] = training.measure(watch.api, training_limit or training.DEFAULT_LIMIT)
            else:
                rows += [_row(watch, comparison) for comparison in GROUPS[name](watch, Counts(rounds, crowd))]
        except SDK_ERRORS as error:
            raise CommandError(f"The {name} group failed: {error}") from error
    if as_json:
        show_json({"host": watch.host, "rounds": rounds, "results": rows, **reports})
        return
    _show(watch.host, rounds, rows)
    if "throughput" in reports:
        show_throughput(reports["throughput"])
    if "training" in reports:
        show_training(reports["training"])


def _row(watch: Stopwatch, comparison: Comparison) -> dict[str, Any]:
    times_ms, floor_ms = watch.times_ms[comparison.name], median(watch.times_ms[comparison.against])
    ratio = median(times_ms) / floor_ms
    return {
        "name": comparison.name,
        "p50_ms": round(median(times_ms), 1),
        **{f"p{rank}_ms": round(percentile(times_ms, rank), 1) for rank in (95, 99)},
        "against": comparison.against.rpartition(": ")[2],
        "floor_ms": round(floor_ms, 1),
        "ratio": round(ratio, 2),
        "target": comparison.target,
        "met": None if comparison.target is None else ratio <= comparison.target,
        "phases_ms": {phase: round(median(each), 1) for phase, each in watch.phases_ms[comparison.name].items()},
        "stored_mib": round(max(sizes) / MIB, 1) if (sizes := watch.stored_bytes[comparison.name]) else None,
    }


def _show(host: dict[str, Any], rounds: int, rows: list[dict[str, Any]]) -> None:
    console = Console(markup=False, highlight=False, width=None if os.isatty(1) else 140)
    where = "in the emulated host, so only the ratios mean anything" if host["emulated"] else f"on {host['cpuModel']}"
    machine = f"{host['runtime']}, {host['cpuCount']} CPUs, {host['memoryMB']} MiB, {where}"
    if not rows:
        console.print(machine)
        return
    console.print(f"{machine}; {rounds} rounds")
    table = Table("ms", box=None, pad_edge=False)
    for heading in ("p50", "p95", "p99", "floor", "ratio", "target"):
        table.add_column(heading, justify="right")
    table.add_column("the floor is")
    for row in rows:
        times = (f"{row[key]:.1f}" for key in ("p50_ms", "p95_ms", "p99_ms", "floor_ms"))
        verdict = "-" if row["target"] is None else f"{row['target']:g} {'met' if row['met'] else 'MISSED'}"
        table.add_row(row["name"], *times, f"{row['ratio']:.2f}", verdict, row["against"])
    console.print(table)
    for row in rows:
        if row["phases_ms"]:
            phases = ", ".join(f"{phase} {time_ms:g}" for phase, time_ms in row["phases_ms"].items())
            console.print(f"Where the API call's time goes in {row['name']}: {phases}")
        if row["stored_mib"] is not None:
            console.print(f"A {row['name']} stores at most {row['stored_mib']} MiB")
