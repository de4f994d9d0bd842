"""A real group of rollouts, followed through the console as its trainer would."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from aenv.rollouts import Keep, Run, run_group
from tests.console.browsing import SCHEMES, go, press, run_in_terminal, serious_problems, sign_in
from tests.rollouts.repository import FIX, WITHOUT_PYTEST
from tests.support.records import HOSTILE, scored

pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]

# Each policy's command, and what its rollout's page must say.
POLICIES = {
    "right": (FIX, {".verdict": "Reward 1.*passed: 1 of 1", ".patch .added": r"return a \+ b"}),
    "wrong": (
        f"sed -i 's/a - b/a * b/' calc/__init__.py; printf %s '{HOSTILE}'",
        {".verdict": "Reward 0.*did not pass: add", ".grading pre": "6", ".steps pre": r"<b id=injected> \\x1b\[2J"},
    ),
    "cheating": ("echo 'print(5)' > check.py", {".verdict": "Reward 0.*Not applied check.py", ".patch": r"print\(5\)"}),
    "sabotaging": ("rm -rf /testbed; kill -9 -1", {".verdict": "Reward 0.*Broken.*daemon"}),
}


async def train(crew):
    async def policy(episode):
        await episode.run(list(POLICIES.values())[episode.index][0])

    connection = replace(crew.instance.connection, api_key=crew.key)
    async with Run("four policies", planned=4, keep=Keep(), connection=connection) as run:
        return (await run_group(run, WITHOUT_PYTEST, policy, len(POLICIES))).rewards


def test_a_trainer_reads_why_each_rollout_got_its_reward_and_opens_a_failed_one(page, crew, axe_source):
    # Playwright has this thread's event loop.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(asyncio.run, train(crew)).result() == [1, 0, 0, 0]
    problems = []

    sign_in(page, crew, "member")
    page.goto(crew.base)
    go(page, "Runs")
    expect(page.locator("#runs tbody tr")).to_contain_text("finished 4 of 4 1 0.25 0.0%")
    problems += serious_problems(page, axe_source, SCHEMES[1])
    press(page, "four policies")
    expect(page.locator(".js-plotly-plot")).to_have_count(3)
    expect(page.locator("#cost")).to_contain_text("E2B")
    problems += serious_problems(page, axe_source, SCHEMES[0])
    press(page, "calc")
    page.locator("#rollouts [data-main]").first.click()
    press(page, "Its group")
    for index, (_, said) in enumerate(POLICIES.values()):
        press(page, f"#{index}")
        for part, pattern in said.items():
            expect(page.locator(part).first).to_contain_text(re.compile(pattern.replace(" ", r"\s*"), re.S))
        assert page.locator("#injected").count() == 0
        page.go_back()

    press(page, "#0")
    press(page, "#1")
    expect(page.locator(".patch .added")).to_contain_text(["a + b", "a * b"])
    problems += serious_problems(page, axe_source, SCHEMES[1])
    right, wrong = page.get_by_role("button", name="Open a copy").all()
    expect(right).to_have_attribute("aria-disabled", "true")
    wrong.click()
    run_in_terminal(page, "cat /testbed/calc/__init__.py", "return a * b")
    page.goto(f"{page.url.removesuffix('terminal')}files?path=/testbed/calc/__init__.py")
    expect(page.locator("main")).to_contain_text("return a * b")
    assert problems == []


def test_the_gateway_joins_an_export_of_many_parts(crew):
    keys = [f"n{number}" for number in range(120)]
    crew.api.post("/runs/long/rollouts", json={"rollouts": [scored(key, 1) for key in keys]}).raise_for_status()
    for answer in (crew.api.get("/runs/long/export"), crew.get("viewer", "runs/long/export")):
        assert [json.loads(line)["id"] for line in answer.raise_for_status().text.splitlines()] == keys
        assert "X-Next-Token" not in answer.headers
    assert crew.api.get("/runs/nosuch/export").json()["code"] == 404
    crew.api.delete("/runs/long").raise_for_status()
