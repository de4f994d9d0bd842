"""What becomes of Harbor's task folders. No sandbox is started."""

import os

import pytest

from aenv.rollouts import TaskSetError, load_harbor, load_tasks
from aenv.rollouts.tasksets import loading
from tests.tasksets.support import HARBOR, write_harbor

COMPOSE = "environment/docker-compose.yaml"
EVERYTHING = """
version = "1.0"
[task]
name = "acme/answer"
[metadata]
anything = ["at", "all"]
[agent]
user = 1000
timeout_sec = 90
network_mode = "no-network"
[verifier]
user = "root"
timeout_sec = 30.5
env = {KEY = "${JUDGE_KEY}"}
[environment]
docker_image = "ghcr.io/acme/answer:1"
cpus = 1.5
memory = "2G"
storage = "10G"
gpus = 0
mcp_servers = []
workdir = "/app"
env = {A = "plain $A", B = "${HOME:-default}", C = ""}
"""


def test_the_settings_reach_the_task_and_the_hosts_variables_do_not(tmp_path):
    instruction = "<!-- a canary GUID -->\n# CANARY\n\n# Title\ncanary\n"
    write_harbor(tmp_path, {"task.toml": EVERYTHING, "instruction.md": instruction})
    (task,) = load_harbor(tmp_path, variables={"JUDGE_KEY": "secret"})
    assert (task.name, task.prompt, task.template.image) == (
        "acme/answer",
        "# Title\ncanary\n",
        "ghcr.io/acme/answer:1",
    )
    assert (task.user, task.cwd, task.cpu_count, task.memory_mib) == ("1000", "/app", 2, 2048)
    assert task.env == {"A": "plain $A", "B": "default", "C": ""}
    assert (task.internet, task.grade_with_internet, task.grade_with_processes) == (False, True, False)
    verifier = task.grader.verifier
    assert (verifier.user, verifier.timeout_s, verifier.env) == ("root", 30.5, {"KEY": "secret"})
    assert task.solution.agent.timeout_s == 90
    assert "secret" not in repr(task)


