"""Earlier releases, taken from this repository's history."""

import subprocess
from pathlib import Path

# Each release's commit. What it stored must open, and what its docs show must work, for good.
RELEASES = {"0.1.0": "8e90f49"}


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=Path(__file__).parents[2], capture_output=True)
    assert archive.returncode == 0, f"This clone lacks commit {commit}. Run `git fetch --unshallow`. {archive.stderr}"
    subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=folder, check=True)
