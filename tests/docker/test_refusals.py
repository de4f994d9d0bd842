"""Where Docker cannot run, Debian's client prints why."""

import pytest
from e2b import CommandExitException, Sandbox

from tests.support.waiting import wait_until
from tests.templates.images import Build, Image, debian_file, debian_layer
from tests.templates.layers import file, tar


@pytest.fixture(scope="module")
def client_alone():
    program = debian_file("docker-cli", "usr/bin/docker").read_bytes()
    return debian_layer(whole=False), tar(file("usr/bin/docker", program, mode=0o755))


def test_on_gvisor_the_log_and_the_client_name_firecracker(gvisor, client_alone):
    image = Image(*client_alone, tar(file("usr/bin/dockerd", mode=0o755)), User="user")
    with gvisor.client() as api:
        build = Build(api)
        # The start command makes it a restore, whose log lacks what was said in the warm-up.
        build.start(fromArchive=build.upload(image.layout()), startCmd="true", readyCmd="true").succeed()
        with Sandbox.create(build.name, **gvisor.sdk_options) as sandbox:
            with pytest.raises(CommandExitException, match="Error response from daemon: Docker needs Firecracker"):
                sandbox.commands.run("docker ps")
            wait_until(lambda: "Docker needs Firecracker" in api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").text)


@pytest.mark.soak
def test_a_build_step_cannot_store_what_the_image_would_lose(gvisor, client_alone):
    commands = ("/.aenv/bin/busybox cp /usr/bin/id /usr/bin/dockerd", "docker pull alpine")
    with gvisor.client() as api:
        build = Build(api)
        steps = [{"type": "RUN", "args": [command, "root"]} for command in commands]
        reason = build.start(fromArchive=build.upload(Image(*client_alone).layout()), steps=steps).fail()
    assert "Pull or load images in the template's start command" in reason["message"]
