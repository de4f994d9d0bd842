"""The report of `aenv bench --only throughput`."""

from collections.abc import Callable
from typing import Any

from aenv.display.output import show_table

Row = dict[str, Any]
_HIDDEN = {
    "node workers": "The host agent also does the node workers' job here, which hides the split: "
    "start aenv with AENV_NODE_WORKERS=2 to see it.",
    "disk servers": "No disk server runs apart from the storage daemon, so any work on disks counts as the daemon's.",
}
_LEFT_OUT = (
    "The ceiling is a projection, not a measurement: one second divided by the CPU that cannot be spread. It leaves "
    "out the database's locks and a database server's CPU, the kernel's locks, the disks and the network, and it "
    "assumes enough cores for the rest."
)


def show_throughput(rows: list[Row]) -> None:
    def line(label: str, cell: Callable[[Row], str]) -> Row:
        return {"CPU ms, less idle use": label, **{row["name"]: cell(row) for row in rows}}

    def kind_line(kind: str, count: int) -> Row:
        return line(f"  {kind} ({count})", lambda row: f"{row['by_process_ms'].get(kind, 0):.2f}")

    lines = [
        line("aenv's own processes", lambda row: f"{row['own_ms']:.2f}"),
        *(kind_line(kind, count) for kind, count in rows[-1]["processes"].items()),
        line("Tools that they spawn", lambda row: f"{row['tools_ms']:.2f}"),
        line("The runtime and guests", lambda row: f"{row['runtime_and_guests_ms']:.2f}"),
        line("Cannot be spread", lambda row: f"{row['unspread_ms']:.2f} ± {row['unspread_noise_ms']:.2f}"),
        line("Projected ceiling, a second", lambda row: f"{row['projected_ceiling_per_s'] or 'none found'}"),
    ]
    show_table(lines, {heading: heading for heading in lines[0]})
    for kind in rows[-1]["unspread_includes"]:
        print(_HIDDEN[kind])
    print(_LEFT_OUT)
