"""Compose stacks in real sandboxes."""

import asyncio
import signal
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from e2b import PtySize, SandboxException
from e2b_code_interpreter import Sandbox

from hostagent.runtimes.gvisor.control import Control
from hostagent.runtimes.gvisor.memory import without_daemons
from tests.services.stacks import build_image, inside, run, service, start_build, states
from tests.support.node import NodeHost
from tests.support.waiting import wait_until
from tests.templates.images import Build
from tests.templates.layers import file, folder, tar

SERVE = (
    "echo started; mkdir -p /www; echo hello > /www/index.html; httpd -p 127.0.0.1:81 -h /www; exec httpd -f -h /www"
)
# What root in main tries, and what that prints.
GUARDS = {
    "cat /proc/[0-9]*/{cmdline,environ} | grep -c 'http[d]\\|hunte[r]'": "0",
    "echo /proc/[0-9]*/{root,cwd,fd/*}/{.,..,../..,../../../..}/{services,lower,upper,www} | xargs ls -d 2>&-": "",
    "echo /.aenv/{layers,disk}/* /.aenv/run/{services,pids}* /dev/vd*": (
        "/.aenv/layers/* /.aenv/disk/* /.aenv/run/services* /.aenv/run/pids* /dev/vd*"
    ),
    "grep CapBnd /proc/self/status": "CapBnd:\t00000000a00405fb",
    "unshare -U id 2>&- || mount -t tmpfs x /tmp 2>&- || echo refused": "refused",
    "for f in sys/kernel/core_pattern sysrq-trigger; do (: > /proc/$f) 2>&1; done | grep -c Read-only": "2",
    "grep ' /sys ' /proc/mounts | cut -d' ' -f4 | cut -c-3": "ro,",
}
CLIMB = "import os; os.chdir('/'); os.chroot('bin'); os.chdir('../../..'); print(set(os.listdir()) - set(%r.split()))"


@pytest.mark.also_on_firecracker
def test_two_services_are_kept_apart_and_are_forked_with_their_connection(instance, api):
    db = service(
        "db", SERVE, env={"PASSWORD": "hunter2"}, aliases=["database"], ports=[{"target": 80, "published": 88}]
    )
    build = start_build(api, build_image(api), db, service("main")).succeed()
    with Sandbox.create(build.name, timeout=300 * instance.scale, **instance.sdk_options) as sandbox:
        printed = run(sandbox, "; echo --; ".join(GUARDS)).split("--")
        assert dict(zip(GUARDS, map(str.strip, printed), strict=True)) == GUARDS
        private = run(sandbox, "wget -qO- http://127.0.0.1:81/ 2>&-; wget -qO- http://db:81/ 2>&-")
        assert private == ("hello" if instance.runtime == "gvisor" else "")
        port = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "88"}
        assert httpx.get(api.base_url, headers=port, timeout=api.timeout).text == "hello\n"

        in_db = inside(sandbox, "db")
        assert run(in_db, "hostname; echo $PASSWORD") == "db\nhunter2"
        in_db.commands.run("nc -l -p 7000 -e cat", background=True, timeout=0)
        connect = "mkfifo /in /out; exec 3<>/in 4<>/out; until nc database 7000 <&3 >&4; do sleep 0.1; done"
        talking = sandbox.commands.run(connect, background=True, timeout=0)
        say = "until [ -p /out ]; do sleep 0.1; done; echo $E2B_SANDBOX_ID > /in; read answer < /out; echo $answer"
        assert run(sandbox, say) == sandbox.sandbox_id
        (forked,) = api.post(f"/sandboxes/{sandbox.sandbox_id}/fork", json={}).json()
        with Sandbox.connect(forked["sandbox"]["sandboxID"], **instance.sdk_options) as child:
            assert [run(child, say), run(sandbox, say)] == [child.sandbox_id, sandbox.sandbox_id]
        # Its stream has outlasted the checkpoint too.
        talking.kill()
        with pytest.raises(SandboxException, match="exited with code -1"):
            talking.wait()


