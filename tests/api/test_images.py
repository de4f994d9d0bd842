"""Starting an image as `docker://REFERENCE`, and when a template gets its warm-up. No builder runs here."""

from datetime import timedelta

import pytest
from django.utils import timezone

from aenv_common.protocol.messages import Boot, Restore
from sandboxes.models import Kind, Snapshot, Team
from templates_app import builds, cache, catalogue, images, queues
from templates_app.models import Build, StageClaim, Status, Template
from tests.api.support import refusal

IMAGE = "docker://127.0.0.1:1/app:v1"


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(images, "WAIT_S", 0)
    monkeypatch.setattr(queues, "wake_workers", lambda: None)


def create(local, reference=IMAGE):
    return local.post("/v2/sandboxes", {"templateID": reference}, "application/json")


def ask(local, image=IMAGE, **more):
    return local.post("/images", {"image": image, **more}, "application/json")


def finish(**fields):
    build = queues.under_way().get()
    builds.end(queues.under_way(), Status.READY, root={"size": 1, "layers": []}, **fields)
    catalogue.assign_tags(build, ["default"])
    return build


def test_requests_share_one_conversion_and_are_told_to_come_back(local, play_node):
    node = play_node()
    for spelling in ("docker://python", " Docker://docker.io/library/python:latest"):
        answer = create(local, spelling)
        assert "still being converted" in refusal(answer, 503)
        assert (answer.json()["error_code"], answer["Retry-After"]) == ("image_converting", "20")
    recipe = Build.objects.get().recipe
    assert (recipe["from_image"], recipe["docker_defaults"]) == ("docker.io/library/python:latest", True)
    finish(user="root", workdir="/", env={"A": "image"})
    started = create(local, "docker://python").json()
    identity = node.starts[started["sandboxID"]].identity
    assert (identity.user, identity.workdir, identity.env) == ("root", "/", {"A": "image"})
    assert local.get(f"/sandboxes/{started['sandboxID']}").json()["alias"] == "docker://docker.io/library/python:latest"


@pytest.mark.parametrize(
    ("reference", "status"),
    [("pyhton", 404), ("python:3.12", 404), ("docker.io/library/python", 404), ("docker://", 400), ("docker://A", 400)],
)
def test_a_mistyped_name_starts_no_pull(local, reference, status):
    refusal(create(local, reference), status)
    refusal(ask(local, reference), 400)
    assert not Template.objects.exists()


@pytest.mark.parametrize(("by_platform", "status"), [(False, 400), (True, 503)])
def test_a_failure_has_its_owner_and_is_tried_again_only_after_a_while(local, by_platform, status):
    ask(local)
    builds.fail(queues.under_way(), "No such tag.", by_platform=by_platform)
    assert "No such tag." in refusal(create(local), status)
    assert Build.objects.count() == 1
    Build.objects.update(finished_at=timezone.now() - timedelta(days=1))
    assert ask(local).json()["status"] == Build.objects.get().status == "building"


def test_a_tag_is_resolved_again_only_on_request_and_the_old_image_serves_meanwhile(local, play_node):
    play_node()
    ask(local)
    first = finish()
    assert ask(local).json() == {"templateID": first.template_id, "buildID": str(first.id), "status": "ready"}
    second = ask(local, refresh=True).json()["buildID"]
    assert ask(local, refresh=True).json()["buildID"] == second != str(first.id)
    assert create(local).status_code == 201
    finish()
    assert ask(local).json()["buildID"] == second


def test_long_references_and_other_teams_get_templates_of_their_own(local):
    long = [f"docker://127.0.0.1:1/{'r' * 200}@sha256:{digit * 64}" for digit in "01"]
    found = [
        images.request(team, text) for team in (Team.objects.get(), Team.objects.create(name="b")) for text in long
    ]
    assert len({build.template_id for build in found}) == 4
    assert {len(build.template.name) for build in found} == {128}


def test_an_image_that_nobody_starts_is_forgotten(local):
    long_ago = timezone.now() - timedelta(days=15)
    for name in ("unused", "started"):
        ask(local, f"docker://{name}")
        finish()
    ask(local, "docker://queued")
    Template.objects.create(team=Team.objects.get(), name="named")
    Template.objects.update(updated_at=long_ago, last_spawned_at=long_ago)
    catalogue.count_spawn(Template.objects.get(name__contains="started").id)
    images.forget(timedelta(days=14))
    left = [name.rpartition("/")[2] for name in Template.objects.values_list("name", flat=True)]
    assert sorted(left) == ["named", "queued:latest", "started:latest"]


@pytest.mark.parametrize(("start_command", "boots"), [(None, 3), ("serve", 0)])
def test_a_template_is_booted_until_a_warm_up_pays_unless_it_has_a_start_command(
    local, play_node, start_command, boots
):
    node = play_node()
    ask(local)
    finish(start_command=start_command)
    sources = [type(node.starts[create(local).json()["sandboxID"]].source) for _ in range(5)]
    assert sources == [Boot] * boots + [Restore] * (5 - boots)
    assert Snapshot.objects.filter(kind=Kind.WARM_UP).count() == 1


def test_a_build_waits_for_the_one_that_converts_a_layer_only_while_that_has_a_worker(local, monkeypatch):
    monkeypatch.setattr(cache, "CLAIM_POLL_S", 0)
    first, second = (images.request(Team.objects.get(), f"docker://{name}") for name in "ab")
    Build.objects.update(lease_until=timezone.now() + timedelta(hours=1))
    waits = []

    def lose_worker_at_third_look():
        waits.append(StageClaim.objects.get().build_id)
        if len(waits) == 3:
            Build.objects.filter(pk=first.pk).update(lease_until=None)

    with cache.making(first, "key", pytest.fail), cache.making(second, "key", lose_worker_at_third_look):
        assert (waits, StageClaim.objects.get().build_id) == ([first.pk] * 3, second.pk)
    assert not StageClaim.objects.exists()
