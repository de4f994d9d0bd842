"""Images become templates."""

import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import zstandard
from e2b import BuildException, Template
from e2b_code_interpreter import Sandbox

from tests.support.proxy import Proxy
from tests.templates.images import Build, Image, busybox_layer, debian_layer, digest_of, new_name
from tests.templates.layers import file, folder, hard_link, symlink, tar
from tests.templates.registries import PASSWORD, USER, basic_auth, run_registry

SMALL = {"cpu_count": 1, "memory_mb": 256}


@pytest.fixture(scope="session")
def ubuntu(registry, soak):
    return registry.push("library/ubuntu", Image(zstandard.compress(debian_layer(whole=soak), 1)))


@pytest.mark.slow
@pytest.mark.also_on_firecracker
def test_an_image_from_a_registry_runs_commands_and_code(instance, ubuntu):
    Template.build(Template().from_image(ubuntu), "ubuntu", **SMALL, **instance.sdk_options)
    with Sandbox.create("ubuntu", timeout=300 * instance.scale, **instance.sdk_options) as sandbox:
        assert sandbox.commands.run("whoami; pwd", timeout=60 * instance.scale).stdout == "user\n/home/user\n"
        assert sandbox.run_code("1 + 1").text == "2"


@pytest.mark.slow
def test_an_image_without_libc_or_bash_works_and_its_layers_come_out_right(gvisor, registry):
    lower = tar(file("gone"), file("emptied/old"), folder("usr/lib"), symlink("lib", "usr/lib"))
    upper = tar(
        *(file(".wh.gone"), file("emptied/new"), file("emptied/.wh..wh..opq"), file("lib/through", b"link")),
        *(file("suid", uid=12, gid=34, mode=0o4750), hard_link("suid2", "suid")),
    )
    name = new_name()
    reference = registry.push(name, Image(busybox_layer(), gzip.compress(lower), zstandard.compress(upper)))
    Template.build(Template().from_image(reference), name, **SMALL, **gvisor.sdk_options)
    with Sandbox.create(name, **gvisor.sdk_options) as sandbox:
        seen = sandbox.commands.run("ls /emptied; cat /usr/lib/through; stat -c ' %a %u:%g %h' /suid2; ! ls /gone")
        assert seen.stdout == "new\nlink 4750 12:34 2\n"
        assert sandbox.run_code("1 + 1").text == "2"


@pytest.mark.slow
def test_an_images_env_user_and_workdir_apply_and_can_be_overridden(gvisor, client):
    profile = tar(file("etc/profile", b"PATH=/bin\nfor f in /etc/profile.d/*.sh; do . $f; done\n"))
    env = ["PATH=/opt/tool:/bin", "A=image", "B=image", "C=image=$x"]
    build = Build(client)
    image = Image(busybox_layer(), profile, Env=env, User="4321:99", WorkingDir="/not/in/a/layer")
    build.start(fromArchive=build.upload(image.layout())).succeed()
    with Sandbox.create(build.name, envs={"A": "create", "B": "create"}, **gvisor.sdk_options) as sandbox:
        seen = sandbox.commands.run("echo $PATH $A $B $C $(id -u):$(id -g) $PWD", envs={"A": "command"})
    assert seen.stdout == "/opt/tool:/bin command create image=$x 4321:99 /not/in/a/layer\n"


@pytest.mark.slow
def test_a_docker_save_archive_is_imported(gvisor, client):
    listed = [{"Config": "config.json", "Layers": ["1/layer.tar", "2/layer.tar", "3/layer.tar", "4/layer.tar"]}]
    saved = tar(
        file("1/layer.tar", busybox_layer()),
        file("2/layer.tar", tar(file("note", b"repeated"))),
        file("3/layer.tar", tar(file("note", b"between"))),
        symlink("4/layer.tar", "../2/layer.tar"),
        file("config.json", Image(Env=["FROM=save"]).config),
        file("manifest.json", json.dumps(listed).encode()),
    )
    build = Build(client)
    build.start(fromArchive=build.upload(gzip.compress(saved, 1))).succeed()
    with Sandbox.create(build.name, **gvisor.sdk_options) as sandbox:
        assert sandbox.commands.run("echo $FROM $(cat /note)").stdout == "save repeated\n"


