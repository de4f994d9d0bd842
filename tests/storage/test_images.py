"""What images cost to store and to start, and what faults in the store do, with real sandboxes."""

import hashlib
import random

import msgspec
import pytest
import zstandard
from e2b import CommandExitException, Sandbox

from aenv_common.protocol.messages import Stack
from aenv_common.store.manifest import Manifest, layer_key
from aenv_common.store.objects import open_store
from hostagent.storage.protocol import Stats
from tests.storage.support import BLOCK, KIB, MIB, disk_use, noise
from tests.support.node import NodeHost
from tests.support.waiting import wait_until
from tests.templates.images import Build, Image, busybox_layer, debian_layer, import_image, new_name
from tests.templates.layers import file, tar
from tests.templates.registries import run_registry

pytestmark = pytest.mark.slow


@pytest.fixture
def registry(tmp_path):
    with run_registry(tmp_path) as running:
        yield running


def filler(size, seed):
    """No two blocks are alike, but it compresses well, which keeps large images cheap to pass around."""
    chance = random.Random(seed)
    return b"".join(chance.randbytes(512).ljust(BLOCK, b".") for _ in range(size // BLOCK))


def filler_layer(files):
    """From {path: size}."""
    return zstandard.compress(tar(*(file(path, filler(size, path)) for path, size in files.items())), 1)


def pull(instance, registry, *layers):
    name = new_name()
    with instance.client() as api:
        Build(api, name).start(fromImage=registry.push(name, Image(*layers))).succeed()
    return name


def root_of(instance, name):
    code = f"""
import json
from templates_app.models import Build
print(*(json.dumps(build.root) for build in Build.objects.all() if build.template.name == {name!r}))
"""
    return msgspec.json.decode(instance.python(code), type=Stack)


def stats_of(instance):
    with NodeHost(instance).agent() as agent:
        return msgspec.json.decode(agent.get("/storage").raise_for_status().content, type=Stats)


def wait_until_all_is_stored(instance):
    with NodeHost(instance).agent() as agent:
        wait_until(lambda: all(agent.get("/report").json()["captures"].values()), 120, "the node's uploads")


def stored_sizes(store, layers):
    """Of the objects that make up these layers."""
    keys = set()
    for layer in layers:
        manifest = Manifest.decode(layer, store.get(layer_key(layer)))
        keys |= {layer_key(layer), *(chunk.object_key for chunk in manifest.chunks())}
    found = {f"{kind}/{each.name}": each.size for kind in ("layers", "packs") for each in store.list(kind)}
    return {key: found[key] for key in keys}


def layers_in(instance, module):
    return set(instance.python(f"from {module} import referenced_layers; print(*referenced_layers())").split())


@pytest.mark.soak
def test_the_first_command_in_a_large_image_fetches_little_of_it(instance, registry, record_property):
    parts, files = 4, 50
    debian = zstandard.compress(debian_layer(), 1)
    data = [filler_layer({f"data/{part}-{index}": 4 * MIB for index in range(files)}) for part in range(parts)]
    # Otherwise it would find Debian's chunks there, from `base`.
    host = NodeHost(instance)
    host.sh(f"find {host.folder}/storage/cache -type f -delete")

    name = pull(instance, registry, debian, *data)
    with Sandbox.create(name, timeout=300 * instance.scale) as sandbox:
        assert sandbox.commands.run("python3 -c 'print(6 * 7)'", timeout=60 * instance.scale).stdout == "42\n"
        # This includes the boot that made the template's memory snapshot.
        root = root_of(instance, name)
        fetched = stats_of(instance).fetched_bytes[root.layers[0]]
        digest = sandbox.commands.run("md5sum /data/0-4", timeout=60 * instance.scale).stdout.split()[0]
    with instance.client() as api:
        api.delete(f"/templates/{name}").raise_for_status()

    record_property("image_mib", root.size / MIB)
    record_property("fetched_mib", fetched / MIB)
    assert root.size >= 1024 * MIB
    assert MIB < fetched < root.size / 10
    assert digest == hashlib.md5(filler(4 * MIB, "data/0-4")).hexdigest()


@pytest.mark.timeout(900)
@pytest.mark.soak
def test_many_images_of_one_base_cost_little_more_than_one_and_run_in_a_small_cache(
    start_instance, registry, record_property
):
    count = 20
    shared = {f"usr/share/{index // 100}/{index}": 100 * KIB for index in range(2048)}
    base = [busybox_layer(), filler_layer(shared)]
    limit_mib = (200 + 20) // 4
    instance = start_instance(
        env={"AENV_CACHE_LIMIT_MIB": str(limit_mib), "AENV_PRIVATE_REGISTRIES": f"http://{registry.address}"}
    )
    store = open_store(str(instance.data_dir / "store"))
    built_in = layers_in(instance, "templates_app.cache") | layers_in(instance, "sandboxes.snapshots")

    # It sorts first, so that it moves all else in the image, and by a different distance each time.
    tasks = [filler(MIB + index * BLOCK, index) for index in range(count)]
    names = [pull(instance, registry, *base, tar(file("app/task", task))) for task in tasks]
    one = sum(stored_sizes(store, root_of(instance, names[0]).layers).values())
    images = layers_in(instance, "templates_app.cache") - built_in
    together = sum(stored_sizes(store, images).values())
    wait_until_all_is_stored(instance)
    memory = sum(stored_sizes(store, layers_in(instance, "sandboxes.snapshots") - images - built_in).values())
    for key, size in {"one_mib": one, "together_mib": together, "memory_snapshots_mib": memory}.items():
        record_property(key, size / MIB)
    assert together < (1 + 0.015 * count) * one

    for index, (name, task) in enumerate(zip(names, tasks, strict=True)):
        with Sandbox.create(name) as sandbox:
            assert sandbox.files.read("/app/task", format="bytes") == task
            read = sandbox.commands.run(f"cat /usr/share/{index}/* | busybox md5sum").stdout.split()[0]
            paths = sorted(path for path in shared if path.startswith(f"usr/share/{index}/"))
            assert read == hashlib.md5(b"".join(filler(shared[path], path) for path in paths)).hexdigest()
        assert disk_use(instance.data_dir / "node/storage/cache") <= limit_mib * MIB
    stats = stats_of(instance)
    record_property("pinned_mib", stats.pinned_bytes / MIB)
    assert stats.cache_peak_bytes <= limit_mib * MIB < stats.evicted_bytes


@pytest.fixture(scope="module")
def on_s3(start_module_instance, s3_server):
    env = {"AENV_STORE_URL": s3_server.url("instance"), "AENV_CACHE_LIMIT_MIB": "1", "AENV_POOL_SIZE": "0"}
    return start_module_instance(env=env)


def test_a_corrupt_chunk_in_s3_is_an_error_in_the_sandbox_and_never_data(on_s3, s3_server):
    name, content = new_name(), noise(16 * MIB)
    import_image(on_s3, name, [busybox_layer(), tar(file("data", content))])
    store = open_store(s3_server.url("instance"))
    (layer,) = root_of(on_s3, name).layers
    chunks = Manifest.decode(layer, store.get(layer_key(layer))).chunks()
    chunk = chunks[len(chunks) * 3 // 5]
    key, start, end = chunk.object_key, chunk.offset, chunk.offset + chunk.length
    sound = store.get(key)
    assert zstandard.decompress(sound[start:end]) in content
    store.put(key, sound[: end - 100] + bytes(100) + sound[end:])

    with Sandbox.create(name, **on_s3.sdk_options) as sandbox:
        with pytest.raises(CommandExitException, match="Input/output error"):
            sandbox.commands.run("cat /data >/tmp/copy")
        assert content.startswith(sandbox.files.read("/tmp/copy", format="bytes"))
        assert key in (on_s3.data_dir / "node/storage/daemon.log").read_text()
        store.put(key, sound)
        assert sandbox.files.read("/data", format="bytes") == content


def test_during_an_s3_outage_a_resume_says_so_and_afterwards_it_works(on_s3, s3_server):
    sandbox = Sandbox.create("base", **on_s3.sdk_options)
    sandbox.files.write("/tmp/state", "kept")
    sandbox.pause()
    wait_until_all_is_stored(on_s3)
    s3_server.stop()
    try:
        with on_s3.client() as api:
            refused = api.post(f"/sandboxes/{sandbox.sandbox_id}/connect", json={"timeout": 60})
    finally:
        s3_server.start()
    assert refused.status_code == 503
    assert "s3://aenv-test/instance/ is unavailable after 5 attempts" in refused.json()["message"]
    assert sandbox.connect().files.read("/tmp/state") == "kept"
    sandbox.kill()
