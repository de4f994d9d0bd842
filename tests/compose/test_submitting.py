"""What is sent for a stack and in which order, to a server that the test plays."""

import json

import httpx
import pytest

from aenv.building.submitting import Builder, BuildFailed
from aenv.client.api import Api
from aenv.connection import Connection
from tests.cli.support import Cli

STACK = """\
services:
  main: {build: .}
  db: {image: postgres}
  replica: {image: postgres}
"""


class Server:
    """Each build is ready at the first look, unless it is from the image `failing`."""

    def __init__(self, failing=None):
        self.failing, self.reserved, self.recipes, self.events = failing, [], {}, []
        self.api = Api(Connection("http://127.0.0.1", "127.0.0.1", "key"))
        self.api.http = httpx.Client(
            transport=httpx.MockTransport(lambda each: httpx.Response(200, json=self._answer(each)))
        )

    def _answer(self, request):
        if request.url.path == "/v3/templates":
            self.reserved.append(json.loads(request.content))
            return {"templateID": "t", "buildID": str(len(self.reserved)), "status": "waiting"}
        build_id = request.url.path.removesuffix("/status").rpartition("/")[2]
        if request.method == "POST":
            self.recipes[build_id] = json.loads(request.content)
            self.events.append(f"start {build_id}")
            return {}
        self.events.append(f"wait {build_id}")
        failed = self.failing and self.recipes[build_id].get("fromImage") == self.failing
        reason = {"message": "No such image.", "step": "base", "byPlatform": False, "cancelled": False}
        return {"status": "error" if failed else "ready", "logEntries": [], "reason": reason}


@pytest.fixture
def plan(project):
    project.write({"Dockerfile": "FROM gcc AS tools\nFROM python\nCOPY --from=tools /a /\nCMD serve"})
    return project.plan(STACK)


def test_images_are_built_once_each_and_side_by_side(plan):
    server = Server()
    Builder(server.api, quiet=True).build(plan, "shop:v1")
    assert ", ".join(server.events) == "start 1, start 2, wait 1, start 3, wait 2, wait 3, start 4, wait 4"
    assert [each.get("fromImage") for each in server.recipes.values()] == ["gcc", "postgres", "python", None]
    assert not any("startCmd" in each for each in server.recipes.values())
    assert [each["template"] for each in server.recipes["4"]["fromServices"]["services"]] == ["t:3", "t:2", "t:2"]
    assert [(each["name"], each["memoryMB"]) for each in server.reserved] == [("shop.stages", 1536)] * 3 + [
        ("shop:v1", 1536)
    ]


@pytest.mark.parametrize("no_cache", [False, True])
def test_processes_that_want_one_stack_ask_for_the_same_images(project, plan, no_cache):
    first, second = Server(), Server()
    for server, own_plan in ((first, plan), (second, project.plan(STACK))):
        Builder(server.api, no_cache=no_cache, quiet=True).build(own_plan, "shop", reuse_key="k", reuse=True)
    assert first.reserved == second.reserved
    assert len({each["name"] for each in first.reserved[:3] if each["reuse"]}) == (0 if no_cache else 3)


@pytest.mark.parametrize(("image", "place"), [("postgres", "compose.yaml, line 3"), ("python", "Dockerfile, line 2")])
def test_a_failed_image_is_named_by_its_own_file_and_line(plan, image, place):
    with pytest.raises(BuildFailed, match=f"{place}: No such image"):
        Builder(Server(failing=image).api, quiet=True).build(plan, "shop")


def test_options_for_the_other_kind_of_file_are_refused_before_the_server_is_needed(project):
    project.write({"compose.yaml": STACK, "app/Dockerfile": "FROM x"})
    aenv = Cli(project.folder, {})
    for flag in ("--build-arg", "--target", "--image"):
        assert f"{flag} is for a Dockerfile" in aenv.error("build", ".", "--name", "a", flag, "a=b")
    assert "--service is for a Compose file" in aenv.error("build", "app", "--name", "a", "--service", "a")