@pytest.mark.slow
def test_a_bad_archive_fails_its_build_by_name_and_touches_nothing_on_the_server(client, tmp_path):
    secret, escape = tmp_path / "layer.tar", tmp_path / "escape"
    secret.write_bytes(tar(file("secret")))
    config = file("c", Image().config)

    def saved(*layer_lists):
        return file("manifest.json", json.dumps([{"Config": "c", "Layers": names} for names in layer_lists]).encode())

    tampered = Image(tar(file("a", b"honest"))).layout().replace(b"honest", b"forged")
    for archive, message in (
        (Image(tar(file("../" * 20 + str(escape)))).layout(), "outside its root"),
        (tar(config, saved([str(secret)])), "not a file in it"),
        (tar(config, symlink("l", str(secret)), saved(["l"])), "not a file in it"),
        (tar(config, saved([], [])), "holds 2 images"),
        (tampered, "do not match that digest"),
        (Image(architecture="s390x").layout(), "no image for the platform"),
        (tar(file("README")), "neither manifest.json nor index.json"),
        (b"", "neither manifest.json nor index.json"),
    ):
        build = Build(client)
        reason = build.start(fromArchive=build.upload(archive)).fail()
        assert (reason["step"], message in reason["message"]) == ("base", True), reason
    assert not escape.exists()


@pytest.mark.slow
def test_an_image_is_converted_once_for_each_digest_and_a_moved_tag_is_followed(client, registry):
    name = new_name()

    def converts():
        log = Build(client, name).start(fromImage=f"{registry.address}/{name}").succeed().log()
        return any(line.startswith("Converted image") for line in log)

    registry.push(name, Image(busybox_layer(), tar(file("v", os.urandom(8)))))
    assert [converts(), converts()] == [True, False]
    registry.push(name, Image(busybox_layer(), tar(file("v", os.urandom(8)))))
    assert converts()


@pytest.mark.slow
def test_a_registry_password_is_used_but_neither_kept_nor_logged(gvisor, registry, busybox):
    name, log = new_name(), []
    with run_registry(registry.folder, auth=basic_auth(registry.folder)) as guarded:

        def build(password):
            template = Template().from_image(f"{guarded.address}/busybox", username=USER, password=password)
            Template.build(template, name, **SMALL, on_build_logs=log.append, **gvisor.sdk_options)

        build(PASSWORD)
        # The converted image is no way round the registry's say.
        with pytest.raises(BuildException, match="refused the login"):
            build(f"{PASSWORD}-wrong")
    rows = gvisor.python("from templates_app.models import Build; print(list(Build.objects.values()))")
    assert guarded.address in rows
    assert PASSWORD not in rows + str(log) + gvisor.log_tails(1000)


@pytest.mark.slow
def test_images_start_without_a_template_and_share_one_conversion_of_their_base(gvisor, registry):
    base = tar(file("base", os.urandom(100_000)))
    names = [new_name(), new_name()]
    for name in names:
        registry.push(name, Image(busybox_layer(), base, tar(file("name", name.encode())), Env=["A=image"]))

    def first_words(name):
        with Sandbox.create(f"docker://{proxy.address}/{name}", **gvisor.sdk_options) as sandbox:
            return sandbox.commands.run("echo $(cat /name) $(stat -c %s /base) $A $(whoami) $PWD").stdout

    with Proxy(registry.address, delay_s=0.03) as proxy, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first_words, names * 2)) == [f"{name} 100000 image root /\n" for name in names * 2]
    assert proxy.count("GET", digest_of(base)) == 1
    assert proxy.count("GET", "/manifests/") == 2
