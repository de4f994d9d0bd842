import sys
from unittest.mock import MagicMock

import pytest

from aenv_site.provision import cache
from tests.cli.support import Cli
from tests.tasksets.support import install
from tests.templates.conftest import busybox, registry  # noqa: F401

# What swebench imports to download data and to drive containers. Its parsers and test scripts use none of it.
SWEBENCH_UNUSED = (
    *("bs4", "chardet", "datasets", "docker", "docker.errors", "docker.models", "docker.models.containers", "dotenv"),
    *(
        "fastcore",
        "fastcore.net",
        "fastcore.xtras",
        "ghapi",
        "ghapi.core",
        "modal",
        "modal.container_process",
        "modal.io_streams",
    ),
    *("tenacity", "tqdm", "tqdm.auto"),
)


@pytest.fixture
def aenv(gvisor, tmp_path):
    return Cli(tmp_path, {**gvisor.connection.environment(), "XDG_STATE_HOME": ""})


@pytest.fixture
def swebench(request, monkeypatch):
    """The real package, in the version that the test names, without its large dependencies."""
    wanted = [f"swebench=={request.param}", "unidiff==0.7.5"]
    folder = cache.ensure(f"test-swebench-{request.param}", wanted, lambda output, _: install(output, wanted))
    monkeypatch.syspath_prepend(folder)
    for name in SWEBENCH_UNUSED:
        monkeypatch.setitem(sys.modules, name, MagicMock())
    yield request.param
    for name in [name for name in sys.modules if name.partition(".")[0] in ("swebench", "unidiff")]:
        del sys.modules[name]
