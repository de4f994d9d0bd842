"""What real registries and networks do to a pull: quotas, cut downloads and proxies."""

import os
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta
from email.utils import format_datetime

import httpx
import pytest
import trustme
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from sandboxes.models import Team
from templates_app import builds, jobs
from templates_app.builder.sources import registry as client
from templates_app.errors import BuildError, BuildOutage, QuotaSpent
from templates_app.models import Build
from tests.support.examples import examples
from tests.support.proxy import Proxy
from tests.templates.images import Image, digest_of, new_name
from tests.templates.layers import file, tar
from tests.templates.registries import run_registry, serve
from tests.templates.test_queue import queue

MANIFESTS = ("GET", "/manifests/")
# Never dialled: the tests' proxy stands in for it, and `names` refuses it.
PUBLIC_ADDRESS = "93.184.216.34"


@pytest.fixture
def proxy(registry, monkeypatch):
    monkeypatch.setattr(client, "RETRY_DELAYS_S", (0, 0))
    with Proxy(registry.address) as running:
        yield running


@pytest.fixture
def push(registry, proxy):
    """Returns the reference that leads through the proxy."""
    return lambda *images, name=None: registry.push(name or new_name(), *images).replace(
        registry.address, proxy.address
    )


def unique(size=16, **config):
    return Image(tar(file("unique", os.urandom(size))), **config)


def layer_of(image):
    return max(image.blobs, key=lambda digest: len(image.blobs[digest]))


def test_a_known_manifest_costs_no_get_until_its_tag_moves_and_only_for_its_team(proxy, push, pull):
    first, second, name = unique(), unique(), new_name()
    reference = push(unique(architecture="s390x"), first, name=name)
    assert (pull(reference).digest, proxy.count(*MANIFESTS)) == (first.digest, 2)
    for same in (reference, f"{reference}@{first.digest}", push(first, name=f"{name}:another")):
        assert (pull(same).digest, proxy.count(*MANIFESTS)) == (first.digest, 2)
    push(second, name=name)
    assert (pull(reference).digest, proxy.count(*MANIFESTS)) == (second.digest, 3)
    pull(reference, team=Team.objects.create(name="second"))
    assert proxy.count(*MANIFESTS) == 4


def test_a_spent_quota_parks_the_teams_builds_with_one_request_and_known_images_go_on(
    proxy, push, pull, team, settings
):
    known, unknown = push(unique()), [push(unique()) for _ in range(3)]
    pull(known)
    proxy.reset_counts()
    proxy.limit(*MANIFESTS, requests=0, period_s=3600)

    def work_off_the_queue():
        while job := jobs.claim_next():
            job.run(lambda job: pull(job.recipe.from_image))

    def let_the_hour_pass():
        parked.update(due_at=timezone.now())
        proxy.reset_counts()

    parked = Build.objects.filter(pk__in=[queue(team, image=each).pk for each in unknown])
    went_on = queue(team, image=known)
    work_off_the_queue()
    assert (proxy.count(*MANIFESTS), proxy.count("HEAD")) == (1, 2)
    assert Build.objects.get(pk=went_on.pk).status == "ready"
    for build in parked.all():
        assert build.due_at - timezone.now() > timedelta(minutes=59)
        assert "limiting our rate" in build.waiting_for and build.waiting_for in build.log.get().message

    for _ in range(builds.MAX_ATTEMPTS + 1):
        let_the_hour_pass()
        work_off_the_queue()
        builds.settle()
        assert proxy.count() == 2
    assert sorted(build.attempt for build in parked.all()) == [1, 1, 5]

    proxy.rules.clear()
    let_the_hour_pass()
    work_off_the_queue()
    assert {build.status for build in parked.all()} == {"ready"}
    assert not parked.filter(log__message__contains="last worker stopped").exists()


def test_a_brief_429_is_sat_out_and_one_without_a_time_is_handed_back(proxy, push, pull):
    reference, answers = push(unique()), [(429, {"Retry-After": "0.01"})]
    proxy.rules.append(lambda _: answers.pop() if answers else None)
    pull(reference)
    proxy.rules.append(lambda _: (429, {}))
    with pytest.raises(QuotaSpent) as spent:
        pull(reference)
    assert spent.value.until is None


def test_retry_after_is_seconds_or_a_date():
    def read(text):
        return client.retry_after_s(httpx.Headers({"Retry-After": text}))

    assert [read(text) for text in ("120", "9" * 400, "soon", "-5", "0")] == [120, 24 * 3600, None, None, None]
    assert read(format_datetime(timezone.now() + timedelta(hours=1), usegmt=True)) == pytest.approx(3600, abs=60)


@examples(200)
@given(st.lists(st.sampled_from(["Thu,", "31", "Dec", "9999", "0", "23:59:60", "GMT", "+9999", "1e9", "9" * 30])))
def test_any_retry_after_is_a_bounded_wait_or_none(words):
    wait_s = client.retry_after_s(httpx.Headers({"Retry-After": " ".join(words)}))
    assert wait_s is None or 0 < wait_s <= client.LONGEST_WAIT_S


def test_a_download_that_is_cut_again_and_again_fetches_each_byte_once_and_leaves_nothing(proxy, push, pull, tmp_path):
    image = unique(100_000)
    proxy.cut(layer_of(image), after_bytes=10_000, times=6)
    pull(push(image))
    assert [each.status for each in proxy.seen("GET", layer_of(image))] == [200, *[206] * 6]
    assert proxy.downloaded_bytes(layer_of(image)) == len(image.blobs[layer_of(image)])
    assert list(tmp_path.glob("blobs/*/*")) == []


