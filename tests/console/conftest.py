"""The console is the same on both runtimes, so these tests use the quicker one."""

import subprocess
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from aenv_site.provision import cache
from tests.api.conftest import local, play_node  # noqa: F401
from tests.console.isolation import isolated_chromium
from tests.console.support import Crew

AXE = "axe-core@4.14.1"
CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
]
BROWSER_TIMEOUT_MS = 90_000


@pytest.fixture
def api(gvisor):
    """In place of the shared fixture, which would repeat a test on Firecracker."""
    with gvisor.client() as client:
        yield client


@pytest.fixture
def signed_in(local):  # noqa: F811
    """`signed_in("viewer")` calls the console in this process, in the team `local`. An "operator" is in no team."""
    # pytest may load this file before Django is set up.
    from django.contrib.auth.models import User
    from django.test import Client

    from sandboxes.models import Membership, Team

    def sign_in(role):
        user, is_new = User.objects.get_or_create(username=role, is_superuser=role == "operator")
        if is_new and role != "operator":
            Membership.objects.create(team=Team.objects.get(name="local"), user=user, role=role)
        client = Client()
        client.force_login(user)
        return client

    return sign_in


@pytest.fixture(scope="module")
def crew(gvisor):
    with closing(Crew(gvisor)) as made:
        yield made


@pytest.fixture(scope="module")
def browser(gvisor, tmp_path_factory):
    """For one file only, because Playwright keeps an event loop running in the main thread."""
    expect.set_options(timeout=BROWSER_TIMEOUT_MS)
    with isolated_chromium(gvisor.port, tmp_path_factory.mktemp("browser")) as program, sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, gvisor):
    """The test fails if the browser's console gets an error, or a script opens an alert."""
    errors = []
    with closing(browser.new_context(base_url=gvisor.url, viewport={"width": 1360, "height": 850})) as context:
        context.set_default_timeout(BROWSER_TIMEOUT_MS)
        opened = context.new_page()
        opened.on("console", lambda message: message.type == "error" and errors.append(message.text))
        opened.on("pageerror", lambda error: errors.append(str(error)))
        opened.on("dialog", lambda dialog: (errors.append(f"alert: {dialog.message}"), dialog.dismiss()))
        yield opened
    assert errors == []


@pytest.fixture(scope="session")
def axe_source():
    def install(output, _scratch):
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run(["npm", "install", *options, "--prefix", output, AXE], check=True)

    return (cache.ensure("test-axe", [AXE], install) / "node_modules/axe-core/axe.min.js").read_text()
