"""Debian's Docker in a microVM."""

import httpx
import pytest
from e2b import Sandbox

from tests.support.waiting import wait_until
from tests.templates.images import Build, Image, busybox_layer
from tests.templates.layers import file, symlink, tar

pytestmark = [pytest.mark.firecracker, pytest.mark.soak_in_emulation]

# It counts its requests in memory, so a container that was started again would show.
SERVER = r"n=0; while n=$((n + 1)); do printf 'HTTP/1.0 200 OK\n\n%s' $n | busybox nc -l -p 80 >/dev/null; done"
START = """
docker import /busybox.tar box
docker network create pair
docker run -d --name server --network pair --restart always -p 8080:80 -v /server.sh:/s box sh /s
docker run -d --name client --network pair box sleep 9999
"""
ASK = "docker exec client busybox nc server 80 | tail -1"
APPLETS = ("cat", "grep", "rm", "sleep", "tail")


def template(instance, docker_layer, *files, **recipe):
    own = tar(
        file("busybox.tar", busybox_layer()),
        file("server.sh", SERVER.encode()),
        *(symlink(f"usr/bin/{name}", "/.aenv/bin/busybox") for name in APPLETS),
        *files,
    )
    with instance.client() as api:
        build = Build(api, memoryMB=1024)
        return build.start(fromArchive=build.upload(Image(docker_layer, own).layout()), **recipe).succeed().name


def output(sandbox, command, **options):
    """With its errors, so that a comparison shows what went wrong."""
    return sandbox.commands.run(f"({command}) 2>&1; true", timeout=600, request_timeout=600, **options).stdout.strip()


def test_containers_on_a_bridge_go_on_in_a_fork(firecracker, docker_layer):
    with Sandbox.create(template(firecracker, docker_layer), timeout=3000, allow_internet_access=False) as parent:
        seen = {"start": output(parent, f"({START}) >/dev/null"), "first": output(parent, ASK)}
        with parent.fork(timeout=3000)[0] as child:
            seen["child"] = output(child, f"{ASK}; echo; {ASK}").split()
            seen["parent"] = output(parent, ASK)
        headers = {"E2b-Sandbox-Id": parent.sandbox_id, "E2b-Sandbox-Port": "8080"}
        seen["published"] = httpx.get(firecracker.url, headers=headers, timeout=300).text
        output(parent, "docker exec client busybox nslookup -type=a outside.invalid")
        with firecracker.client() as api:
            seen["policed"] = "DNS lookup of outside.invalid" in api.get(f"/v2/sandboxes/{parent.sandbox_id}/logs").text
        seen["counted"] = output(parent, "cat /sys/fs/cgroup/docker/pids.current") != "0"

        parent.pause(keep_memory=False)
        parent.connect()
        seen["booted"] = output(parent, "docker ps -a --format '{{.Names}} {{.State}}'; docker info -f '{{.Driver}}'")
        log = output(parent, "tail -n 30 /.aenv/disk/docker/dockerd.log", user="root")
    assert seen == {
        "start": "",
        "first": "1",
        "child": ["2", "3"],
        "parent": "2",
        "published": "3",
        "policed": True,
        "counted": True,
        "booted": "client exited\nserver running\noverlay2",
    }, log


def test_a_start_command_uses_docker_and_a_user_can_replace_it(firecracker, docker_layer):
    config = file("etc/docker/daemon.json", b'{"hosts": ["unix:///var/run/docker.sock"], "data-root": "/data"}')
    start = "docker import /busybox.tar box && sudo rm /etc/aenv/sudo-users"
    name = template(firecracker, docker_layer, config, startCmd=start, readyCmd="! test -e /etc/aenv/sudo-users")
    replace = """
        kill $(cat /var/run/docker.pid)
        while test -e /var/run/docker.pid; do sleep 1; done
        : >/tmp/log; dockerd --label mine=1 >>/tmp/log 2>&1 &
        until grep -q 'API listen' /tmp/log; do kill -0 $! || { cat /tmp/log; break; }; sleep 1; done
        docker info -f '{{.Labels}} {{.Driver}} {{.DockerRootDir}}'
    """
    with Sandbox.create(name, timeout=3000) as sandbox:
        without_sudo = output(sandbox, "docker ps")
        images = output(sandbox, "docker images --format '{{.Repository}}'", user="root")
        replaced = output(sandbox, replace, user="root")
    assert (images, replaced) == ("box", "[mine=1] overlay2 /data")
    assert "permission denied" in without_sudo


def test_a_start_commands_own_dockerd_is_left_alone_and_a_failure_is_explained(firecracker):
    dockerd = b'#!/bin/sh\necho "$1" >>/tmp/calls\n[ "$1" = mine ] || { echo first; echo no good >&2; exit 3; }\n'
    files = (file("bin/dockerd", dockerd, mode=0o755), file("bin/begin", b"#!/bin/sh\ndockerd mine\n", mode=0o755))
    with firecracker.client() as api:
        build = Build(api)
        archive = build.upload(Image(busybox_layer(), tar(*files)).layout())
        build.start(fromArchive=archive, startCmd="sudo begin", readyCmd="test -s /tmp/calls").succeed()
        with Sandbox.create(build.name, timeout=3000) as sandbox:
            assert output(sandbox, "cat /tmp/calls") == "mine"
            sandbox.pause(keep_memory=False)
            sandbox.connect()
            logs = f"/v2/sandboxes/{sandbox.sandbox_id}/logs"
            wait_until(lambda: "dockerd.log ends: no good" in api.get(logs).text, 300, "the reason")
            assert output(sandbox, "cat /tmp/calls").split() == ["mine", "--host"]
