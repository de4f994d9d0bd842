"""The list, its exports and its bulk jobs."""

import csv
import io
import re
from contextlib import suppress

import pytest
from e2b import SandboxException

from sandboxes.console.forms.sandboxes import counted_kill
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def fleet(crew):
    """Running, paused and ended, in that order."""
    made = [crew.create(run="a", note="=1+1"), crew.create(run="a", note="two words"), crew.create(run="b")]
    made[1].pause()
    made[2].kill()
    return [sandbox.sandbox_id for sandbox in made]


def listed(crew, **asked):
    return re.findall(r'id="row-(\w+)"', crew.get("viewer", "sandboxes", **asked).raise_for_status().text)


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("", [2, 1, 0]),
        ("STATE:Running,paused", [1, 0]),
        ("run=a -state:paused", [0]),
        ("run!=a", [2]),
        ('note="two words"', [1]),
        ("-note=*", [2]),
        ("WORDS", [1]),
        ("reason:requested ended<1h template:base node:local", [2]),
        ("age>1h", []),
        ("left>1m start>0ms", [0]),
        ("-cpu>100000 -is:hibernated -is:fork -resumed<1h -idle>1d", [2, 1, 0]),
    ],
)
def test_a_query_finds_its_matches(crew, fleet, query, wanted):
    assert listed(crew, q=query) == [fleet[index] for index in wanted]


def test_live_usage_can_be_searched_and_sorted_by(crew, fleet):
    wait_until(lambda: listed(crew, q="memory>1k") == fleet[:1])
    assert listed(crew, sort="memory")[0] == listed(crew, sort="-memory")[0] == fleet[0]


def test_pages_hold_each_sandbox_once_in_every_order(crew, fleet, gvisor):
    code = f"""
from sandboxes.console.queries import listing
from sandboxes.models import Sandbox
listing.PAGE_SIZE = 1
for order in listing.ORDERS:
    cursor = ""
    while cursor is not None:
        rows, cursor = listing.page_of(Sandbox.objects.filter(id__in={fleet!r}), order, cursor)
        print(rows[0]["id"], end=" ")
    print()
"""
    walks = [sorted(line.split()) for line in gvisor.python(code).splitlines()]
    assert walks == [sorted(fleet)] * 10
    assert crew.get("viewer", "sandboxes", after="forged").status_code == 400


def test_a_group_links_to_exactly_its_sandboxes(crew, fleet):
    for by, sizes in {"metadata.run": [2, 1], "metadata.note": [1, 1, 1], "reason": [2, 1], "node": [3]}.items():
        links = re.findall(r'href="([^"]+)" data-main', crew.get("viewer", "sandboxes", group=by).text)
        assert [crew.get("viewer", link).text.count('id="row-') for link in links] == sizes


def test_exports(crew, fleet):
    rows = list(csv.DictReader(io.StringIO(crew.get("viewer", "export", q="run=a").content.decode("utf-8-sig"))))
    assert [(row["id"], row["state"]) for row in rows] == [(fleet[1], "paused"), (fleet[0], "running")]
    (record,) = crew.get("viewer", "export", q="run=b", format="json").json()
    assert (record["metadata"], record["end_reason"]) == ({"run": "b"}, "requested")


def test_looking_resumes_nothing(crew, fleet):
    for tab in ("", "/terminal", "/files", "/logs", "/metrics"):
        assert crew.get("member", f"sandboxes/{fleet[1]}{tab}").status_code == 200
    assert crew.get("member", f"sandboxes/{fleet[1]}/download", path="/etc/passwd").status_code == 409
    with crew.socket("member", f"sandboxes/{fleet[1]}/terminal") as socket:
        assert "paused" in socket.recv(60)
    assert crew.state_of(fleet[1]) == "paused"


@pytest.mark.slow
def test_a_job_acts_on_the_set_that_was_shown_and_reports_each_failure(crew, fleet):
    shown, ended = crew.create(run="c"), crew.create(run="c")
    confirm = crew.post("member", "jobs", action="pause", q="run=c").headers["Location"]
    later = crew.create(run="c")
    ended.kill()
    job = crew.post("member", confirm).headers["Location"]
    report = wait_until(lambda: "done, with failures" in (text := crew.get("viewer", job).text) and text, 60)
    assert "1 done, 1 failed, of 2" in report and ended.sandbox_id in report
    assert [crew.state_of(each.sandbox_id) for each in (shown, later)] == ["paused", "running"]
    assert crew.post("member", confirm).status_code == 409


@pytest.mark.slow
def test_a_failure_leads_from_the_overview_to_its_cause_and_last_lines(crew, fleet):
    sandbox = crew.create(run="d")
    sandbox.commands.run("echo last words")
    wait_until(lambda: "last words" in crew.get("viewer", f"sandboxes/{sandbox.sandbox_id}/logs").text)
    # Killing a process frees none of the memory that such a file holds.
    fill = "mountpoint -q /mnt || mount -t tmpfs -o size=1g held /mnt; cat /dev/zero >> /mnt/held"
    for _ in range(8):
        with suppress(SandboxException):
            sandbox.commands.run(fill, user="root", timeout=30)
    concern = r'href="([^"]+)">[^\n]*1 of base: out of memory'
    link = wait_until(lambda: re.search(concern, crew.get("viewer", "").text), 90)[1]
    assert f'id="row-{sandbox.sandbox_id}"' in crew.get("viewer", link).text
    summary = crew.get("viewer", f"sandboxes/{sandbox.sandbox_id}").text
    assert "<h2>Out of memory</h2>" in summary and "last words" in summary


def test_a_large_kill_needs_its_count():
    kind = counted_kill(1200)
    assert [kind({"count": typed}).is_valid() for typed in ("", "120", "1200", "1,200")] == [False, False, True, True]
