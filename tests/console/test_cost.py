"""What only a browser shows of the cost report. tests/usage/test_pages.py has the rest."""

import pytest
from playwright.sync_api import expect

from tests.console.browsing import sign_in

pytestmark = [pytest.mark.browser, pytest.mark.slow]

# Long enough ago to be in no other test's report.
FORTY_TEMPLATES = """
import time
from sandboxes.models import Team
from sandboxes.models.usage import SandboxUsage
from sandboxes.usage.ledger import Sums

day = dict(span=86400, start=(int(time.time()) // 86400 - 60) * 86400, tariff='["1", "USD", "1"]', node_id="gone")
team, sums = Team.objects.get(name=NAME).id, Sums(share_us=10**9)._asdict()
for name in map(str, range(40)):
    SandboxUsage.objects.create(team_id=team, sandbox_id=name, template=name, **day, **sums)
SandboxUsage.objects.create(**day, **sums)
"""


def test_idle_capacity_is_in_view_and_after_back_the_filters_name_the_figures(page, crew, gvisor):
    gvisor.python(f"NAME = {crew.name!r}\n{FORTY_TEMPLATES}")
    sign_in(page, crew, "viewer")
    page.goto(f"{crew.base}cost?period=90d")
    start, by = page.get_by_label("From"), page.get_by_label("Split by")
    served = start.input_value()
    page.locator("#split .table").evaluate("table => table.scrollIntoView()")
    expect(page.locator("#idle")).to_be_in_viewport(ratio=0.9)
    expect(page.locator("#split tbody tr").last).not_to_be_in_viewport()

    start.fill("2026-01-01T00:00")
    with page.expect_navigation():
        page.get_by_role("button", name="Show").click()
    expect(page.locator("#period")).to_contain_text("From 2026-01-01 00:00")
    with page.expect_navigation():
        by.select_option("node")
    expect(page.locator("#period")).to_contain_text("From 2026-01-01 00:00")

    page.go_back()
    expect(by).to_have_value("template")
    page.go_back()
    expect(start).to_have_value(served)
    expect(page.locator(".segments [aria-current]")).to_have_text("90d")