@pytest.fixture(scope="module")
def image(gvisor):
    with gvisor.client() as api:
        return build_image(api)


@pytest.fixture(scope="module")
def template(gvisor, image):
    shared = {"volume": "shared", "target": "/shared"}
    seed = service("seed", "echo ran >> /shared/seed", volumes=[shared])
    db = service(
        "db",
        SERVE,
        dependsOn={"seed": "service_completed_successfully"},
        healthcheck={"test": ["CMD", "wget", "-qO-", "http://db/"], "intervalS": 0.5},
        restart="always",
        volumes=[shared, {"bind": "answers", "target": "/answers", "readOnly": True}],
    )
    binds = [
        {"bind": "work", "target": "/work"},
        {"bind": "work/data", "target": "/data"},
        {"bind": "work/conf/key", "target": "/deep/key"},
    ]
    main = service("main", "sleep 9999", dependsOn={"db": "service_healthy"}, volumes=[shared, *binds])
    files = tar(
        folder("answers"),
        file("answers/key", b"42"),
        folder("work"),
        folder("work/data"),
        file("work/conf/key", b"mine"),
    )
    with gvisor.client() as api:
        return start_build(api, image, main, db, seed, files=files, startCmd="wget -O /first http://db/").succeed().name


@pytest.fixture
def client(gvisor):
    with gvisor.client() as made:
        yield made


def kill_outer_daemon(instance, sandbox):
    """Returns the names of the processes that the node would choose from if memory ran out."""
    node = NodeHost(instance)
    name = node.cell_of(sandbox.sandbox_id)

    async def kill():
        control = Control(SimpleNamespace(name=name, run_folder=Path(f"/run/aenv/{node.tag}/cells/{name}")), 1)
        control._in_time = lambda _, work: work
        processes = await control.processes()
        (daemon,) = (each for each in processes if each.parent == 1 and each.argv[-1:] == ["guest"])
        await control.send_signal(signal.SIGKILL, daemon.pid)
        await control.close()
        return {process.name for process in without_daemons(processes)}

    return asyncio.run(kill())


def test_the_sdk_works_in_main_and_the_stack_outlasts_what_is_killed(gvisor, client, template):
    with Sandbox.create(template, envs={"GIVEN": "yes"}) as sandbox:
        path, db = f"/sandboxes/{sandbox.sandbox_id}", inside(sandbox, "db")
        healthy = {"main": False, "state": "running", "health": "healthy", "restarts": 0, "exitCode": None}
        assert states(client, sandbox) == {
            "seed": healthy | {"state": "exited", "health": None, "exitCode": 0},
            "db": healthy,
            "main": healthy | {"main": True, "health": None},
        }
        assert run(sandbox, "echo $GIVEN; cat /first /shared/seed; sudo id -u", user="user") == "yes\nhello\nran\n0"
        assert run(db, "echo [$GIVEN]", user="user") == "[]"
        assert run(db, "(: > /answers/key) 2>&- || echo to the log > /proc/1/fd/1") == ""
        assert client.get(f"{path}/services/db/logs").json() == {"text": "started\nto the log\n"}
        assert db.files.read("/answers/key") == "42"
        watcher = sandbox.files.watch_dir("/tmp")
        for content in ("small", "large" * 500_000):
            sandbox.files.write("/tmp/file", content)
        assert sandbox.files.read("/tmp/file") == content and not db.files.exists("/tmp/file")
        assert watcher.get_new_events()[0].name == "file"
        terminal = sandbox.pty.create(PtySize(24, 80))
        sandbox.pty.send_stdin(terminal.pid, b"[ -t 0 ] && exit\n")
        assert terminal.wait().exit_code == 0
        assert sandbox.run_code(CLIMB % run(sandbox, "ls -A /")).logs.stdout == ["set()\n"]
        assert (
            run(sandbox, "mkdir /data/x; cd -P /data/x; mv /work/data/x /work; ls ../../{services,answers} 2>&-") == ""
        )
        with pytest.raises(SandboxException, match=r"no service 'dv'. Its services are: seed, db, main"):
            run(inside(sandbox, "dv"), "id")
        assert client.get(f"{path}/services/dv/logs").status_code == 400

        run(sandbox, "kill -9 -1")
        wait_until(lambda: states(client, sandbox)["main"]["exitCode"] == 137)
        with pytest.raises(Exception, match=r"(?i)connection|reset"):
            run(sandbox, "kill -STOP 1; kill -9 1; sleep 9")
        assert run(sandbox, "echo $GIVEN; wget -qO- http://db/") == "yes\nhello"
        assert client.get(f"{path}/condition").json()["daemonRestarts"] == 1
        assert client.post(f"{path}/services/main/restart").json()["state"] == "running"

        victims = kill_outer_daemon(gvisor, sandbox)
        assert "httpd" in victims and "aenvd" not in victims
        wait_until(lambda: client.get(f"{path}/services").is_success and states(client, sandbox)["db"] == healthy)
        assert run(sandbox, "echo $GIVEN; cat /shared/seed; ps | grep -c 'slee[p]'") == "yes\nran\n1"
        run(db, "kill -9 -1")
        wait_until(lambda: states(client, sandbox)["db"] == healthy | {"restarts": 1})
        assert client.post(f"{path}/services/db/stop").json()["state"] == "exited"
        assert run(db, "ps | grep -c 'http[d]'") == "0"


