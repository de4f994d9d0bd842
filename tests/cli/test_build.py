import codecs
import gzip
import json

import pytest
from e2b import Sandbox

from hostagent.guest.sudo import STAND_IN
from tests.support.proxy import Proxy
from tests.tasksets.support import write_harbor
from tests.templates.images import Image, busybox_layer, new_name
from tests.templates.layers import file, tar
from tests.templates.registries import run_registry

pytestmark = pytest.mark.slow

DOCKERFILE = """\
# syntax=docker/dockerfile:1
arg BASE
from $BASE as builder
arg WORD=default
workdir /out
copy --chmod=750 src/ ./
run echo "$WORD as $(whoami)" > built.txt \\
  # a comment inside
  && ln -s built.txt link.txt
run <<END
#!/bin/sh
echo script > script.txt
/.aenv/bin/busybox chown 7:8 script.txt
END

from $BASE
env PATH=/app:$PATH PRICE='$5'
copy --from=builder /out/*.txt /out/tool /app/
add bundle.tgz /app/
copy --chown=user <<END /app/inline
costs $PRICE
END
user user
cmd ["sh", "-c", "echo started > /tmp/started"]
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    with run_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry.push(new_name(), Image(busybox_layer(), Env=["PATH=/bin:/from-image"]))


def run_in(gvisor, template, command):
    with Sandbox.create(template, **gvisor.sdk_options) as sandbox:
        return sandbox.commands.run(command).stdout.splitlines()


def test_a_multi_stage_dockerfile_saved_on_windows_builds_and_is_then_cached(gvisor, aenv, image, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/tool").write_text("#!/bin/sh\necho tool ran\n")
    (tmp_path / "src/secret.txt").touch()
    (tmp_path / ".dockerignore").write_text("**/secret*\n")
    (tmp_path / "bundle.tgz").write_bytes(gzip.compress(tar(file("unpacked", b"from the bundle\n"))))
    (tmp_path / "Dockerfile").write_bytes(codecs.BOM_UTF8 + DOCKERFILE.replace("\n", "\r\n").encode())
    name = new_name()
    build = ["build", ".", "--name", name, "--build-arg", f"BASE={image}", "--build-arg", "WORD=given"]

    assert aenv.json(*build)[0]["status"] == "ready"
    look = 'cd /app; echo * "$PATH" "[$WORD]" $(whoami); cat built.txt link.txt inline unpacked /tmp/started'
    assert run_in(gvisor, name, f"{look}; stat -c '%u:%g %a' script.txt tool") == [
        "built.txt inline link.txt script.txt tool unpacked /app:/bin:/from-image [] user",
        *["given as root", "given as root", "costs $5", "from the bundle", "started"],
        *["7:8 644", "0:0 750"],
    ]

    again = aenv.run(*build)
    titles = [line for line in again.stderr.decode().splitlines() if "] " in line]
    assert again.returncode == 0
    assert len(titles) == 10 and all(title.startswith("CACHED") for title in titles)
    aenv("template", "delete", name)
    assert name not in aenv("templates", "list")


def test_a_failed_step_is_named_by_its_line(aenv, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM scratch\n\nRUN echo the cause; exit 3\n")
    name = new_name()
    done = aenv.run("build", "Dockerfile", "--name", name)
    *log, last = done.stderr.decode().splitlines()
    assert (done.returncode, last) == (1, "aenv: Dockerfile, line 3: RUN failed: exit status 3.")
    assert "the cause" in log
    assert aenv.run("template", "watch", name).returncode == 1
    aenv("template", "rm", name)


def test_a_list_is_pulled_whole_though_one_image_fails(gvisor, aenv, image, tmp_path):
    saved, missing = new_name(), new_name()
    (tmp_path / f"{saved}.tar").write_bytes(Image(busybox_layer(), Env=["FROM=archive"]).layout())
    (tmp_path / "images.txt").write_text(f"{image.rpartition('/')[0]}/{missing}\n{image}\n{saved}.tar\n")
    done = aenv.run("pull", "--from-file", "images.txt")
    rows = json.loads(done.stdout)
    assert (done.returncode, [row["status"] for row in rows]) == (1, ["error", "ready", "ready"])
    assert run_in(gvisor, saved, "echo $FROM") == ["archive"]
    assert aenv.json("template", "watch", rows[1]["templateID"][:10])[0]["buildID"] == rows[1]["buildID"]
    aenv("template", "rm", missing, saved, rows[1]["templateID"])


def test_an_import_outlasts_a_stop_a_quota_and_an_outage_and_can_be_cancelled(aenv, tmp_path):
    names, outage = [new_name() for _ in range(3)], [(503, {})] * 3
    with run_registry(tmp_path) as registry, Proxy(registry.address) as proxy:
        for name in names:
            registry.push(name, Image(tar(file(name))))
        (tmp_path / "images.txt").write_text("".join(f"{proxy.address}/{name}\n" for name in names))
        write_harbor(tmp_path / "task", {"task.toml": f'environment.docker_image = "{proxy.address}/{names[0]}"'})

        def pull(*more):
            proxy.reset_counts()
            return [row["buildID"] for row in aenv.json("pull", "--from-file", "images.txt", *more)]

        def fail_one_build(request):
            is_chosen = names[0] in request.path and outage and request.method == "GET" and "blobs" in request.path
            return outage.pop() if is_chosen else None

        proxy.rules.append(fail_one_build)
        proxy.limit("GET", f"/({names[1]}|{names[2]})/manifests/", requests=1, period_s=4)
        started, finished = pull("--detach"), pull()
        assert [before == after for before, after in zip(started, finished, strict=True)] == [False, True, True]
        assert (pull(), proxy.count()) == (finished, 0)
        assert not set(pull("--refresh")) & set(finished) and proxy.count("GET", "/manifests/") == 0
        (task,) = aenv.json("tasks", "pull", "task")
        assert (task["task"], task["status"]) == ("task", "ready")

        proxy.rules[:] = [lambda _: (429, {"Retry-After": 3600})]
        pull("--user", "other", "--detach")
        aenv("template", "cancel", *names)
        assert aenv.run("template", "watch", names[0]).stderr.decode().endswith(f"{names[0]} was cancelled.\n")
    aenv("template", "rm", *names, task["name"])


def test_a_pulled_image_runs_as_in_docker_and_gets_no_sudo(gvisor, aenv, tmp_path):
    """Laid out like SWE-bench's: no USER, and an environment that root's profile activates."""
    files = tar(
        file("etc/passwd", b"root:x:0:0::/root:/bin/bash\napp:x:1500:1500::/srv:/bin/sh\n"),
        file("etc/group", b"root:x:0:\napp:x:1500:\nstaff:x:50:app\n"),
        file("root/.profile", b". ~/.bashrc\n"),
        file("root/.bashrc", b"PATH=/opt/env/bin:$PATH\n"),
    )
    task, plain, other = (new_name() for _ in range(3))
    for name, config in ((task, {"WorkingDir": "/testbed/"}), (plain, {}), (other, {"User": "7:8"})):
        (tmp_path / f"{name}.tar").write_bytes(Image(busybox_layer(), files, Env=["PATH=/bin"], **config).layout())
    look = "echo $(id -u) $(id -G) $HOME $PWD $PATH $(command -v sudo)"

    aenv("pull", f"{task}.tar", f"{other}.tar")
    assert run_in(gvisor, other, look) == ["7 8 / / /bin"]
    with Sandbox.create(task, **gvisor.sdk_options) as sandbox:
        assert sandbox.commands.run(f"{look}; rm -r /testbed").stdout == "0 0 /root /testbed /opt/env/bin:/bin\n"
        assert sandbox.commands.run("pwd; mkdir /testbed").stdout == "/root\n"
        assert sandbox.commands.run("pwd").stdout == "/testbed\n"
        refused = sandbox.commands.run(f"{STAND_IN} id -u 2>&1; ls /etc/sudoers.d; true", user="user").stdout
        assert refused == "sudo: user may not use sudo: /etc/aenv/sudo-users lists who may\n"

    aenv("pull", f"{plain}.tar", f"{other}.tar", "--user", "app")
    for name in (plain, other):
        assert run_in(gvisor, name, look) == ["1500 1500 50 /srv / /bin"]
    assert b"--user takes USER or USER:GROUP" in aenv.run("pull", f"{plain}.tar", "--user", "a b").stderr
    aenv("template", "rm", task, plain, other)


def test_an_image_starts_without_a_template_and_is_then_managed_by_its_listed_name(gvisor, aenv, image):
    assert "has no tag 'missing'" in aenv.run("start", "-d", f"docker://{image}:missing").stderr.decode()
    assert "Write docker://" in aenv.error("start", "-d", "--pull", "base")
    sandbox_id = aenv("start", "-d", "--cpu", 1, f"docker://{image}").strip()
    assert aenv("exec", sandbox_id, "whoami") == "root\n"
    aenv("rm", sandbox_id)
    assert "in full" in aenv.error("template", "delete", f"docker://{image}")
    aenv("template", "delete", f"docker://{image}:latest", f"docker://{image}:missing")
    assert aenv.json("template", "list", "--prefix", f"docker://{image}") == []
