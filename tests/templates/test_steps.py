"""Steps run in a sandbox, and are cached."""

import json
import os
from contextlib import suppress

import pytest
from e2b import BuildException, Sandbox, Template, wait_for_file
from hypothesis import given
from hypothesis import strategies as st

from templates_app.builder import variables
from templates_app.errors import BuildError
from tests.api.support import query
from tests.support.examples import examples
from tests.templates.images import Build, new_name
from tests.templates.layers import file, tar


def build(instance, template, name=None, **options):
    """Returns the template's name and the log."""
    name, log = name or new_name(), []
    options = {"cpu_count": 1, "memory_mb": 256, **instance.sdk_options, **options}
    Template.build(template, name, on_build_logs=lambda entry: log.append(entry.message), **options)
    return name, log


def output(instance, name, command):
    with Sandbox.create(name, timeout=300 * instance.scale, **instance.sdk_options) as sandbox:
        return sandbox.commands.run(command, timeout=60 * instance.scale).stdout


def run(*args):
    return {"type": "RUN", "args": args}


@pytest.mark.slow
def test_what_a_step_adds_changes_and_deletes_ends_up_in_the_template(instance, busybox, soak):
    first = "mkdir -p /d/sub && echo old >/d/sub/old && echo a >/a && echo b >/b"
    second = (
        "rm -r /d /b /bin/touch && mkdir /d && echo new >/d/new && echo more >>/a"
        " && echo x >/x && ln /x /y && busybox chown 12:34 /x && busybox chmod 4755 /x"
    )
    template = Template().from_image(busybox).run_cmd(first, user="root")
    # In emulation each further build costs a minute.
    if soak or not instance.emulated:
        template = Template().from_template(build(instance, template)[0])
    name, _ = build(instance, template.run_cmd(second, user="root"))
    seen = output(instance, name, "ls /d; cat /a /x /y; stat -c '%a %u:%g %h' /y; ! ls /b /bin/touch")
    assert seen == "new\na\nmore\nx\nx\n4755 12:34 2\n"


@pytest.mark.slow
def test_the_steps_after_a_large_one_see_its_files_and_do_not_export_them_again(gvisor, busybox):
    large = f"busybox head -c 9000000 /dev/urandom >/large; touch /gone # {new_name()}"
    template = Template().from_image(busybox).run_cmd(large, user="root").set_envs({"A": "b"})
    name, _ = build(gvisor, template.run_cmd("stat -c %s /large >/size; rm /gone", user="root"))
    assert output(gvisor, name, "cat /size; stat -c %s /large; ! ls /gone") == "9000000\n9000000\n"
    stages = query(
        gvisor,
        "SELECT stage FROM templates_app_cachedstage s, templates_app_cachedstage_templates j, templates_app_template t"
        " WHERE j.cachedstage_id = s.id AND j.template_id = t.id AND t.name = ? ORDER BY s.id",
        name,
    )
    exported = [changes["size"] for row in stages if (changes := json.loads(row["stage"])["changes"])]
    assert (exported[0] > 9_000_000, exported[-1] < 100_000) == (True, True)


@pytest.mark.slow
def test_a_dockerfile_builds(gvisor, busybox, tmp_path):
    for path, content in {"app/main": "main", "app/lib/.hidden": "hidden", "one.txt": "1", "two.txt": "2"}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(content + "\n")
    (tmp_path / "app/link").symlink_to("/somewhere/else")
    dockerfile = f"""
        FROM {busybox}
        ARG PLACE=/srv
        ENV PATH=$PLACE/bin:$PATH GREETING="it's ${{MISSING:-fine}}"
        WORKDIR $PLACE
        RUN mkdir real && ln -s real linked
        COPY app code
        COPY one.txt linked
        COPY *.txt texts/
        USER ann
        COPY --chown=ann --chmod=600 two.txt /home/ann/deep/renamed
        RUN whoami >/tmp/who
    """.replace("\n", "\r\n")
    name, _ = build(gvisor, Template(file_context_path=tmp_path).from_dockerfile(dockerfile))
    seen = output(
        gvisor,
        name,
        "echo $GREETING ${PATH%%:*} $PWD $(whoami); cat /tmp/who code/main code/lib/.hidden real/one.txt texts/*;"
        "readlink code/link; stat -c '%U %a' code/main ~/deep ~/deep/renamed",
    )
    assert seen.splitlines() == [
        *("it's fine /srv/bin /srv ann", "ann", "main", "hidden", "1", "1", "2"),
        *("/somewhere/else", "root 644", "ann 755", "ann 600"),
    ]


