"""The JavaScript SDK and the `e2b` command, unmodified."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.gateway import clients
from tests.gateway.wildcard_dns import wildcard_dns

pytestmark = pytest.mark.slow


@pytest.fixture
def node(gvisor, tmp_path):
    """Runs Node.js where no public name resolves, so that nothing can check for updates or report home."""
    (tmp_path / "node_modules").symlink_to(clients.node_modules())
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "NO_COLOR": "1", **gvisor.connection.environment()}
    with wildcard_dns(tmp_path) as prefix:

        def run(*arguments, status=0):
            argv = [*prefix, "node", *arguments]
            done = subprocess.run(argv, env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            assert done.returncode == status, done.stdout + done.stderr
            return done.stdout

        yield run


def test_the_javascript_sdk(node, tmp_path):
    assert node(shutil.copy(clients.HERE / "tour.mjs", tmp_path)) == "toured\n"


def test_the_e2b_command(node, gvisor):
    def e2b(*arguments, **options):
        return node("node_modules/@e2b/cli/dist/index.js", *arguments, **options)

    def listed(state):
        return [row["sandboxId"] for row in json.loads(e2b("sandbox", "list", "--state", state, "--format", "json"))]

    assert "base" in e2b("template", "list")
    sandbox_id = re.search(r"\b[a-z0-9]{20,}\b", e2b("sandbox", "create", "base", "--detach"))[0]
    assert sandbox_id in listed("running")
    assert e2b("sandbox", "exec", sandbox_id, "echo kept > note; whoami") == "user\n"
    e2b("sandbox", "pause", sandbox_id)
    assert sandbox_id in listed("paused")
    e2b("sandbox", "resume", sandbox_id)
    assert e2b("sandbox", "exec", sandbox_id, "cat note; exit 7", status=7) == "kept\n"
    assert "paused" in e2b("sandbox", "logs", sandbox_id)
    e2b("sandbox", "kill", sandbox_id)
    with gvisor.client() as api:
        assert api.get(f"/sandboxes/{sandbox_id}").status_code == 404
