"""The CLI's reports, plans and prices, against the API in this process."""

import csv
import json

import httpx
import pytest
from typer.testing import CliRunner

from aenv.cli import app
from aenv.client.api import Api
from aenv.commands import costs
from aenv.connection import Connection
from aenv.errors import CommandError
from sandboxes.usage.recording import rollup
from tests.usage.support import DAY, HOUR, T0, iso, used

PLAN = "plan --count 300 --cpu 4 --memory-gib 8 --hours 1"
PLAN += " --host-cpu 128 --host-memory-gib 512 --host-price 1 --currency usd"


@pytest.fixture
def aenv(cluster, monkeypatch):
    node = cluster.node("n", 16)
    loads = {cluster.sandbox(node): used(HOUR, cores=0.5, memory_mib=256)}
    cluster.meter(node, T0, HOUR, loads | {cluster.sandbox(node): used(0.72, state="hibernated")})
    rollup.roll_up()

    def answer(request):
        made = cluster.operator.generic(
            request.method, request.url.raw_path.decode(), request.read(), "application/json"
        )
        return httpx.Response(made.status_code, content=made.content)

    api = Api(Connection("http://127.0.0.1", "localhost", "key"))
    api.http.close()
    with httpx.Client(transport=httpx.MockTransport(answer)) as api.http:
        monkeypatch.setattr(costs, "connect", lambda: api)
        yield lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False).output


def test_a_reports_period_is_chosen_shown_and_exported(aenv):
    period = f"--start {iso(T0)} --end {iso(T0 + HOUR // 2)}"
    shown = aenv(f"report {period} -o table")
    assert "HIBERNATED H" in shown and " 0.0001 " in shown
    _, start, _, end = shown.splitlines()[0].split()
    *_, total = csv.DictReader(aenv(f"report --since {start} --until {end} --csv split").splitlines())
    assert (total["cost"], total["start"][:19], total["end"][:19]) == ("8.000000", iso(T0)[:19], iso(T0 + 1800)[:19])
    assert json.loads(aenv(f"report --end {iso(T0 - 50 * DAY)}"))["start"][:19] == iso(T0 - 80 * DAY)[:19]


def test_prices_are_dated_listed_and_removed(aenv):
    def total():
        return float(json.loads(aenv("report"))["totalCost"])

    half = iso(T0 + HOUR // 2)
    assert "1.2345 USD for 720 h" in aenv("nodes price n 1.2345 --currency usd")
    aenv(f"nodes price n 23040 --currency usd --since {half}")
    aenv("store-price 0.023 --currency usd")
    assert total() == 24
    listed = [line.split() for line in aenv("prices -o table").splitlines()]
    assert [(row[0], row[2], row[-1] == "yes") for row in listed[1:5]] == [
        *(("n", "16.00", False), ("n", "23,040.00", False), ("n", "1.2345", True), ("(store)", "0.023", True))
    ]
    aenv(f"remove-price n --since {listed[2][1]}")
    aenv("remove-price --store --since start")
    assert (total(), json.loads(aenv("prices"))["store"]["price"]) == (16, None)


def test_a_plan_warns_and_its_errors_use_the_commands_words(aenv):
    assert "Warning: The measured ratios come from at most 1 " in aenv(f"{PLAN} --start {iso(T0)} --node n -o table")
    assert "--cpu-ratio" in aenv(f"{PLAN} --cpu-ratio 0.0000001")
    with pytest.raises(CommandError, match="A sandbox's memory must be above 0"):
        aenv(f"{PLAN} --memory-gib 0")
    with pytest.raises(CommandError, match="Nothing is measured"):
        aenv(f"{PLAN} --cpu-ratio 1 --memory-ratio 1 --mean-cpu-ratio 1 --node n")
