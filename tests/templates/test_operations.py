"""What needs an instance of its own: settings, dead workers and disk use."""

import os

import httpx
import pytest
from e2b import Sandbox, Template

from tests.api.support import node_holds, query, refusal
from tests.support.waiting import wait_until
from tests.templates import mirror
from tests.templates.images import Build, Image, busybox_layer, new_name
from tests.templates.layers import file, tar

pytestmark = pytest.mark.slow

LONG_AGO = "2000-01-01 00:00:00"


@pytest.fixture(scope="module")
def own(start_module_instance, registry, tmp_path_factory):
    with mirror.running(tmp_path_factory.mktemp("mirror")) as settings:
        mirrors = {"AENV_REGISTRY_MIRRORS": f"docker.io=http://{registry.address}"}
        # A spare cell keeps its template's image for as long as its pool lasts.
        yield start_module_instance(env=settings | mirrors | {"AENV_POOL_IDLE_S": "1"})


@pytest.fixture
def client(own):
    with own.client() as made:
        yield made


def run(command):
    return {"type": "RUN", "args": [command]}


def test_rounds_of_build_fork_kill_delete_and_collect_leave_nothing(own, client, soak):
    def holdings():
        tables = ("template", "build", "tag", "logline", "upload", "cachedstage")
        store = own.data_dir / "store"
        return {
            "rows": [len(query(own, f"SELECT * FROM templates_app_{table}")) for table in tables],
            "lists": [len(client.get(path).json()) for path in ("/templates", "/v2/sandboxes", "/snapshots")],
            "node": node_holds(own),
            "objects": {path for kind in ("packs", "layers") for path in (store / kind).rglob("*") if path.is_file()},
            "scratch": list(own.data_dir.glob("builds/work-*")),
        }

    def collect():
        own.python("from aenv_site.workers.collection import collect_now; collect_now(0)")

    wait_until(lambda: not query(own, "SELECT id FROM sandboxes_snapshot WHERE NOT stored"), 120, "base's upload")
    collect()
    before = holdings()
    for number in range(10 if soak else 2):
        build = Build(client)
        layer = tar(file("data", os.urandom(100_000)))
        if number % 5:
            build.start(fromArchive=build.upload(Image(busybox_layer(), layer).layout())).succeed()
        else:
            steps = [{"type": "COPY", "args": ["data", "/"], "filesHash": build.upload(layer)}]
            build.start(fromArchive=build.upload(Image(busybox_layer()).layout()), steps=steps).succeed()
            collect()
        with Sandbox.create(build.name, **own.sdk_options) as parent, parent.fork(count=1, timeout=600)[0] as child:
            assert child.commands.run("stat -c %s /data").stdout == "100000\n"
        client.delete(f"/templates/{build.name}").raise_for_status()
    wait_until(lambda: node_holds(own) == before["node"], 60, "the node to let go")

    def is_collected():
        # An upload that the node is still giving up keeps its chunks until a later collection.
        collect()
        return holdings()["objects"] <= before["objects"]

    wait_until(is_collected, 60, "the store to shrink back")
    assert holdings() == before


def test_a_build_whose_worker_dies_resumes_and_in_the_end_fails(own, client, registry):
    registry.push("library/tiny", Image(busybox_layer()))
    build = Build(client).start(fromImage="tiny", steps=[run("echo done once"), run("echo waiting; sleep 1000")])

    def expire_lease(attempts_so_far):
        expire = "UPDATE templates_app_build SET lease_until = ?, attempt = ? WHERE lease_until NOT NULL"
        query(own, expire, LONG_AGO, attempts_so_far)

    build.wait_for_line("waiting")
    own.kill_process("builder")
    expire_lease(attempts_so_far=1)
    wait_until(lambda: build.log().count("waiting") == 2, 120, "the build to resume")
    assert build.log().count("done once") == 1
    assert len(list(own.data_dir.glob("builds/work-*"))) == 1
    expire_lease(attempts_so_far=3)
    assert "worker died 3 times" in build.fail()["message"]


def test_a_build_that_is_never_started_fails(own, client):
    build = Build(client)
    query(own, "UPDATE templates_app_build SET created_at = ? WHERE status = 'waiting'", LONG_AGO)
    assert "never arrived" in build.fail()["message"]


def test_the_sdks_default_image_is_base_and_has_pip_and_apt_behind_a_private_mirror(own):
    template = (
        Template()
        .from_base_image()
        # Before anything is fetched, so that a fault here sends nothing to the public servers.
        .run_cmd(f"! grep -r debian.org /etc/apt/sources.list* && env -i /usr/bin/pip config list | grep {mirror.HOST}")
        .run_cmd("python -c 'print(6 * 7)' >answer")
        .pip_install("greeting")
        .run_cmd("apt-get update --allow-insecure-repositories", user="root")
        .run_cmd("apt-get install -y --allow-unauthenticated greeting", user="root")
    )
    name = new_name()
    Template.build(template, name, cpu_count=1, **own.sdk_options)
    with Sandbox.create(name, **own.sdk_options) as sandbox:
        seen = sandbox.commands.run("python -m greeting; cat /greeting; echo $NPM_CONFIG_REGISTRY")
        assert sandbox.commands.run("cat answer; git --version").stdout.startswith("42\ngit version")
    assert seen.stdout == f"from pip\nfrom apt\nhttps://{mirror.HOST}/npm/\n"


def test_the_operators_limits_hold(start_instance):
    instance = start_instance(env={"AENV_BUILD_TIMEOUT_S": "1", "AENV_IMAGE_LIMIT_MIB": "1"})
    with instance.client() as client:
        endless = Build(client).start(fromTemplate="base", steps=[run("sleep 1000")])
        assert "past its limit of 1 s" in endless.fail()["message"]
        alive = "SELECT id FROM sandboxes_sandbox WHERE state != 'ended'"
        wait_until(lambda: not query(instance, alive), what="the build's sandbox to end")

        link = client.get(f"/templates/{endless.template_id}/files/large").json()["url"]
        for content in (bytes(2**20 + 1), iter([bytes(2**20), b"x"])):
            assert "AENV_IMAGE_LIMIT_MIB" in refusal(httpx.put(link, content=content), 413)
