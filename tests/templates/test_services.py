"""The builder's part in Compose stacks and in layers made of files. It runs in this process, and starts nothing."""

import hashlib
import json

import pytest
from django.test import Client

from aenv_common.store.joining import StoredFile
from aenv_common.store.publish import publish_file
from sandboxes.build_backend import Backend
from templates_app import cache, jobs
from templates_app.builder import workshop
from templates_app.builder.imaging import erofs
from templates_app.builder.imaging.tree import walk
from templates_app.builder.pipeline import run_build
from templates_app.models import Build, Upload
from tests.templates.images import Image
from tests.templates.layers import file, folder, listing, symlink, tar

DATABASE = Image(
    tar(folder("data", uid=70, mode=0o700), file("data/seed", b"rows"), folder("data/logs"), file("data/logs/a", b"1")),
    Entrypoint=["enter"],
    Cmd=["serve"],
    Env=["A=image", "B=image"],
    User="70",
    Healthcheck={"Test": ["CMD-SHELL", "ping"], "Interval": 2_000_000_000, "Retries": 7},
)
APP = Image(tar(file("app.py", b"print()")), WorkingDir="/app")


class Builds:
    def __init__(self, team, scratch):
        self.api, self.scratch = Client(headers={"X-API-Key": team.issue_key("test")}), scratch

    def upload(self, content):
        files_hash = hashlib.sha256(content).hexdigest()
        assert self.api.get(f"/templates/{self.reserve('uploads')['templateID']}/files/{files_hash}").status_code == 201
        self.scratch.write_bytes(content)
        cache.complete_upload(Upload.objects.get(hash=files_hash), publish_file(workshop.object_store(), self.scratch))
        return files_hash

    def reserve(self, name):
        return self.api.post("/v3/templates", {"name": name}, content_type="application/json").json()

    def ask(self, name, **recipe):
        self.reserved = self.reserve(name)
        path = f"/v2/templates/{self.reserved['templateID']}/builds/{self.reserved['buildID']}"
        return self.api.post(path, recipe, content_type="application/json")

    def make(self, name, **recipe):
        answer = self.ask(name, **recipe)
        assert answer.status_code == 202, answer.json()
        jobs.claim_next().run(run_build)
        return Build.objects.get(id=self.reserved["buildID"])

    def stack(self, *services, **more):
        return self.make("stack", fromServices={"services": services, **more})


@pytest.fixture
def builds(team, settings, tmp_path, monkeypatch):
    settings.AENV_DATA_DIR, settings.AENV_STORE_URL = tmp_path, (tmp_path / "store").as_uri()
    builds = Builds(team, tmp_path / "upload")
    builds.warmed = []
    monkeypatch.setattr(Backend, "warm", lambda _, build: builds.warmed.append(build.template.name))
    for name, image in (("database", DATABASE), ("app", APP)):
        builds.make(name, fromArchive=builds.upload(image.layout()), dockerDefaults=True)
    return builds


def main(**fields):
    return {"name": "main", "template": "app", **fields}


def db(**fields):
    return {"name": "db", "template": "database", "line": 9, **fields}


def tree_of(build):
    assert build.status == "ready", build.failure
    return erofs.read_tree(StoredFile(workshop.object_store(), build.root_stack))


def described(build):
    description = json.loads(listing(walk(tree_of(build)))["etc/aenv/services.json"])
    return {service["name"]: service for service in description["services"]}


def test_a_stack_is_one_root_with_a_folder_for_each_service(builds):
    build = builds.stack(main(dependsOn={"db": "service_healthy"}, env={"C": "own"}), db(env={"B": "own"}))

    files = listing(walk(tree_of(build)))
    assert (files["services/main/app.py"], files["services/db/data/seed"]) == (b"print()", b"rows")
    assert (build.services, build.user, build.workdir, build.env) == (["main", "db"], "root", "/app", {"C": "own"})
    assert builds.warmed == ["stack"]
    assert list(described(build)) == ["db", "main"]
    timing = {"interval_s": 2, "timeout_s": 30, "retries": 7, "start_period_s": 0, "start_interval_s": 5}
    assert described(build)["db"] == {
        "name": "db",
        "line": 9,
        "hostname": "db",
        "aliases": [],
        "ports": [],
        "volumes": [],
        "depends_on": {},
        "argv": ["enter", "serve"],
        "user": "70",
        "workdir": "/",
        "env": {"A": "image", "B": "own"},
        "healthcheck": {"argv": ["/bin/sh", "-c", "ping"], **timing},
        "restart": "no",
        "max_restarts": None,
    }


def test_a_service_overrides_its_image_by_dockers_rules(builds):
    builds.make("child", fromTemplate="database")
    services = described(
        builds.stack(
            main(),
            db(name="command", command=["other"], healthcheck={"retries": 1}),
            db(name="entrypoint", entrypoint=["own"], healthcheck={"test": ["NONE"]}),
            db(name="cleared", entrypoint=[], command=["alone"], healthcheck={"test": ["CMD", "true"]}),
            db(name="inherited", template="child"),
        )
    )
    assert {name: service["argv"] for name, service in services.items()} == {
        "main": [],
        "command": ["enter", "other"],
        "entrypoint": ["own"],
        "cleared": ["alone"],
        "inherited": ["enter", "serve"],
    }
    checks = {name: service["healthcheck"] for name, service in services.items()}
    assert (checks["command"]["argv"][-1], checks["command"]["retries"]) == ("ping", 1)
    assert (checks["cleared"]["argv"], checks["cleared"]["interval_s"]) == (["true"], 2)
    assert checks["entrypoint"] is checks["main"] is None


