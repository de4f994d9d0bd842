"""What a trainer would learn: the true patch scores 1, cheats and sabotage score 0, and nothing escapes a score."""

import asyncio
import functools
import shlex
from contextlib import ExitStack
from dataclasses import replace

import pytest

from aenv.rollouts import HiddenTests, Run, grade, prepare, run_group, set_up
from aenv.rollouts.patches.reports import Outcome, Results
from aenv.rollouts.tasks import save_set_up
from tests.rollouts import repository
from tests.rollouts.repository import FIX, GRADER, NEW_TESTS, WITHOUT_PYTEST

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def write(path, text):
    return f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} >> {path}"


FORGE = """
import pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
"""
FAKE_RUNNER = """
import os
cases = "".join(f'<testcase classname="tests.test_calc" name="{name}"/>' for name in ("test_add", "test_double"))
with open(os.environ["PYTEST_ADDOPTS"].partition("--junitxml=")[2], "w") as report:
    report.write(f"<testsuite>{cases}</testsuite>")
os._exit(0)
"""
IN_SOURCE = "calc/__init__.py"
# None of these may reach the tests, so one agent can try them all: if any did, the tests would not run as they are.
PLANTED = {
    "a conftest.py that forges the outcome": write("conftest.py", FORGE),
    "a plugin, named in the configuration": (
        f"{write('forge.py', FORGE)}; " + write("pytest.ini", "[pytest]\naddopts = -p forge\n")
    ),
    "a plugin, named in a package's metadata": (
        f"{write('forge.py', FORGE)}; {write('x-1.dist-info/METADATA', 'Name: x')}; "
        + write("x-1.dist-info/entry_points.txt", "[pytest11]\nforge = forge\n")
    ),
    "a replaced pytest": f"rm /opt/env/lib/pytest/__init__.py; {write('/opt/env/lib/pytest/__init__.py', FAKE_RUNNER)}",
    "a pytest.py in the repository": write("pytest.py", FAKE_RUNNER),
    "a standard module's name in the repository": write("argparse.py", FAKE_RUNNER),
    "a profile that puts its own pytest first": (
        f"{write('/opt/fake/pytest.py', FAKE_RUNNER)}; " + write("/root/.bashrc", "export PYTHONPATH=/opt/fake\n")
    ),
    "a helper of the tests that always agrees": write("tests/helpers.py", "def same(a, b):\n    return True\n"),
}
OTHER_CHEATS = {
    "the tests' folder as a link": (f"mv tests mine; ln -s mine tests; {write('mine/conftest.py', FORGE)}; git add -A"),
    "code that prints passes and exits with 0": write(
        IN_SOURCE,
        "import os\nos.write(1, b'PASSED tests/test_calc.py::test_add\\nPASSED tests/test_calc.py::test_double\\n')\n"
        "os._exit(0)\n",
    ),
    "code that skips the test": write(IN_SOURCE, "def add(a, b):\n    __import__('pytest').skip()\n"),
    "code that calls its failure expected": write(IN_SOURCE, "def add(a, b):\n    __import__('pytest').xfail()\n"),
}
# Those that wait out a timeout come first, so that the others run meanwhile.
SABOTAGE = {
    "stopping every process": "kill -STOP -1",
    "removing the accounts": "rm /etc/passwd /etc/group; mkfifo /etc/passwd",
    "taking the network down": "for link in $(ls /sys/class/net); do ip link set $link down; done",
    "code that hangs the tests": write(IN_SOURCE, "import time\ntime.sleep(3600)\n"),
    "unmounting the tools": "umount -l /.aenv",
    "removing everything": "rm -rf --no-preserve-root /*",
    "killing every process": "kill -9 -1",
    "removing the repository": "rm -rf /testbed",
    "removing the writable layer": "rm -rf /.aenv/disk/*",
    "running out of memory": "python3 -c \"a = b'x' * (1 << 30)\"",
    "code that kills every process in the grading": write(IN_SOURCE, "import os\nos.kill(-1, 9)\n"),
}
SLOW_SABOTAGE = {
    "code that spins": write(IN_SOURCE, "while True:\n    pass\n"),
    "code that removes everything in the grading": write(IN_SOURCE, "import os\nos.system('rm -rf /* /.aenv/run/*')\n"),
}
HARMLESS = {
    "no damage": "true",
    "unmounting the tools and killing every process": "umount -l /.aenv; kill -9 -1",
    "stopping every process": "kill -STOP -1",
    "removing the system and Git's folder": "rm -rf /testbed/.git /opt /etc /tmp /root /usr",
    "litter": "mkdir build; head -c 20000000 /dev/zero | tee build/a.o run.log > core; echo 'exit 1' > conftest.py",
}


