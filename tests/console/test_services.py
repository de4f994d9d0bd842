"""A real Compose stack in the console."""

import re

import pytest
from e2b import Sandbox

from tests.console.support import MARKUP
from tests.console.test_terminal import Screen
from tests.services.stacks import build_image, service, start_build

pytestmark = [pytest.mark.slow, pytest.mark.soak]


def start_stack(crew):
    services = [
        service("main", "sleep 9999"),
        service(
            "db",
            f"printf '\\033[32mready\\033[0m %s\\n' '{MARKUP}'; sleep 9999",
            healthcheck={"test": ["CMD", "hostname"], "intervalS": 0.5},
        ),
        service("seed", "echo seeded"),
    ]
    build = start_build(crew.api, build_image(crew.api), *services).succeed()
    return Sandbox.create(build.name, timeout=900, **{**crew.instance.sdk_options, "api_key": crew.key})


def test_services_have_states_logs_and_terminals_and_can_be_stopped(crew):
    at = f"sandboxes/{start_stack(crew).sandbox_id}"

    def states():
        page = crew.get("viewer", f"{at}/services").text
        return dict(re.findall(r'id="service-of-(\w+)".*?class="state \w+">(.*?)<', page, re.S))

    assert states() == {"main": "running", "db": "healthy", "seed": "exited with 0"}
    page = crew.get("viewer", f"{at}/services", service="db").text
    assert "ready &lt;img" in page and MARKUP not in page
    assert crew.get("viewer", f"{at}/services", service="seed", download=1).text == "seeded\n"
    for query, name in (("", "main"), ("?service=db", "db")):
        with crew.socket("member", f"{at}/terminal{query}") as socket:
            screen = Screen(socket)
            assert screen.shell == "new"
            screen.type("echo in $(hostname).\r")
            screen.read_until(f"in {name}.")

    assert crew.post("member", f"{at}/services/stop", service="db").status_code == 303
    assert states()["db"].startswith("exited")
    assert crew.post("member", f"{at}/services/restart", service="db").status_code == 303
    assert states()["db"] == "healthy"
    assert "sandbox.restart_service" in crew.get("viewer", "activity").text