@pytest.mark.parametrize(
    ("settings", "internet"),
    [("", True), ("allow_internet = false", False), ('allow_internet = false\nnetwork_mode = "public"', True)],
)
def test_the_internet_is_as_in_harbor(tmp_path, settings, internet):
    (task,) = load_harbor(write_harbor(tmp_path, {"task.toml": f"[environment]\n{settings}"}))
    assert task.internet == task.grade_with_internet == internet


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"environment/compose.yaml": ""}, "Rename it to docker-compose.yaml"),
        ({COMPOSE: "services:\n  main:\n    privileged: true"}, "docker-compose.yaml, line 3"),
        ({COMPOSE: "services: {main: {volumes: ['../..:/host']}}"}, "outside"),
        ({"task.toml": "environment.gpus = 1"}, "environment.gpus asks for a GPU"),
        ({"task.toml": '[[steps]]\nname = "a"', "instruction.md": None}, "steps asks for a task of several steps"),
        ({"task.toml": '[[environment.mcp_servers]]\nname = "a"'}, "environment.mcp_servers.url is missing"),
        ({"task.toml": '[[environment.mcp_servers]]\nheaders.A = "b"'}, "environment.mcp_servers.headers"),
        ({"task.toml": 'environment.os = "windows"', "tests/test.sh": None}, "environment.os is 'windows'"),
        ({"task.toml": 'agent.network_mode = "allowlist"'}, "agent.network_mode is 'allowlist'"),
        ({"task.toml": 'verifier.environment_mode = "separate"'}, "verifier.environment_mode"),
        ({"task.toml": "[verifier.environment]"}, "verifier.environment asks for a separate container"),
        ({"task.toml": "environment.cpu = 2"}, "does not know the setting environment.cpu"),
        ({"task.toml": 'environment.memory = "2 gigs"'}, 'a size such as "2G"'),
        ({"task.toml": 'solution.env.A = "${HOME}"'}, "--env HOME=VALUE"),
        ({"task.toml": "\n\ncpus = = 2"}, "line 3"),
        ({"instruction.md": "\n"}, "instruction.md is empty"),
        ({"tests/test.sh": "#!/bin/sh\r\n# é".encode("latin-1")}, "test.sh, line 2: this is not UTF-8"),
        ({"task.toml": None}, "task.toml is missing"),
        ({"tests/test.sh": None}, "tests/test.sh is missing"),
        ({"tests/.harborignore": "*.log"}, ".harborignore is not supported"),
        ({"environment/Dockerfile": None}, "Add environment/Dockerfile, or environment.docker_image"),
        ({"environment/Dockerfile": "FROM a\nCOPY gone /"}, "Dockerfile, line 2: cannot copy 'gone'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(TaskSetError) as raised:
        load_harbor(write_harbor(tmp_path, changes))
    assert str(raised.value).startswith(f"{tmp_path}: ") and message in str(raised.value)


def test_a_link_may_lead_to_the_tasks_other_files_and_not_to_the_hosts(tmp_path):
    task = write_harbor(tmp_path / "task")
    (task / "tests/given.md").symlink_to("../instruction.md")
    (link,) = [each for each in load_harbor(task)[0].grader.files if each.header.name == "given.md"]
    assert link.header.isreg() and link.content.read_text() == HARBOR["instruction.md"]
    (tmp_path / "private").write_text("mine")
    (task / "tests/stolen").symlink_to(tmp_path / "private")
    with pytest.raises(TaskSetError, match="tests/stolen is a link to outside the task"):
        load_harbor(task)


def test_tasks_are_found_in_a_folder_and_one_bad_one_can_be_left_out(tmp_path):
    for name in ("b", "hash/a", ".git/c"):
        write_harbor(tmp_path / name)
    write_harbor(tmp_path / "gpu", {"task.toml": "environment.gpus = 1"})
    errors = []
    assert [task.name for task in load_tasks(tmp_path, on_invalid=errors.append)] == ["b", "a"]
    assert [str(error).partition(":")[0] for error in errors] == [str(tmp_path / "gpu")]
    assert [task.name for task in load_tasks(tmp_path / "b/task.toml")] == ["b"]
    with pytest.raises(TaskSetError, match=r"There is no task\.toml"):
        load_tasks(tmp_path / "b/tests")


def test_cmd_is_dropped_and_an_entrypoint_is_kept_as_in_harbor(tmp_path):
    def start_command(dockerfile):
        (task,) = load_harbor(write_harbor(tmp_path, {"environment/Dockerfile": f"FROM a\n{dockerfile}"}))
        return task.template.plan.start_command

    assert start_command('CMD ["python"]') is None
    assert start_command('ENTRYPOINT ["/init"]\nCMD ["python"]') == "/init sh -c 'sleep infinity'"


def test_only_a_tasks_content_decides_its_template_and_its_digest(tmp_path):
    def identity(name, changes=None):
        folder = write_harbor(tmp_path / name, changes)
        os.utime(folder / "environment/Dockerfile", (len(name), len(name)))
        (entry,) = loading.read(folder, {})
        return entry.task.template, entry.digest, entry.task.prompt

    template, digest, prompt = identity("plain")
    windows = {name: content.replace("\n", "\r\n").encode("utf-8-sig") for name, content in HARBOR.items()}
    assert identity("from-windows", windows) == (template, digest, prompt)
    for index, name in enumerate(["tests/data", "solution/solve.sh", "environment/data", "environment/Dockerfile"]):
        other_template, other_digest, _ = identity(str(index), {name: "FROM other"})
        assert other_digest != digest
        assert (other_template == template) == (not name.startswith("environment/"))


STACK = """
services:
  main:
    image: ${MAIN_IMAGE_NAME}
    depends_on: [judge]
  judge:
    build: ${CONTEXT_DIR}/judge
    environment: [HOME, "KEY=${KEY}", "LEVEL=${LEVEL}"]
    volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
"""


def test_a_compose_file_is_merged_over_harbors_main_service_and_reads_no_variable_of_the_hosts(tmp_path):
    def load(name, key="secret", judge="FROM b"):
        files = {COMPOSE: STACK, "environment/judge/Dockerfile": judge, "task.toml": 'environment.env.LEVEL = "3"'}
        return load_harbor(write_harbor(tmp_path / name, files), variables={"KEY": key})[0]

    task = load("one")
    main, judge = task.template.plan.base.services
    assert (main.image.base, main.settings["command"]) == ("e2bdev/base", ["sh", "-c", "sleep infinity"])
    assert (main.settings["env"], judge.settings["env"]) == ({"LEVEL": "3"}, {"KEY": "secret", "LEVEL": "3"})
    assert main.settings["volumes"] == judge.settings["volumes"] != []
    assert task.setup.files == [] and "secret" not in repr(task)
    assert load("moved").template == task.template
    assert len({each.template.name for each in (task, load("key", key="other"), load("judge", judge="FROM c"))}) == 3


def test_an_entrypoint_gets_the_tasks_variables_and_a_large_disk_is_asked_for(tmp_path):
    def template(settings, dockerfile='FROM a\nENTRYPOINT ["/init"]'):
        files = {"task.toml": f"[environment]\n{settings}", "environment/Dockerfile": dockerfile}
        return load_harbor(write_harbor(tmp_path, files))[0].template

    assert template('env.A = "$1"').plan.steps[-1].args == ["A", "\\$1"]
    assert template('env.A = "1"') != template('env.A = "2"')
    assert template('env.A = "1"', "FROM a") == template("storage_mb = 10240", "FROM a")
    assert template('storage = "20G"').disk_mib == template('docker_image = "a"\nstorage_mb = 20480').disk_mib == 20480


def test_the_prompt_names_the_mcp_servers(tmp_path):
    servers = '[{name = "a", url = "http://a/sse"}, {name = "b", transport = "stdio", command = "b", args = ["c d"]}]'
    (task,) = load_harbor(write_harbor(tmp_path, {"task.toml": f"environment.mcp_servers = {servers}"}))
    assert task.prompt.endswith("MCP servers:\n- a (sse): http://a/sse\n- b (stdio): b 'c d'\n")