@pytest.mark.parametrize(("cache_mib", "is_damaged", "extra_bytes"), [(1, False, 0), (0, False, 500), (1, True, None)])
def test_the_next_build_goes_on_from_a_cut_download(proxy, push, pull, tmp_path, cache_mib, is_damaged, extra_bytes):
    image = unique(100_000)
    reference, size = push(image), len(image.blobs[layer_of(image)])
    proxy.cut(layer_of(image), after_bytes=500)
    proxy.rules.append(lambda request: (503, {}) if "range" in request.headers else None)
    with pytest.raises(BuildOutage, match="answered 503"):
        pull(reference, AENV_LAYER_CACHE_MIB=cache_mib)
    if is_damaged:
        (kept,) = tmp_path.glob("blobs/*/*")
        kept.write_bytes(b"x" * 500)
    proxy.rules.clear()
    pull(reference)
    assert proxy.downloaded_bytes(layer_of(image)) == size + (size if is_damaged else extra_bytes)


def test_a_server_without_ranges_sends_the_blob_again(pull):
    image = unique(100_000)

    def answer(request):
        return 200, {}, image.blobs.get(request.path.rpartition("/")[2], image.manifest)

    with serve(answer) as address, Proxy(address) as proxy:
        proxy.cut(layer_of(image), after_bytes=500)
        assert pull(f"{proxy.address}/app").digest == digest_of(image.manifest)
        assert proxy.seen("GET", layer_of(image))[-1].headers["range"] == "bytes=500-"


@contextmanager
def tunnels(port):
    """A proxy that leads every CONNECT to one port of loopback. Yields its address, and the requests' heads."""
    heads = []

    def pour(source, sink):
        with suppress(OSError):
            while piece := source.recv(1 << 16):
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_WR)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            heads.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            with socket.create_connection(("127.0.0.1", port)) as far:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=pour, args=(far, self.connection), daemon=True).start()
                pour(self.connection, far)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", heads
        finally:
            server.shutdown()


@pytest.fixture
def names(monkeypatch):
    """The only names that resolve. Every connection passes through this too, so none can leave loopback."""
    known = {"127.0.0.1": "127.0.0.1", "inner.test": "127.0.0.1", "public.test": PUBLIC_ADDRESS}
    real = socket.getaddrinfo

    def resolve(host, port, *arguments, **options):
        if host not in known or (port is not None and known[host] != "127.0.0.1"):
            raise socket.gaierror(f"{host} is out of this test's reach")
        return real(known[host], port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(client, "RETRY_DELAYS_S", ())


def test_https_proxy_is_used_and_opens_no_way_to_a_private_address(registry, pull, names, tmp_path, settings):
    authority, image = trustme.CA(), unique()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("public.test", "inner.test", "hub.outside.test")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    direct = registry.push("proxied", image)
    with run_registry(registry.folder, tls=dict.fromkeys(("certificate", "key"), str(tmp_path / "server.pem"))) as tls:
        port = int(tls.address.partition(":")[2])
        inner = f"inner.test:{port}"
        with tunnels(port) as (address, heads):
            settings.HTTPS_PROXY, settings.NO_PROXY = f"http://ann:p%40ss@{address}", []
            settings.AENV_EXTRA_CA_FILE = tmp_path / "ca.pem"

            def asked_of_proxy(reference, **chosen):
                heads.clear()
                assert pull(reference, **chosen).digest == image.digest
                assert all("Proxy-Authorization: Basic YW5uOnBAc3M=" in head for head in heads)
                return [head.split()[1] for head in heads]

            assert asked_of_proxy("public.test/proxied") == [f"{PUBLIC_ADDRESS}:443"]
            outside = {"AENV_PROXY_DOMAINS": ["outside.test"]}
            assert asked_of_proxy("hub.outside.test/proxied", **outside) == ["hub.outside.test:443"]
            assert asked_of_proxy(f"{inner}/proxied", AENV_PRIVATE_REGISTRIES=[inner]) == [inner]
            for exempt in ("*", ".test", "inner.test", inner):
                assert asked_of_proxy(f"{inner}/proxied", AENV_PRIVATE_REGISTRIES=[inner], NO_PROXY=[exempt]) == []
            assert asked_of_proxy(direct) == []

            for host, message in (
                (inner, "not a public address"),
                (tls.address, "not a public address"),
                ("notoutside.test", "does not resolve.*AENV_PROXY_DOMAINS"),
            ):
                with pytest.raises(BuildError, match=message):
                    pull(f"{host}/proxied", AENV_PRIVATE_REGISTRIES=[], **outside)
            assert heads == []
            with pytest.raises(BuildError, match="CERTIFICATE_VERIFY_FAILED"):
                pull("other.outside.test/proxied", **outside)
            with pytest.raises(BuildOutage, match="HTTPS_PROXY is not an http or https URL"):
                pull("public.test/proxied", HTTPS_PROXY=f"socks5://{address}")
            with Proxy(port) as refusing, pytest.raises(BuildOutage, match="HTTPS_PROXY answered 407"):
                refusing.rules.append(lambda _: (407, {}))
                pull("public.test/proxied", HTTPS_PROXY=refusing.address)
