"""Fixtures that give tests real instances, and the rules of a run."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack

import django
import e2b.connection_config
import pytest
from e2b_code_interpreter import Sandbox

from aenv.connection import Connection
from aenv_site.provision import host
from tests.cluster.rig import Cluster
from tests.provision import firecracker_binaries
from tests.support import selection
from tests.support.instance import Instance, plain_environment

SDK_REQUEST_TIMEOUT_S = e2b.connection_config.REQUEST_TIMEOUT

_open_instances = []


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run every test on every instance, and all of its rounds")


def pytest_configure(config):
    resources = ExitStack()
    config.add_cleanup(resources.close)
    # So that a run that is told to end still tears its instances down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if config.getoption("numprocesses") and not hasattr(config, "workerinput"):
        # Only the workers stop. If this process stopped first, pytest-xdist would kill them during their teardown.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGTERM, _end_workers)
    inherited = plain_environment()
    os.environ.clear()
    os.environ.update({name: value for name, value in inherited.items() if name.lower() != "no_proxy"})
    os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1,localhost", inherited.get("no_proxy")]))
    # Until a fixture says otherwise the SDK points at a port of ours that refuses, and never at its public default.
    closed = resources.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{closed.getsockname()[1]}"
    os.environ.update(Connection(f"http://{address}", address, "e2b_" + "0" * 40).environment())
    # Whatever this machine's cores, so that a test can name the process that it stops.
    os.environ.update(AENV_GATEWAYS="1", AENV_WEB_PROCESSES="1")
    # For tests that import the Django apps.
    os.environ["AENV_DATA_DIR"] = resources.enter_context(tempfile.TemporaryDirectory(prefix="aenv-test-"))
    os.environ["DJANGO_SETTINGS_MODULE"] = "aenv_site.settings"
    django.setup()


def _end_workers(*_):
    for pid in subprocess.run(["pgrep", "--parent", str(os.getpid())], capture_output=True).stdout.split():
        os.kill(int(pid), signal.SIGTERM)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    # Before pytest applies -m, and before pytest-xdist reads the groups.
    selection.choose(config, items)
    ordered = selection.in_order(items, in_parallel=hasattr(config, "workerinput"))
    yield
    # pytest has by now sorted them by their fixtures' parameters, which would interleave the files.
    items.sort(key={item: place for place, item in enumerate(ordered)}.get)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"No test may be skipped or expected to fail: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    if report.failed:
        for running in _open_instances:
            report.sections.append((f"{running.runtime} instance in {running.home}", running.log_tails()))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"No test file may be skipped: {report.longrepr}"
    return report


def _make_instance(stack, runtime="gvisor", env=None, **options):
    emulated = runtime == "firecracker" and not host.virtualisation()[0]
    if runtime == "firecracker":
        env = {**firecracker_binaries.ensure(), **(env or {})}
    return _owned(stack, Instance(runtime=runtime, emulated=emulated, env=env, **options))


def _owned(stack, made):
    _open_instances.append(made)
    stack.callback(made.close)
    stack.callback(_open_instances.remove, made)
    return made


def _use(instance):
    instance.point_sdk_here()
    e2b.connection_config.REQUEST_TIMEOUT = SDK_REQUEST_TIMEOUT_S * instance.scale
    return instance


def _shared_instance(runtime):
    with ExitStack() as stack:
        env = {
            "AENV_BUILTIN_TEMPLATES": "base",
            "AENV_PRIVATE_REGISTRIES": "http://127.0.0.1:*",
            "AENV_USAGE_INTERVAL_S": "3",
            "AENV_SELF_CHECK": "true" if runtime == "gvisor" else "false",
        }
        yield _use(_make_instance(stack, runtime, env).start())


@pytest.fixture(scope="session")
def live():
    """Every fixture that starts an instance takes this one. A test that needs it, through any fixture, is slow."""


@pytest.fixture(scope="session")
def gvisor(live):
    """The run's shared instance on gVisor. Leave its processes and settings alone."""
    yield from _shared_instance("gvisor")


@pytest.fixture(scope="session")
def firecracker(live):
    """The same on Firecracker. A test that names it needs the `firecracker` marker."""
    yield from _shared_instance("firecracker")


@pytest.fixture(scope="session")
def cluster(live):
    """Two replicas and two gVisor nodes, on PostgreSQL, Redis and S3. A test that names it needs the marker."""
    with ExitStack() as stack:
        yield _use(_owned(stack, Cluster()).start())


@pytest.fixture
def start_cluster(live):
    """Gives the test a cluster of its own."""
    with ExitStack() as stack:
        yield lambda nodes=("a", "b"), **options: _use(_owned(stack, Cluster(**options)).start(nodes))


@pytest.fixture(scope="session", params=["gvisor", selection.repeat_on("cluster"), selection.repeat_on("firecracker")])
def instance(request, live):
    """The shared instance on gVisor, and then each other one that the test is repeated on: see `repeat_on`."""
    return _use(request.getfixturevalue(request.param))


def _private_instances():
    before = {name: value for name, value in os.environ.items() if name.startswith("E2B_")}
    with ExitStack() as stack:
        stack.callback(os.environ.update, before)

        def start(*, env=None, wait=True, **options):
            env = {"AENV_BUILTIN_TEMPLATES": "base", "AENV_SELF_CHECK": "false", **(env or {})}
            made = _make_instance(stack, env=env, **options)
            return _use(made.start()) if wait else made

        yield start


@pytest.fixture
def start_instance(live):
    """`start_instance(env=, flags=, runtime=)` gives the test an instance of its own and points the SDK at it.

    With `wait=False` it is not started yet.
    """
    yield from _private_instances()


@pytest.fixture(scope="module")
def start_module_instance(live):
    """`start_instance`, for a fixture that a file's tests share."""
    yield from _private_instances()


@pytest.fixture
def sandbox(instance):
    """A fresh sandbox of `base`, of the class that also has `run_code`."""
    made = Sandbox.create("base", timeout=300 * instance.scale, **instance.sdk_options)
    yield made
    made.kill()


@pytest.fixture
def api(instance):
    with instance.client() as client:
        yield client


@pytest.fixture(scope="session")
def soak(request):
    return request.config.getoption("--soak")