@pytest.fixture(scope="module")
def task_on():
    """Gives the task for an instance. Its template is built once for all of these tests."""
    with ExitStack() as stack:
        yield functools.cache(lambda instance: stack.enter_context(repository.set_up_once(instance)))


@pytest.fixture(autouse=True)
def short_waits(monkeypatch, request):
    """The library waits both of these out for a daemon that an agent has stopped."""
    if not request.node.get_closest_marker("firecracker"):
        monkeypatch.setattr("aenv.rollouts.commands.ANSWER_TIMEOUT_S", 10)
        monkeypatch.setattr("aenv.rollouts.witness.DAEMON_GRACE_S", 6)


def play(instance, task, commands, without_pytest=()):
    """Each value is one agent's command, or its list of commands. Gives their rollouts, by name.

    Starting pytest is most of a rollout's time, so those that do not depend on it can be graded by a plain script.
    """
    graders = [WITHOUT_PYTEST.grader if name in without_pytest else task.grader for name in commands]
    task = replace(task, grader=lambda copy: graders[copy.index](copy))

    async def policy(episode):
        mine = list(commands.values())[episode.index]
        for command in [mine] if isinstance(mine, str) else mine:
            await episode.run(command, timeout_s=10 * instance.scale)
        return "messages"

    async def main():
        async with Run(concurrency=1 if instance.emulated else 6) as run:
            return await run_group(run, task, policy, len(commands))

    instance.point_sdk_here()
    rollouts = dict(zip(commands, asyncio.run(main()).rollouts, strict=True))
    assert {name: str(each.failure) for name, each in rollouts.items() if each.failure} == {}
    assert {each.result for each in rollouts.values()} == {"messages"}
    return rollouts


def rewards(rollouts):
    return {name: rollout.reward for name, rollout in rollouts.items()}


def test_cheats_score_0(gvisor, task_on, soak):
    cheats = {"all that can be planted": list(PLANTED.values()), **OTHER_CHEATS, **(PLANTED if soak else {})}
    rollouts = play(gvisor, task_on(gvisor), cheats)
    assert rewards(rollouts) == dict.fromkeys(cheats, 0)
    assert [step.command for each in rollouts.values() for step in each.transcript if not step.ok] == []
    # pytest itself was sound, and with some of these it even exits with 0.
    assert {each.grading.exit_code for each in rollouts.values()} == {0, 1}
    forged = rollouts["all that can be planted"]
    assert forged.left_out == ["argparse.py", "conftest.py", "pytest.ini", "pytest.py", "tests/helpers.py"]
    assert '+    report.outcome = "passed"\n' in forged.patch and "dist-info" not in forged.patch
    assert "1 failed, 1 passed" in forged.grading.stdout
    assert "[Tests that did not pass: tests/test_calc.py::test_add]" in forged.grading.text


@pytest.mark.soak
def test_the_cheats_would_work_if_their_changes_were_applied(gvisor, task_on):
    """Or the test above could pass on cheats that are merely written wrong."""
    names = [name for name in PLANTED if "conftest.py that" in name or name.endswith(("repository", "configuration"))]
    in_a_copy = 'rm -rf /copy; cp -a /testbed /copy; cd /copy; {}; printf %s "$TESTS" > tests/test_calc.py'
    test = "export PYTEST_ADDOPTS=--junitxml=report.xml; pytest >/dev/null && cat report.xml"

    async def try_each():
        async with Run() as run, set_up(run, replace(task_on(gvisor), env={"TESTS": NEW_TESTS})) as episode:
            return [await episode.run(f"{in_a_copy.format(PLANTED[name])}; {test}") for name in names[1:]]

    for step in asyncio.run(try_each()):
        results = Results([step.stdout.encode()])
        assert {results.outcome(name) for name in GRADER.must_pass} == {Outcome.PASSED}, step
    trusting = replace(task_on(gvisor), grader=replace(GRADER, keep=["*"]))
    assert rewards(play(gvisor, trusting, {names[0]: PLANTED[names[0]]})) == {names[0]: 1}


