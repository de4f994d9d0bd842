"""Names, tags, lists, teams and bad requests."""

import os
import uuid

import httpx
import pytest
from e2b import Sandbox, Template, TemplateException

from tests.api.support import new_team_key, query, refusal
from tests.support.waiting import wait_until
from tests.templates.images import Build, new_name
from tests.templates.layers import file, tar


def marked(mark):
    return {"fromTemplate": "base", "steps": [{"type": "ENV", "args": ["MARK", mark]}]}


def mark_of(instance, reference):
    with Sandbox.create(reference, **instance.sdk_options) as sandbox:
        return sandbox.commands.run("echo -n $MARK").stdout


@pytest.fixture(scope="module")
def stranger(gvisor):
    with gvisor.client() as made:
        made.headers["X-API-Key"] = new_team_key(gvisor, new_name())
        yield made


@pytest.mark.slow
def test_tags_and_build_ids_choose_a_build(gvisor, client):
    name, options = new_name(), gvisor.sdk_options
    first = Build(client, name).start(**marked("first")).succeed()
    second = Build(client, f"{name.upper()}:V2", tags=["next"]).start(**marked("second")).succeed()
    assert second.template_id == first.template_id
    references = [name, f"{name}:v2", f"{first.template_id}:{second.id}"]
    assert [mark_of(gvisor, reference) for reference in references] == ["first", "second", "second"]

    assert Template.assign_tags(f"{name}:v2", "default", **options).build_id == second.id
    assert mark_of(gvisor, name) == "second"
    Template.remove_tags(name, "v2", **options)
    assert {(tag.tag, tag.build_id) for tag in Template.get_tags(name, **options)} == {
        ("default", second.id),
        ("next", second.id),
    }
    assert "Its tags: default, next" in refusal(client.post("/sandboxes", json={"templateID": f"{name}:v2"}), 404)
    for bad in (":tag", f"{name}:", str(uuid.uuid4())):
        with pytest.raises(TemplateException, match="400"):
            Template.assign_tags(name, bad, **options)

    detail = client.get(f"/v2/templates/{name}").json()
    assert (detail["buildCount"], detail["spawnCount"], detail["defaultBuild"]["buildID"]) == (2, 4, second.id)
    tagged = client.get(f"/templates/{name}/builds", params={"tags": "next", "statuses": "ready,error"}).json()
    assert [build["buildID"] for build in tagged] == [second.id]


@pytest.mark.slow
def test_of_two_builds_of_one_name_the_later_request_keeps_the_tag(gvisor, client):
    name = new_name()
    earlier, later, rival = Build(client, name), Build(client, name), Build(client, name)
    assert "still building" in refusal(client.post("/sandboxes", json={"templateID": name}), 409)
    for build in (later.start(**marked("later")), rival.start(**marked("latest"))):
        build.succeed()
    earlier.start(**marked("earlier")).succeed()
    Build(client, name).start(fromTemplate="no-such-template").fail()
    assert mark_of(gvisor, name) == "latest"


def test_a_repeated_start_is_harmless_but_another_recipe_is_refused(client):
    build = Build(client).start(fromTemplate="missing").start(fromTemplate="missing")
    assert "already been started" in refusal(client.post(f"/v2{build.path}", json={"fromTemplate": "base"}), 409)
    assert "Template 'missing' not found" in build.fail()["message"]


def test_lists_are_paged_and_the_sdk_reads_them(gvisor, stranger):
    names = [Build(stranger).name for _ in range(5)]
    seen, token = [], {}
    while token is not None:
        answer = stranger.get("/v2/templates", params={"limit": 2, **token})
        seen += [template["names"][0] for template in answer.json() if not template["isDefault"]]
        token = {"nextToken": answer.headers["X-Next-Token"]} if "X-Next-Token" in answer.headers else None
    assert seen[:5] == names[::-1]
    assert {"base", *seen} <= {template["aliases"][0] for template in stranger.get("/templates").json()}
    assert "base" in [template.names[0] for template in Template.list(**gvisor.sdk_options).next_items()]
    assert Template.exists("base", **gvisor.sdk_options)
    assert not Template.exists(names[0], **gvisor.sdk_options)