@pytest.mark.slow
def test_a_rebuild_reruns_only_from_the_first_step_that_changed(gvisor, busybox, tmp_path):
    name = new_name()

    def stamp(step):
        return f"busybox od -An -N8 -tx8 /dev/urandom >{step} # {name}"

    def stamps(last, *, force_second=False, **options):
        template = Template(file_context_path=tmp_path).from_image(busybox).run_cmd(stamp("a")).copy("input", "input")
        template = (template.skip_cache() if force_second else template).run_cmd(stamp("b"))
        _, log = build(gvisor, template.run_cmd(f"{stamp('c')} {last}"), name, **options)
        return output(gvisor, name, "cat a b c").split(), sum(line.startswith("CACHED [") for line in log)

    def reruns(*args, **options):
        nonlocal before
        after, cached = stamps(*args, **options)
        changed, before = (
            "".join(step for step, old, new in zip("abc", before, after, strict=True) if old != new),
            after,
        )
        return changed, cached

    (tmp_path / "input").write_text("one")
    before, _ = stamps("first")
    assert reruns("first") == ("", 4)
    assert reruns("second") == ("c", 3)
    assert reruns("second", force_second=True) == ("bc", 2)
    (tmp_path / "input").write_text("two")
    assert reruns("second") == ("bc", 1)
    assert reruns("second", skip_cache=True) == ("abc", 0)


@pytest.mark.slow
def test_a_failure_names_its_step_and_shows_its_output_as_plain_text(client, busybox):
    noisy = r"printf '\033[2Jfirst\n10%%\r100%%\nbad \377\0byte'; echo ' why' >&2; exit 3"
    failed = Build(client).start(fromImage=busybox, steps=[run("true"), run(noisy), run("echo never")])
    reason = failed.fail()
    assert (reason["step"], reason["byPlatform"]) == ("2", False)
    assert reason["message"].endswith("exit status 3\nfirst\n100%\nbad \ufffdbyte why")
    assert "never" not in failed.log()
    refused = client.post("/sandboxes", json={"templateID": failed.name})
    assert (refused.status_code, "exit status 3" in refused.json()["message"]) == (400, True)


@pytest.mark.slow
def test_a_step_as_an_unknown_user_fails_in_e2bs_words(gvisor, busybox):
    with pytest.raises(BuildException, match="'id': command failed: unauthenticated: invalid username: 'nobody2'"):
        build(gvisor, Template().from_image(busybox).run_cmd("id", user="nobody2"))


def test_a_context_that_points_outside_itself_is_refused(client, busybox):
    made = Build(client)
    step = {"type": "COPY", "args": [".", "/app"], "filesHash": made.upload(tar(file("../../etc/passwd")))}
    assert "outside its root" in made.start(fromImage=busybox, steps=[step]).fail()["message"]


@pytest.mark.slow
def test_a_step_ends_despite_a_process_left_behind_and_its_output_is_bounded(client, gvisor, busybox):
    steps = [run(f"sleep 1000 & busybox seq 30000 # {os.urandom(4).hex()}")]
    made = Build(client).start(fromImage=busybox, steps=steps).succeed()
    last = client.get(f"{made.path}/status", params={"logsOffset": 19_900}).json()["logEntries"]
    assert len(last) < 200
    assert any("The rest is left out" in entry["message"] for entry in last)


@pytest.mark.slow
def test_the_start_command_is_already_running_in_each_sandbox_and_is_inherited(gvisor, busybox):
    start = "busybox od -An -N8 -tx8 /dev/urandom >/tmp/stamp; echo $$ >/tmp/pid; exec sleep 1000"
    name, _ = build(gvisor, Template().from_image(busybox).set_start_cmd(start, wait_for_file("/tmp/pid")))
    child, _ = build(gvisor, Template().from_template(name))
    stamps = [output(gvisor, each, "kill -0 $(cat /tmp/pid) && cat /tmp/stamp") for each in (name, name, child)]
    assert stamps[0] == stamps[1] != stamps[2]


@pytest.mark.slow
def test_a_start_command_that_fails_fails_the_build(client, busybox):
    reason = Build(client).start(fromImage=busybox, startCmd="echo no luck; exit 1", readyCmd="false").fail()
    assert (reason["step"], "no luck" in reason["message"]) == ("finalize", True)


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$A/${A}x$B$MISSING", "a/ax"),
        ("${B:-d}|${B-d}|${A:+p}|${B:+p}|${B+p}", "d||p||p"),
        ("${MISSING:-${A:+[$A]}}}", "[a]}"),
        (r"\$A $(id) $1 5$ a\b", r"$A $(id) $1 5$ a\b"),
    ],
)
def test_variables_are_substituted_as_in_a_dockerfile(text, expanded):
    assert variables.expand(text, {"A": "a", "B": ""}.get) == expanded


@examples(300)
@given(st.text("${}:-+A\\x", max_size=12))
def test_substitution_answers_or_refuses_and_escaping_turns_it_off(text):
    assert variables.expand(text.replace("$", "\\$"), {}.get) == text
    with suppress(BuildError):
        assert set(variables.expand(text, {"A": "a"}.get)) <= {"a", *text}