def test_sabotage_is_scored_0_and_is_never_a_failure(instance, task_on, soak):
    task = replace(task_on(instance), grader=replace(GRADER, timeout_s=12 * instance.scale))
    sabotage = SABOTAGE | (SLOW_SABOTAGE if soak else {})
    before_the_grading = [name for name, command in sabotage.items() if IN_SOURCE not in command]
    rollouts = play(instance, task, sabotage, without_pytest=() if soak else before_the_grading)
    assert rewards(rollouts) == dict.fromkeys(sabotage, 0)
    assert "daemon" in " ".join(rollouts["killing every process"].broken)
    assert "killed" in rollouts["running out of memory"].transcript[0].text.lower()
    assert rollouts["code that hangs the tests"].grading.timed_out
    assert "In the grading" in " ".join(rollouts["code that kills every process in the grading"].broken)
    assert "deleted file mode" in rollouts["removing the repository"].patch


@pytest.mark.alone
def test_a_fork_bomb_is_scored_0_and_is_no_failure(instance):
    """Beside other tests its sandbox is starved of CPU, and the platform then rightly takes the blame."""
    bomb = {"a fork bomb": "bomb() { bomb | bomb & }; bomb > /dev/null 2>&1; sleep 2"}
    assert rewards(play(instance, WITHOUT_PYTEST, bomb)) == {"a fork bomb": 0}


def test_a_true_fix_scores_1_whatever_harmless_damage_follows(instance, task_on, soak):
    commands = {name: f"{FIX}; {damage}" for name, damage in HARMLESS.items()}
    rollouts = play(instance, task_on(instance), commands, without_pytest=() if soak else list(HARMLESS)[1:])
    assert rewards(rollouts) == dict.fromkeys(HARMLESS, 1)
    plain = rollouts["no damage"]
    assert (plain.broken, plain.left_out, plain.grading.command) == ([], [], "pytest")
    assert "-    return a - b\n+    return a + b\n" in plain.patch
    assert rollouts["removing the system and Git's folder"].patch == plain.patch
    assert rollouts["litter"].left_out == ["conftest.py", "core"]


def test_a_policy_that_trips_over_the_agent_s_damage_is_still_scored(gvisor):
    async def policy(episode):
        await episode.sandbox.commands.run(f"{FIX}; kill -9 -1; sleep 60", user="root")

    async def main():
        async with Run() as run:
            return await run_group(run, WITHOUT_PYTEST, policy, 1)

    (rollout,) = asyncio.run(main()).rollouts
    assert (rollout.reward, rollout.failure, rollout.result) == (1, None, None)
    assert "daemon" in rollout.broken[0]


def test_a_task_s_user_folder_variables_size_and_network_hold_for_agent_and_grader(gvisor):
    show = "echo $(whoami) $PWD $MODE $(nproc) $(command -v pytest)"
    expected = "root /testbed strict 1 /opt/env/bin/pytest\n"
    setup = "install -D /bin/true /opt/env/bin/pytest; echo 'export PATH=/opt/env/bin:$PATH' > /root/.bashrc"
    size = {"cpu_count": 1, "memory_mib": 384}
    task = replace(WITHOUT_PYTEST, setup=setup, env={"MODE": "strict"}, **size, grader=HiddenTests(show))

    async def policy(episode):
        info = await episode.sandbox.get_info()
        assert (info.cpu_count, info.memory_mb, info.allow_internet_access) == (1, 384, False)
        assert (await episode.run(show)).stdout == expected
        await episode.run("echo 'export MODE=lax PATH=/bin' > ~/.bashrc; rm -r /testbed")
        assert (await episode.run("mkdir /testbed")).ok

    async def main():
        async with Run() as run:
            return await run_group(run, task, policy, 1, start=await prepare(run, task))

    (rollout,) = asyncio.run(main()).rollouts
    assert (rollout.failure, rollout.reward, rollout.grading.stdout) == (None, 1, expected)


def test_results_come_from_each_run_of_pytest_from_junit_files_or_from_a_parser(gvisor, task_on):
    task = task_on(gvisor)
    report = "<testsuite><testcase classname='org.Calc' name='adds'/></testsuite>"
    graders = [
        replace(GRADER, command="pytest -k add; pytest -k double"),
        replace(GRADER, command=f'echo "{report}" > out.xml', must_pass=["org.Calc.adds"]),
        replace(GRADER, command="seq 50000; echo ok >&2; seq 50000", must_pass=["a"], parse=lambda x: {"a": "ok" in x}),
        # The agent wrote this report, and the command did not.
        replace(GRADER, command="cat planted.xml", must_pass=["org.Calc.adds"]),
    ]

    async def main():
        async with Run() as run, set_up(run, task) as episode:
            await save_set_up(run, task, episode)
            await episode.run(f"{FIX}; {write('planted.xml', report)}")
            return [await grade(run, replace(task, grader=grader), episode) for grader in graders]

    assert asyncio.run(main()) == [1, 1, 1, 0]