def test_a_build_can_start_its_images_entrypoint(builds):
    builds.make("child", fromTemplate="database")
    arguments = ["sh", "-c", "sleep 9"]
    assert builds.make("a", fromTemplate="child", entrypointArgs=arguments).start_command == "enter sh -c 'sleep 9'"
    assert builds.make("b", fromTemplate="child", entrypointArgs=arguments, startCmd="own").start_command == "own"
    assert builds.make("c", fromTemplate="app", entrypointArgs=arguments).start_command is None
    assert builds.warmed == ["a", "b"]


def test_a_volume_starts_with_the_files_and_owner_of_the_folder_that_it_covers(builds):
    shared, anonymous = {"volume": "shared", "target": "/data/"}, {"target": "/data/logs"}
    bound = {"bind": "sql/init.sql", "target": "/init.sql", "readOnly": True}
    upload = builds.upload(tar(file("sql/init.sql", b"select")))
    build = builds.stack(main(volumes=[shared]), db(volumes=[anonymous, bound, shared]), filesHash=upload)

    volumes, files = described(build)["db"]["volumes"], listing(walk(tree_of(build)))
    assert [(each["target"], each["read_only"]) for each in volumes] == [
        ("/data", False),
        ("/data/logs", False),
        ("/init.sql", True),
    ]
    data, logs, script = (each["source"][1:] for each in volumes)
    assert (files[f"{data}/seed"], files[f"{logs}/a"], files[script]) == (b"rows", b"1", b"select")
    assert described(build)["main"]["volumes"][0]["source"] == f"/{data}"
    # The service that has only the shared volume must not get what the anonymous one holds.
    assert f"{data}/logs/a" not in files
    folder = tree_of(build).children["volumes"].children["shared"]
    assert (folder.uid, folder.mode & 0o777) == (70, 0o700)


def test_what_only_the_images_show_to_be_wrong_fails_the_build_with_its_line(builds):
    builds.make("started", fromTemplate="app", startCmd="serve")
    upload = builds.upload(tar(symlink("link", "/services/main"), file("plain")))
    for wrong, words in (
        (db(template="app"), "no CMD or ENTRYPOINT"),
        (db(template="started"), "has a start or ready command"),
        (db(dependsOn={"main": "service_healthy"}), "has no health check"),
        (db(healthcheck={"test": ["ping"]}), "CMD or CMD-SHELL"),
        (db(volumes=[{"target": "/data/seed"}]), "is a file"),
        (db(volumes=[{"bind": "missing", "target": "/x"}]), "'missing' is missing"),
        (db(volumes=[{"bind": "link", "target": "/x"}]), "symbolic link"),
    ):
        failure = builds.stack(main(), wrong, filesHash=upload).failure
        assert failure.startswith("compose.yaml, line 9: service db: ") and words in failure


def test_a_stack_that_makes_no_sense_is_refused_at_once(builds):
    published = [{"target": 80, "published": 8080}]
    for services, words in (
        ([db()], "no service 'main'"),
        ([main(), main(name="MAIN")], "main is given twice"),
        ([main(dependsOn={"db": "service_started"})], "no service 'db'"),
        ([main(dependsOn={"db": "service_started"}), db(dependsOn={"main": "service_started"})], "wait for each"),
        ([main(ports=published), db(ports=published)], "8080/tcp is given twice"),
        ([main(), db(name="../main")], "Use letters"),
        ([main(volumes=[{"bind": "../services/db", "target": "/x"}])], "without `..`"),
        ([main(volumes=[{"volume": "..", "target": "/x"}])], "Use letters"),
        ([main(volumes=[{"target": "/x/../proc/1"}])], "Nothing can be mounted"),
        ([main(volumes=[{"target": "/x"}, {"target": "/x/"}])], "/x is given twice"),
        ([main(privileged=True)], "privileged"),
        ([main(name=f"s{number}") for number in range(33)], "32"),
    ):
        answer = builds.ask("stack", fromServices={"services": services})
        assert answer.status_code == 400 and words in answer.json()["message"]
    steps = [{"type": "RUN", "args": ["true"]}]
    assert "no steps" in builds.ask("stack", fromServices={"services": [main()]}, steps=steps).json()["message"]


def test_a_stack_is_no_base_and_no_source_of_files(builds):
    builds.stack(main(), db())
    copy = {"type": "COPY", "args": ["/services/db", "/"], "fromTemplate": "stack"}
    assert "is a Compose stack" in builds.make("a", fromTemplate="stack").failure
    assert "is a Compose stack" in builds.make("b", fromTemplate="app", steps=[copy]).failure
    assert "is a Compose stack" in builds.stack(main(template="stack")).failure


def test_a_template_of_files_has_those_and_no_others(builds):
    content = tar(file("bin/tool", b"#!"), file(".wh.kept", b"x"), file(".aenv", b"y"))
    build = builds.make("kit", fromFiles=builds.upload(content))
    assert listing(walk(tree_of(build))) == {"bin": None, "bin/tool": b"#!", ".wh.kept": b"x", ".aenv": b"y"}
    assert builds.warmed == []
