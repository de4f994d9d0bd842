"""The registry client against real registries, with no sandbox."""

import base64
import codecs
import gzip
import json
import os
import socket

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from templates_app.builder.sources import reach, references
from templates_app.builder.sources.logins import Login
from templates_app.errors import BuildError
from tests.support.examples import examples
from tests.templates.images import Image, digest_of, index_of
from tests.templates.layers import file, tar
from tests.templates.registries import PASSWORD, USER, basic_auth, run_registry, serve, token_auth

LAYER = gzip.compress(tar(file("hello", b"world")))
IMAGE = Image(LAYER, User="ann")
LOGIN = Login(USER, PASSWORD)


@pytest.fixture(scope="module", params=["basic", "token"])
def guarded(request, registry):
    """The address of a registry that wants a login, and holds private/app and public/app."""
    for name in ("private/app", "public/app"):
        registry.push(name, IMAGE)
    with token_auth(registry.folder) as tokens:
        auth = tokens if request.param == "token" else basic_auth(registry.folder)
        with run_registry(registry.folder, auth=auth) as running:
            yield running.address


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        (" ubuntu:22.04\r\n", "docker.io/library/ubuntu:22.04"),
        ("index.docker.io/a/b", "docker.io/a/b:latest"),
        ("localhost/a", "localhost/a:latest"),
        ("Registry.Example:5000/a/b__c:V1", "registry.example:5000/a/b__c:V1"),
        ("a:1@sha256:" + "0" * 64, "docker.io/library/a@sha256:" + "0" * 64),
    ],
)
def test_references_are_read_as_docker_reads_them(text, meant):
    assert str(references.parse(text)) == meant


@pytest.mark.parametrize("text", ["", "Ubuntu", "a/../b", "oci:/srv/x", "dir:/etc", "/etc", "https://a.b/c", "a@b.c/d"])
def test_what_is_not_a_reference_is_refused(text):
    with pytest.raises(BuildError, match="not an image reference"):
        references.parse(text)


@examples(300)
@given(st.text("ab1./:-_@", max_size=16))
def test_a_reference_reads_back_as_itself_or_is_refused(text):
    try:
        reference = references.parse(text)
    except BuildError:
        return
    assert references.parse(str(reference)) == reference
    assert ".." not in reference.repository


def test_a_tag_a_digest_and_an_index_lead_to_the_same_image(registry, pull):
    tagged = registry.push("app:v1", IMAGE)
    indexed = registry.push("app:multi", Image(LAYER, architecture="s390x"), IMAGE)
    for text in (tagged, indexed, f"{registry.address}/app@{IMAGE.digest}"):
        image = pull(text)
        assert (image.digest, image.defaults.user) == (IMAGE.digest, "ann")


def test_a_wrong_tag_digest_or_platform_is_named(registry, pull):
    foreign = [Image(LAYER, architecture=name) for name in ("s390x", "riscv64")]
    registry.push("app:v1", IMAGE)
    for text, message in (
        (f"{registry.address}/app:v2", "no tag 'v2' of app"),
        (f"{registry.address}/app@{digest_of(b'other')}", "no digest 'sha256:"),
        (registry.push("app:one", foreign[0]), "is for the platform linux/s390x, and this server runs linux/amd64"),
        (
            registry.push("app:two", *foreign),
            "no image for the platform linux/amd64. It has: linux/riscv64, linux/s390x",
        ),
    ):
        with pytest.raises(BuildError, match=message):
            pull(text)


def test_a_login_is_used_and_a_wrong_or_missing_one_is_named(guarded, pull):
    assert pull(f"{guarded}/private/app", LOGIN).digest == IMAGE.digest
    # The team knows the manifest by now, which must not stand in for access.
    with pytest.raises(BuildError, match="wants a login"):
        pull(f"{guarded}/private/app@{IMAGE.digest}")
    with pytest.raises(BuildError, match="refused the login"):
        pull(f"{guarded}/private/app", Login(USER, "wrong"))
    with pytest.raises(BuildError, match="wants a login"):
        pull(f"{guarded}/private/app")


@pytest.mark.parametrize("guarded", ["token"], indirect=True)
def test_a_public_image_is_pulled_with_an_anonymous_token(guarded, pull):
    assert pull(f"{guarded}/public/app").digest == IMAGE.digest


def test_dockers_credentials_file_and_its_helpers_supply_the_login(guarded, pull, tmp_path, monkeypatch):
    helper = tmp_path / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': USER, 'Secret': PASSWORD})}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    saved = {"auth": base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()}
    for content in ({"auths": {f"https://{guarded}/v1/": saved}}, {"credHelpers": {guarded: "test"}}):
        (tmp_path / "config.json").write_bytes(codecs.BOM_UTF8 + json.dumps(content).encode() + b"\r\n")
        assert pull(f"{guarded}/private/app", AENV_REGISTRY_AUTH_FILE=tmp_path / "config.json").digest