@pytest.mark.slow
def test_a_team_sees_nothing_of_anothers_until_it_is_published(client, stranger, busybox):
    steps = [{"type": "RUN", "args": [f"echo {os.urandom(4).hex()}"]}]
    ours = Build(client).start(fromImage=busybox, steps=steps).succeed()
    files_hash, by_id = ours.upload(tar(file("secret", os.urandom(8)))), f"/templates/{ours.template_id}"
    for path in (by_id, f"/v2{by_id}", f"{by_id}/tags", f"{by_id}/builds", f"{by_id}/files/x", f"{ours.path}/status"):
        refusal(stranger.get(path), 404)
    refusal(stranger.delete(by_id), 404)
    refusal(stranger.post("/sandboxes", json={"templateID": ours.template_id}), 404)

    theirs = Build(stranger, ours.name)
    assert theirs.template_id != ours.template_id
    assert stranger.get(f"/templates/{theirs.template_id}/files/{files_hash}").json()["present"] is False
    assert "Nothing was uploaded" in refusal(stranger.post(f"/v2{theirs.path}", json={"fromArchive": files_hash}), 400)
    assert not any("CACHED" in line for line in theirs.start(fromImage=busybox, steps=steps).succeed().log())

    client.patch(f"/v2{by_id}", json={"public": True}).raise_for_status()
    Build(stranger).start(fromTemplate=ours.template_id).succeed()
    for refused in (
        stranger.delete(by_id),
        stranger.get(f"{ours.path}/status"),
        stranger.patch(f"/v2{by_id}", json={"public": False}),
        stranger.post("/templates/tags", json={"target": ours.template_id, "tags": ["mine"]}),
    ):
        assert "another team" in refusal(refused, 403)
    assert "built in" in refusal(stranger.delete("/templates/base"), 403)


def test_an_upload_needs_its_link_and_is_then_present(client):
    build = Build(client)
    path = f"/templates/{build.template_id}/files/{os.urandom(8).hex()}"
    link = client.get(path).json()
    assert "not valid" in refusal(httpx.put(link["url"] + "x", content=b"tar"), 403)
    assert client.get(path).json()["present"] is False
    httpx.put(link["url"], content=iter([b"in ", b"pieces"])).raise_for_status()
    assert client.get(path).json()["present"] is True
    client.delete(f"/templates/{build.name}").raise_for_status()
    assert "has been deleted" in refusal(httpx.put(link["url"], content=b"tar"), 404)


@pytest.mark.slow
def test_deleting_a_template_stops_its_build_and_spares_its_sandboxes(gvisor, client):
    name = Build(client).start(**marked("kept")).succeed().name
    with Sandbox.create(name, **gvisor.sdk_options) as sandbox:
        snapshot_name = new_name()
        sandbox.create_snapshot(name=snapshot_name)
        assert "snapshot is already called" in refusal(client.post("/v3/templates", json={"name": snapshot_name}), 409)
        client.delete(f"/templates/{snapshot_name}").raise_for_status()

        endless = Build(client, name).start(fromTemplate=name, steps=[{"type": "RUN", "args": ["echo on; sleep 1000"]}])
        endless.wait_for_line("on")
        assert [each["sandboxID"] for each in client.get("/v2/sandboxes", params={"template": name}).json()] == [
            sandbox.sandbox_id
        ]
        assert "without a tag" in refusal(client.delete(f"/templates/{name}:v1"), 400)
        client.delete(f"/templates/{name}").raise_for_status()
        refusal(client.delete(f"/templates/{name}"), 404)
        alive = "SELECT id FROM sandboxes_sandbox WHERE hidden AND template_id = ? AND state != 'ended'"
        wait_until(lambda: not query(gvisor, alive, endless.template_id), what="the build's sandbox to end")
        sandbox.pause()
        assert sandbox.connect(**gvisor.sdk_options).commands.run("echo $MARK").stdout == "kept\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "one name"),
        ({"name": "a/b"}, "cannot be a template's name"),
        ({"name": "tags"}, "reserved"),
        ({"name": "a:"}, "cannot be a tag"),
        ({"name": "a", "cpuCount": 999}, "cpuCount must be at most"),
        ({"name": "a", "memoryMB": 1}, "memoryMB must be from"),
        ({"name": "a", "cpuCount": 4, "maxCpuCount": 2}, "cannot be less than cpuCount"),
        ({"name": "a", "gpuCount": 1}, "gpuCount"),
    ],
)
def test_a_bad_build_request_is_refused(client, body, message):
    assert message in refusal(client.post("/v3/templates", json=body), 400)


def test_a_bad_recipe_is_refused_and_the_build_can_still_be_started(client):
    build = Build(client)

    def steps(*listed):
        return {"fromTemplate": "base", "steps": listed}

    for body, message in (
        ({}, "exactly one of"),
        ({"fromImage": "127.0.0.1:1/a", "fromTemplate": "base"}, "exactly one of"),
        ({"fromArchive": "/var/lib/image.tar"}, "fromArchive"),
        ({"fromImage": "127.0.0.1:1/a", "fromImageRegistry": {"type": "registry"}}, "password, username"),
        (steps({"type": "VOLUME", "args": ["/data"]}), "'VOLUME' is not supported"),
        (steps({"type": "ENV", "args": ["A"]}), "in pairs"),
        (steps({"type": "RUN", "args": ["a\0b"]}), "Null characters"),
        (steps({"type": "RUN", "args": ["x" * 200_000]}), "120 KiB"),
        (steps({"type": "COPY", "args": ["a", "b"]}), "needs a filesHash"),
        (steps({"type": "COPY", "args": ["a", "b"], "filesHash": "abc"}), "Nothing was uploaded"),
        (steps(*[{"type": "RUN", "args": ["true"]}] * 501), "no more than 500"),
    ):
        assert message in refusal(client.post(f"/v2{build.path}", json=body), 400)
    assert build.status()["status"] == "waiting"