def test_a_stack_boots_from_a_disk_on_which_main_has_laid_links(client, template):
    layer = Build(client)
    layer.start(fromFiles=layer.upload(tar(file("tool", b"mounted\n")))).succeed()
    with Sandbox.create(template, metadata={"aenv.mounts": f"/opt/kit={layer.name}:rw"}) as sandbox:
        assert run(inside(sandbox, "db"), "ls /opt/kit 2>&-") == ""
        # At a boot, one of these is written, one is on the way to a volume's source, and one to its target.
        links = "rm /etc/hosts; ln -s /services/db/www/hosts /etc/hosts; mv /work/conf /work/old; "
        links += "ln -s ../answers /work/conf; mv /deep /old; ln -s /services/db/www /deep"
        assert run(sandbox, f"echo kept >> /opt/kit/tool; {links}") == ""
        client.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"memory": False}).raise_for_status()
        assert client.get(f"/sandboxes/{sandbox.sandbox_id}/services").status_code == 409
        sandbox.connect()
        wait_until(lambda: states(client, sandbox)["main"]["state"] == "running")
        printed = run(sandbox, "cat /opt/kit/tool /shared/seed; wget -qO- http://db/; cat /deep/key")
        assert printed.split() == ["mounted", "kept", "ran", "ran", "hello"]
        assert run(inside(sandbox, "db"), "ls /www") == "index.html"


def test_a_service_that_finds_its_port_taken_fails_the_build_with_its_line_and_log(client, image):
    check = {"test": ["CMD-SHELL", "wget -O- http://first/ 2>&1 | grep 404"], "intervalS": 0.1, "retries": 99}
    first = service("first", "exec httpd -f", healthcheck=check)
    second = service("main", "exec httpd -f", line=7, dependsOn={"first": "service_healthy"})
    message = start_build(client, image, first, second).fail()["message"]
    assert "compose.yaml, line 7: service 'main' exited with status 1.\nThe end of its log:\nhttpd: bind" in message
    assert "Other services listen on these ports: 80 (first). On gVisor" in message


def test_a_plain_sandbox_has_no_services(sandbox, api):
    assert states(api, sandbox) == {}
    with pytest.raises(SandboxException, match=r"no service 'db'. It is not a Compose stack"):
        inside(sandbox, "db").files.write("/tmp/misplaced", "text")
    assert not sandbox.files.exists("/tmp/misplaced")
    elsewhere = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49999", "X-Aenv-Service": "db"}
    for url, headers in ((api.base_url, elsewhere), (sandbox.download_url("/etc/hosts"), {"X-Aenv-Service": "db"})):
        assert "X-Aenv-Service works only for commands and files" in httpx.get(url, headers=headers).json()["message"]