def test_a_mirror_answers_in_place_of_its_registry(registry, pull):
    registry.push("hub/app:v1", IMAGE)
    mirrors = {"127.0.0.1:1": f"http://{registry.address}/hub"}
    assert pull("127.0.0.1:1/app:v1", AENV_REGISTRY_MIRRORS=mirrors, AENV_PRIVATE_REGISTRIES=[]).digest == IMAGE.digest


@pytest.mark.slow
def test_tls_is_checked_against_the_operators_extra_authority(registry, pull, tmp_path):
    authority = trustme.CA()
    # As an editor on Windows may save it.
    saved = codecs.BOM_UTF8 + authority.cert_pem.bytes() + "# Société\n".encode()
    (tmp_path / "ca.pem").write_bytes(saved.replace(b"\n", b"\r\n"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    registry.push("app:v1", IMAGE)
    tls = dict.fromkeys(("certificate", "key"), str(tmp_path / "server.pem"))
    with run_registry(registry.folder, tls=tls) as secure:
        env = {"AENV_PRIVATE_REGISTRIES": [secure.address]}
        assert pull(f"{secure.address}/app:v1", AENV_EXTRA_CA_FILE=tmp_path / "ca.pem", **env).digest
        with pytest.raises(BuildError, match="CERTIFICATE_VERIFY_FAILED"):
            pull(f"{secure.address}/app:v1", **env)


def test_a_damaged_layer_is_refused_and_not_kept(registry, pull, tmp_path):
    layer = tar(file("unique", os.urandom(16)))
    reference = registry.push("damaged", Image(layer))
    registry.blob_file(digest_of(layer)).write_bytes(bytes(len(layer)))
    with pytest.raises(BuildError, match="do not match that digest"):
        pull(reference)
    assert list(tmp_path.glob("blobs/*/*")) == []


def test_an_unlisted_private_host_is_never_contacted(pull):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        port = listener.getsockname()[1]
        for host in ("127.0.0.1", "localhost"):
            with pytest.raises(BuildError, match=r"not a public address.*AENV_PRIVATE_REGISTRIES"):
                pull(f"{host}:{port}/app", AENV_PRIVATE_REGISTRIES=[])
        for status, header, value in (
            (307, "Location", f"https://127.0.0.1:{port}/"),
            (307, "Location", f"http://127.0.0.1:{port}/"),
            (401, "WWW-Authenticate", f'Bearer realm="https://127.0.0.1:{port}/"'),
        ):
            with (
                serve(lambda _, answer=(status, {header: value}, b""): answer) as address,
                pytest.raises(BuildError, match=f"leads to 127.0.0.1:{port}"),
            ):
                pull(f"{address}/app", LOGIN, AENV_PRIVATE_REGISTRIES=[f"http://{address}"])
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_which_addresses_count_as_public():
    closed = ["10.0.0.1", "100.64.0.1", "169.254.1.1", "0.0.0.0", "224.0.0.1", "::1", "fd00::1", "fe80::1"]
    wrapped = ["::ffff:127.0.0.1", "64:ff9b::10.0.0.1", "2002:7f00:1::"]
    assert [address for address in [*closed, *wrapped, "93.184.216.34"] if reach.is_public(address)] == [
        "93.184.216.34"
    ]


def test_a_redirect_to_another_host_is_followed_without_the_login_and_a_hiccup_is_retried(pull):
    seen, hiccups = [], [503]

    def storage(request):
        seen.append(request.headers.get("Authorization"))
        return (hiccups.pop(), {}, b"") if hiccups else (200, {}, IMAGE.blobs[request.path[1:]])

    def front(request):
        if "Authorization" not in request.headers:
            return 401, {"WWW-Authenticate": "Basic"}, b""
        if "/blobs/" in request.path:
            return 307, {"Location": f"http://{behind}/{request.path.rpartition('/')[2]}"}, b""
        return 200, {}, IMAGE.manifest

    with serve(storage) as behind, serve(front) as address:
        assert pull(f"{address}/app", LOGIN).digest == IMAGE.digest
    assert seen == [None, None, None]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"<html>", "is malformed"),
        (b" " * (5 << 20), "sent more than"),
        (b'{"schemaVersion": 1}', "schema 1"),
        (b'{"config": {"digest": "sha256:../../x"}}', "is malformed"),
        (index_of(IMAGE), "do not match that digest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_registry_that_answers_nonsense_is_refused(pull, body, message):
    with serve(lambda _: (200, {}, body)) as address, pytest.raises(BuildError, match=message):
        pull(f"{address}/app")
