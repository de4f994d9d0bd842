"""Makes OCI images, and turns them into templates over the API."""

import functools
import hashlib
import json
import re
import uuid

import httpx

from aenv_common.store.joining import StoredFile
from aenv_site.provision import cache, debian
from aenv_site.provision.recipes import images
from templates_app.builder.imaging import erofs, tars
from templates_app.builder.imaging.tree import walk
from tests.support.waiting import wait_until
from tests.templates.layers import file, folder, symlink, tar

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
INDEX_TYPE = "application/vnd.oci.image.index.v1+json"
LAYER_TYPES = {b"\x1f\x8b": "+gzip", b"\x28\xb5": "+zstd"}
SHELL_FILES = re.compile(
    r"[^/]*|etc/.*|usr/bin/(bash|dash|id|sh|whoami)|usr/lib64/.*"
    r"|usr/lib/[^/]+-linux-gnu/(ld-linux|libc\.|libpcre2-8|libselinux|libtinfo).*"
)
APPLETS = ("cat", "echo", "env", "id", "ln", "ls", "mkdir", "readlink", "rm", "sh", "sleep", "stat", "touch", "whoami")


def debian_file(package, path):
    def unpack(tree, _):
        debian.unpack([package], tree, print, with_dependencies=False)

    return cache.ensure(f"test-{package}", [debian.SUITE], unpack) / path


@functools.cache
def busybox_layer():
    """A root with no libc, no bash and no /etc."""
    program = debian_file("busybox-static", "usr/bin/busybox").read_bytes()
    links = [symlink(f"bin/{name}", "busybox") for name in APPLETS]
    return tar(folder("bin"), file("bin/busybox", program, mode=0o755), *links)


class LocalImage(StoredFile):
    """An image on this host, which spares a test the time to store it."""

    def __init__(self, path):
        self._path = path

    def read(self, start, end):
        with self._path.open("rb") as image:
            image.seek(start)
            return image.read(end - start).ljust(end - start, b"\0")


def debian_layer(*, whole=True):
    """The tree of the built-in `base`, or only what a login shell and `whoami` need of it."""
    entries = walk(erofs.read_tree(LocalImage(images.ensure_image("base", print).path)))
    return b"".join(tars.write_entries(each for each in entries if whole or SHELL_FILES.fullmatch("/".join(each.path))))


def digest_of(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def descriptor(media_type, content, **more):
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content), **more}


def document(**fields):
    return json.dumps({"schemaVersion": 2, **fields}).encode()


class Image:
    def __init__(self, *layers, architecture="amd64", **config):
        self.layers = layers
        self.platform = {"os": "linux", "architecture": architecture}
        self.config = json.dumps({**self.platform, "config": config}).encode()
        self.blobs = {digest_of(blob): blob for blob in (self.config, *layers)}
        self.manifest = document(
            mediaType=MANIFEST_TYPE,
            config=descriptor("application/vnd.oci.image.config.v1+json", self.config),
            layers=[
                descriptor("application/vnd.oci.image.layer.v1.tar" + LAYER_TYPES.get(layer[:2], ""), layer)
                for layer in layers
            ],
        )
        self.digest = digest_of(self.manifest)

    def layout(self):
        """As a tar of an OCI layout."""
        blobs = {**self.blobs, self.digest: self.manifest}
        return tar(
            file("./oci-layout", b'{"imageLayoutVersion": "1.0.0"}'),
            file("./index.json", index_of(self)),
            *(file("./blobs/" + digest.replace(":", "/"), blob) for digest, blob in blobs.items()),
        )


def index_of(*members):
    manifests = [descriptor(MANIFEST_TYPE, image.manifest, platform=image.platform) for image in members]
    return document(mediaType=INDEX_TYPE, manifests=manifests)


def new_name():
    return f"test-{uuid.uuid4().hex[:12]}"


class Build:
    """One build, driven over HTTP."""

    def __init__(self, api, name=None, **size):
        self.api, self.name = api, name or new_name()
        requested = api.post("/v3/templates", json={"name": self.name, "cpuCount": 1, "memoryMB": 256, **size})
        assert requested.status_code == 202, requested.text
        self.template_id, self.id = requested.json()["templateID"], requested.json()["buildID"]
        self.path = f"/templates/{self.template_id}/builds/{self.id}"

    def upload(self, content):
        files_hash = hashlib.sha256(content).hexdigest()
        link = self.api.get(f"/templates/{self.template_id}/files/{files_hash}").json()
        httpx.put(link["url"], content=content, timeout=self.api.timeout).raise_for_status()
        return files_hash

    def start(self, **recipe):
        started = self.api.post(f"/v2{self.path}", json=recipe)
        assert started.status_code == 202, started.text
        return self

    def status(self):
        return self.api.get(f"{self.path}/status").raise_for_status().json()

    def log(self):
        return [entry["message"] for entry in self.status()["logEntries"]]

    def wait_for_line(self, line):
        wait_until(lambda: line in self.log(), self.api.timeout.read, f"the log line {line!r}")

    def end(self):
        wait_until(lambda: self.status()["status"] in ("ready", "error"), 4 * self.api.timeout.read, "the build's end")
        return self.status()

    def succeed(self):
        assert self.end()["status"] == "ready", "\n".join(self.log())
        return self

    def fail(self):
        """Returns the reason."""
        assert self.end()["status"] == "error", "\n".join(self.log())
        return self.status()["reason"]


def import_image(instance, name, layers, **config):
    """Makes a template of these layer tars, and returns once it is ready. `config` is the image's, such as `Env`."""
    with instance.client() as api:
        build = Build(api, name)
        build.start(fromArchive=build.upload(Image(*layers, **config).layout())).succeed()
