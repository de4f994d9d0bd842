"""The console's report, planner and prices."""

import html
import re
from urllib.parse import parse_qs

import pytest
from django.contrib.auth.models import User
from django.test import Client

from sandboxes.models import Membership, Team
from sandboxes.usage import prices
from sandboxes.usage.recording import rollup
from tests.usage.support import DAY, HOUR, T0, iso, table, used
from tests.usage.test_reports import PROVIDER

BASE = "/console/t/a/"
PLAN = {"count": 300, "hours": "0.4", "cpu": 4, "memory_gib": 8, "host_cpu": 128, "host_memory_gib": 512}
PLAN |= {"host_price": 100, "currency": "USD"}
RATIOS = {"cpu_ratio": "1.25", "memory_ratio": 5, "mean_cpu_ratio": 20}


@pytest.fixture
def node(cluster):
    """An hour at USD 16, in which run x used a quarter of it and run y hibernated."""
    made = cluster.node("n", 16)
    x, y = (cluster.sandbox(made, metadata={"run_id": name}) for name in "xy")
    cluster.meter(made, T0, HOUR, {x: used(HOUR, cores=2, memory_mib=4096), y: used(0.4 * HOUR, state="hibernated")})
    rollup.roll_up()
    return made


def sign_in(operator):
    user, client = User.objects.create(username=f"user-{operator}", is_superuser=operator), Client()
    Membership.objects.create(team=Team.objects.get(name="a"), user=user, role="viewer")
    client.force_login(user)
    return client


@pytest.fixture
def operator(node):
    return sign_in(True)


def words(response, status=200):
    assert response.status_code == status, response.content
    main = re.search(r"<main.*</main>", response.text, re.S)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())


def seen(response):
    return re.search(r'name="seen" value="(\w+)"', response.text)[1]


def shown(epoch_s):
    return iso(epoch_s)[:16].replace("T", " ")


