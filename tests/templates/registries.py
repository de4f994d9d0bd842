"""Debian's docker-registry on loopback, and the token service that it can defer to."""

import base64
import json
import re
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15

from tests.support.waiting import wait_until
from tests.templates.images import INDEX_TYPE, MANIFEST_TYPE, debian_file, index_of

USER, PASSWORD = "ann", "s3cret-pa55"
BASIC = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
PASSWORD_BCRYPT = "$2b$04$hth9B9O18SnYMbt22TAfaeeGBdnMaYmk1Pylzy6vUY6BXVz/wifBC"


class Registry:
    def __init__(self, address, folder):
        self.address, self.folder = address, folder

    def push(self, reference, *images):
        """Several images make an index. Returns the reference to pull."""
        repository, _, tag = reference.partition(":")
        with httpx.Client(base_url=f"http://{self.address}/v2/{repository}/", timeout=120) as client:

            def put_manifest(version, media_type, content):
                headers = {"Content-Type": media_type}
                client.put(f"manifests/{version}", content=content, headers=headers).raise_for_status()

            for image in images:
                for digest, blob in image.blobs.items():
                    if client.head(f"blobs/{digest}").status_code == 404:
                        location = client.post("blobs/uploads/").headers["Location"]
                        client.put(f"{location}&digest={digest}", content=blob).raise_for_status()
                put_manifest(image.digest, MANIFEST_TYPE, image.manifest)
            top = (INDEX_TYPE, index_of(*images)) if len(images) > 1 else (MANIFEST_TYPE, images[0].manifest)
            put_manifest(tag or "latest", *top)
        return f"{self.address}/{reference}"

    def blob_file(self, digest):
        name = digest.removeprefix("sha256:")
        return self.folder / "storage/docker/registry/v2/blobs/sha256" / name[:2] / name / "data"


@contextmanager
def run_registry(folder, *, auth=None, tls=None):
    """Registries on one folder hold the same images, so one without a login can fill those with one."""
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
        "http": {"addr": "127.0.0.1:0", **({"tls": tls} if tls else {})},
        **({"auth": auth} if auth else {}),
    }
    stem = folder / f"registry-{time.monotonic_ns()}"
    config, log = stem.with_suffix(".yml"), stem.with_suffix(".log")
    config.write_text(json.dumps(settings))
    program = debian_file("docker-registry", "usr/bin/docker-registry")
    with log.open("wb") as output:
        argv = ["setpriv", "--pdeathsig", "KILL", program, "serve", config]
        process = subprocess.Popen(argv, stdout=output, stderr=output, env={"OTEL_TRACES_EXPORTER": "none"})
    try:
        listening = wait_until(lambda: re.search(r"listening on ([\d.:]+)", log.read_text()) or process.poll())
        assert process.poll() is None, log.read_text()
        yield Registry(listening[1], folder)
    finally:
        process.kill()
        process.wait()


def basic_auth(folder):
    (folder / "htpasswd").write_text(f"{USER}:{PASSWORD_BCRYPT}\n")
    return {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}


@contextmanager
def serve(answer):
    """An HTTP server on loopback. `answer(request)` returns a status, headers and a body. Yields its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": str(len(body))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def token_auth(folder):
    """Gives anyone the repositories under public/, and USER all of them."""
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(folder / "tokens.pem")
    key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    certificate = x509.load_pem_x509_certificate(authority.cert_pem.bytes()).public_bytes(serialization.Encoding.DER)

    def encoded(raw):
        return base64.urlsafe_b64encode(raw).rstrip(b"=")

    def answer(request):
        given = request.headers.get("Authorization")
        if given not in (None, BASIC):
            return 401, {}, b""
        _, name, _ = parse_qs(urlsplit(request.path).query)["scope"][0].split(":")
        access = [{"type": "repository", "name": name, "actions": ["pull"]}]
        header = {"typ": "JWT", "alg": "RS256", "x5c": [base64.b64encode(certificate).decode()]}
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 600}
        claims["access"] = access if given or name.startswith("public/") else []
        signed = b".".join(encoded(json.dumps(part).encode()) for part in (header, claims))
        token = signed + b"." + encoded(key.sign(signed, PKCS1v15(), hashes.SHA256()))
        return 200, {}, json.dumps({"token": token.decode()}).encode()

    with serve(answer) as address:
        bundle = str(folder / "tokens.pem")
        yield {"token": {"realm": f"http://{address}/", "service": "test", "issuer": "test", "rootcertbundle": bundle}}
