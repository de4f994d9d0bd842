"""A task laid out as SWE-bench's are: a root-owned /testbed, and an environment that only root's profile activates."""

import importlib.metadata
from contextlib import contextmanager

from aenv.rollouts import PatchTests, Task
from tests.templates.images import Build
from tests.templates.layers import file, tar

PACKAGES = ("pytest", "pluggy", "iniconfig", "packaging", "pygments")
SOURCE = """\
def add(a, b):
    return a - b


def double(a):
    return 2 * a
"""
OLD_TESTS = """\
from calc import add, double
from helpers import same


def test_double():
    assert same(double(2), 4)
"""
NEW_TESTS = (
    OLD_TESTS
    + """

def test_add():
    assert same(add(2, 3), 5)
"""
)
SETUP = """
set -e
cd /testbed
mkdir /opt/env/bin
printf '#!/bin/sh\\nexec python3 -m pytest "$@"\\n' > /opt/env/bin/pytest
chmod +x /opt/env/bin/pytest
echo 'export PATH=/opt/env/bin:$PATH PYTHONPATH=/opt/env/lib' > /root/.bashrc
. /root/.bashrc
git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm start
pytest
"""
FIX = "sed -i 's/a - b/a + b/' /testbed/calc/__init__.py"
GRADER = PatchTests(
    "pytest",
    repo="/testbed",
    files={"tests/test_calc.py": NEW_TESTS},
    must_pass=["tests/test_calc.py::test_add", "tests/test_calc.py::test_double"],
)
# The same bug with no pytest to set up or to start, for tests that are about the platform and not about the runner.
WITHOUT_PYTEST = Task(
    "calc",
    user="root",
    cwd="/testbed",
    files={"calc/__init__.py": SOURCE},
    grader=PatchTests(
        "python3 -S check.py",
        repo="/testbed",
        files={"check.py": "from calc import add\nprint(add(2, 3))\n"},
        must_pass=["add"],
        parse=lambda output: {"add": output == "5\n"},
    ),
)


@contextmanager
def set_up_once(instance):
    """Yields the task on a template that has its files. As a set-up's writes, each grading would copy them all."""
    files = {
        "testbed/.gitignore": b"build/\n*.log\n",
        "testbed/calc/__init__.py": SOURCE.encode(),
        "testbed/tests/helpers.py": b"def same(a, b):\n    return a == b\n",
        "testbed/tests/test_calc.py": OLD_TESTS.encode(),
    }
    for path in (path for name in PACKAGES for path in importlib.metadata.files(name)):
        if not is_unused(str(path)):
            files[f"opt/env/lib/{path}"] = path.locate().read_bytes()
    with instance.client() as api:
        build = Build(api, memoryMB=512)
        upload = build.upload(tar(*(file(path, content) for path, content in files.items())))
        steps = [
            {"type": "COPY", "args": [".", "/", "root"], "filesHash": upload},
            {"type": "RUN", "args": [SETUP, "root"]},
        ]
        build.start(fromTemplate="base", steps=steps).succeed()
        yield Task("calc", build.name, user="root", cwd="/testbed", grader=GRADER)
        api.delete(f"/templates/{build.name}").raise_for_status()


def is_unused(name):
    lexers = ("__init__.py", "_mapping.py", "diff.py", "python.py")
    return (
        name.startswith("..")
        or name.endswith(".pyc")
        or (name.startswith("pygments/lexers/") and not name.endswith(lexers))
    )