def test_a_reports_start_and_end_are_chosen_shown_and_exported(node):
    viewer = sign_in(False)
    query = {"start": iso(T0 + 5), "end": iso(T0 + HOUR // 2)[:16], "metadata": "run_id=x"}
    page = viewer.get(f"{BASE}cost", query)
    assert f"From {shown(T0)} to {shown(T0 + HOUR // 2)} UTC" in words(page)
    assert "Idle capacity $6.00 Total $8.00" in words(page)
    assert f'name="start" value="{iso(T0)[:16]}"' in page.text

    for name in ("split", "providers", "ratios"):
        link = html.unescape(re.search(rf'href="(\?[^"]*csv={name})"', page.text)[1])
        rows = table(viewer.get(f"{BASE}cost{link}"))
        assert {(row["start"][:19], row["end"][:19]) for row in rows} == {(iso(T0)[:19], iso(T0 + HOUR // 2)[:19])}
        assert parse_qs(link[1:])["metadata"] == ["run_id=x"]


def test_a_download_from_the_last_days_is_of_the_period_on_the_page(operator):
    page = operator.get(f"{BASE}cost", {"period": "30d"})
    links = [parse_qs(html.unescape(each)) for each in re.findall(r'href="\?([^"]*csv=\w+)"', page.text)]
    assert {link["csv"][0] for link in links} == {"points", "ratios", "split", "providers", "store"}
    assert all({"start", "end"} <= link.keys() and "period" not in link for link in links)


def test_the_split_has_hibernated_hours_and_its_menu_names_its_key(operator):
    page = operator.get(f"{BASE}cost", {"period": "30d", "by": "metadata.run_id"})
    assert "Running Hibernated Paused" in words(page) and "y $0.00 0.00 h 0.40 h 0.00 h" in words(page)
    assert "1.4 h running or hibernated" in words(page)
    assert 'value="metadata.rare" selected' in operator.get(f"{BASE}cost", {"by": "metadata.rare"}).text


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("metadata=run%3Da+run%3Db", "gives 'run' two values"),
        ("metadata=run%3Da&metadata=run%3Db", "gives 'run' two values"),
        ("metadata=run!%3Da", "only key=value"),
        ("start=soon", "The start must be a time such as"),
        ("end=9999-12-31T23:59-12:00", "The end must be from 2000"),
        ("start=2030-01-02&end=2030-01-01", "before end"),
        ("start=2020-01-01&period=7d", "not both"),
        ("by=colour", "split by team"),
    ],
)
def test_a_bad_choice_is_refused_on_the_page(operator, query, complaint):
    assert complaint in words(operator.get(f"{BASE}cost?{query}"), 400)


def test_the_planner_repeats_its_inputs_exactly_and_warns_of_thin_measurements(operator):
    typed = words(operator.get(f"{BASE}cost/planner", PLAN | RATIOS))
    assert "for 0.4 hours" in typed and "at 1.25" in typed
    assert "at most 1.4 sandboxes at once" in words(operator.get(f"{BASE}cost/planner", PLAN))
    later = PLAN | {"start": iso(T0 + DAY)[:16]}
    assert "No sandbox was metered" in words(operator.get(f"{BASE}cost/planner", later), 400)
    assert "Nothing is measured" in words(operator.get(f"{BASE}cost/planner", later | RATIOS), 400)
    zero = operator.get(f"{BASE}cost/planner", PLAN | {"memory_gib": 0})
    assert "Memory each, GiB Enter a number above 0." in words(zero, 400)
    assert "Minimum CPU ratio This field is required" in words(sign_in(False).get(f"{BASE}cost/planner", PLAN), 400)


def test_a_price_is_added_moved_corrected_and_removed(cluster, node, operator):
    path, price = f"{BASE}nodes/{node.id}/price", {"currency": "USD", "hours": 1}
    half, quarter = T0 + HOUR // 2, T0 + HOUR // 4

    def total_after(query, **fields):
        assert operator.post(path, price | fields, query_params=query).status_code == 303
        return float(cluster.report()["totalCost"])

    assert total_after({}, amount="1.2345") == 16
    assert total_after({}, amount=32, since=iso(half)[:16]) == 24
    assert f'value="{iso(half)[:16]}"' in operator.get(path, {"correct": iso(half)}).text
    assert total_after({"correct": iso(half)}, amount=32, since=iso(quarter)[:16]) == 28
    assert total_after({"correct": "start"}, amount=8) == 26
    assert "Reports then charge 8 USD" in words(operator.get(path, {"remove": iso(quarter)}))
    assert total_after({"remove": iso(quarter)}) == 8
    listed = words(operator.get(f"{BASE}cost/prices"))
    assert re.search(r"\$1.2345 for 1 h from [\d :-]+ UTC in force .* \$8.00 for 1 h from the start earlier", listed)


def test_a_stale_form_undoes_no_other_edit(cluster, node, operator):
    node_price, store_price = {"amount": "5", "currency": "USD", "hours": 1}, {"currency": "USD"}
    store_form = store_price | dict.fromkeys(("gib_month", "thousand_reads", "thousand_writes", "gib_read"), 5)
    for page, fields, route, edit in (
        (f"nodes/{node.id}/price?correct=start", node_price, "nodes/n", node_price | {"amount": "6", "since": "start"}),
        (f"nodes/{node.id}/price?remove=start", {}, "nodes/n", node_price | {"amount": "7", "since": "start"}),
        ("cost/store-price", store_form, "store", store_price | {"gibMonth": "6"}),
        ("cost/prices/2026-07-26", list_form(), "lists/2026-07-26", {"cnyPerUsd": 6, "providers": [PROVIDER]}),
    ):
        stale = seen(operator.get(BASE + page))
        assert cluster.put(f"/prices/{route}", edit).status_code == 200
        edited = prices.version()
        refused = operator.post(BASE + page, fields | {"seen": stale})
        assert "changed since you opened them" in words(refused, 412)
        assert (prices.version(), seen(refused)) == (edited, stale)
        assert operator.post(BASE + page, fields | {"seen": seen(operator.get(BASE + page))}).status_code == 303


def list_form(date="2026-07-26", **changes):
    provider = {f"form-0-{name}": value for name, value in (PROVIDER | changes).items()}
    return {"date": date, "cnyPerUsd": 7, "form-TOTAL_FORMS": 1, "form-INITIAL_FORMS": 1, **provider}


def test_the_list_in_force_is_marked_and_no_edit_replaces_another_list(operator):
    path, current = f"{BASE}cost/prices/2026-07-26", iso(T0)[:10]
    for date in (current, "2199-01-01"):
        assert operator.post(path, list_form(date, cpuHour="1.2345")).status_code == 303
    listed = words(operator.get(f"{BASE}cost/prices"))
    marks = re.findall(r"Providers, from (\S+) (in force|\w+)", listed)
    assert marks == [("2199-01-01", "upcoming"), (current, "in force"), ("2026-07-26", "earlier")]
    assert "$1.2345" in listed
    assert "already a price list" in words(operator.post(path, list_form(current)), 409)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"billedStates": ["paused"]}, "Every provider bills while a sandbox is running"),
        ({"cpuHour": 10**9}, "A vCPU-hour Enter a number below"),
        ({"name": "a\tb"}, "only printable"),
        ({"remove": "on"}, "A list has from 1 to 50 providers"),
    ],
)
def test_a_lists_errors_use_the_forms_words(operator, change, complaint):
    assert complaint in words(operator.post(f"{BASE}cost/prices/2026-07-26", list_form(**change)), 400)
