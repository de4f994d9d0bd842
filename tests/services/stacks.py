"""Builds small Compose stacks of BusyBox, and reaches their services."""

from e2b.connection_config import ConnectionConfig
from e2b_code_interpreter import Sandbox

from tests.templates.images import Build, Image, busybox_layer
from tests.templates.layers import symlink, tar

APPLETS = "cut find grep hostname httpd mkfifo mount mv nc ps tr unshare wget xargs"


def build_image(api, *layers):
    links = tar(*(symlink(f"bin/{name}", "busybox") for name in APPLETS.split()))
    build = Build(api)
    build.start(fromArchive=build.upload(Image(busybox_layer(), links, *layers, User="root").layout())).succeed()
    return f"{build.template_id}:{build.id}"


def service(name, script=None, **fields):
    return {"name": name, **({"command": ["/bin/sh", "-c", script]} if script else {}), **fields}


def start_build(api, image, *services, files=None, **recipe):
    build = Build(api)
    stack = {"services": [{"template": image, **each} for each in services]}
    return build.start(fromServices=stack | ({"filesHash": build.upload(files)} if files else {}), **recipe)


def inside(sandbox, name):
    """The same sandbox, with its commands and files going to this service."""
    config = sandbox.connection_config
    headers = {**config.sandbox_headers, "X-Aenv-Service": name}
    return Sandbox(
        sandbox_id=sandbox.sandbox_id,
        sandbox_domain=sandbox.sandbox_domain,
        envd_version=sandbox._envd_version,
        envd_access_token=sandbox._envd_access_token,
        traffic_access_token=None,
        connection_config=ConnectionConfig(extra_sandbox_headers=headers, request_timeout=config.request_timeout),
    )


def run(sandbox, script, user="root"):
    """Its output, whatever its exit code."""
    timeout_s = sandbox.connection_config.request_timeout / 2
    return sandbox.commands.run(f"exec 2>&1; {script}\ntrue", user=user, timeout=timeout_s).stdout.strip()


def states(api, sandbox):
    return {each.pop("name"): each for each in api.get(f"/sandboxes/{sandbox.sandbox_id}/services").json()}
