"""E2B's other clients, at pinned versions, installed once into the machine's cache."""

import shutil
import subprocess
import sys
from pathlib import Path

from aenv_site.provision import cache

HERE = Path(__file__).parent


def old_sdk():
    """A folder for PYTHONPATH that holds the last 1.x Python SDK."""

    def install(output, _scratch):
        options = ["--quiet", "--no-deps", "--root-user-action=ignore", "--target", output]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, "-r", HERE / "sdk-1.txt"], check=True)

    return cache.ensure("test-sdk-1", [sys.version, HERE / "sdk-1.txt"], install)


def node_modules():
    """Holds the JavaScript SDKs and the `e2b` command."""
    manifests = [HERE / "package.json", HERE / "package-lock.json"]

    def install(output, _scratch):
        for manifest in manifests:
            shutil.copy(manifest, output)
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run(["npm", "ci", *options], cwd=output, check=True)

    return cache.ensure("test-npm", manifests, install) / "node_modules"
