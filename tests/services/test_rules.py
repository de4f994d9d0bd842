"""The supervisor's rules, without a sandbox."""

import asyncio
import os
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostagent.guest.errors import Refusal
from hostagent.guest.processes import spawn
from hostagent.guest.services import client, health, ports, runner, spec, supervisor
from hostagent.guest.services.spec import Healthcheck, Project, Service, State
from tests.guest.examples import examples

DOCKERS = Healthcheck(["check"], interval_s=30, timeout_s=30, retries=3, start_period_s=0, start_interval_s=5)
PLAIN = Service("main", 0, ["run"], "root", "/", {}, [], "main", {}, None, "no", None, [], [])
HEALTHY, COMPLETED = State("running", "healthy"), State("exited", exit_code=0)


def service(name, **fields):
    return PLAIN._replace(name=name, hostname=name, **fields)


def project(*services):
    return Project("compose.yaml", "main", list(services))


def changes_of_health(check, passes_at, until_s=400):
    """When the verdict changes, and to what, for a check that takes no time."""
    verdict, now_s, changes = health.Verdict(check), 0, []
    while (now_s := now_s + verdict.pause_s(now_s)) < until_s:
        before = verdict.health
        verdict.note(passes_at(now_s), now_s, now_s)
        changes += [(round(now_s, 2), verdict.health)] * (verdict.health != before)
    return changes


@pytest.mark.parametrize(
    ("check", "passes_at", "expected"),
    [
        (DOCKERS, lambda now_s: now_s >= 1, [(3, "healthy")]),
        (DOCKERS, lambda now_s: False, [(90, "unhealthy")]),
        # A database's first, temporary server.
        (DOCKERS, lambda now_s: 0.5 <= now_s < 1.5 or now_s >= 2, [(4, "healthy")]),
        (
            DOCKERS,
            lambda now_s: now_s < 10 or now_s > 100,
            [(2.25, "healthy"), (92.25, "unhealthy"), (122.25, "healthy")],
        ),
        (DOCKERS._replace(start_period_s=60), lambda now_s: False, [(120, "unhealthy")]),
        # The start period spares a service only until it is first healthy.
        (
            DOCKERS._replace(start_period_s=300, retries=1),
            lambda now_s: now_s < 9,
            [(2.25, "healthy"), (32.25, "unhealthy")],
        ),
        (DOCKERS._replace(interval_s=0.5), lambda now_s: True, [(0.5, "healthy")]),
    ],
)
def test_a_service_is_healthy_soon_and_unhealthy_at_dockers_time(check, passes_at, expected):
    assert changes_of_health(check, passes_at) == expected


@examples(50)
@given(st.floats(0.1, 20), st.integers(1, 5), st.floats(0, 30), st.floats(0.1, 10))
def test_early_checks_never_make_a_service_fail_sooner(interval_s, retries, start_period_s, start_interval_s):
    check = Healthcheck([], interval_s, 30, retries, start_period_s, start_interval_s)
    ((at_s, _),) = changes_of_health(check, lambda _: False, until_s=150)
    assert at_s + 0.01 >= max(start_period_s + (retries - 1) * interval_s, retries * interval_s * (not start_period_s))


def test_a_jump_of_the_clock_does_not_time_a_check_out():
    async def scene():
        loop, clock = asyncio.get_running_loop(), health.Stopwatch()
        real_time, check = loop.time, loop.create_future()
        waiting = asyncio.create_task(clock.wait(check, 30))
        await asyncio.sleep(0)
        loop.time = lambda: real_time() + 3600
        await asyncio.sleep(0.01)
        assert not waiting.done()
        check.set_result(True)
        await waiting

    asyncio.run(scene())


@pytest.mark.parametrize(
    ("script", "fields", "before", "end", "log"),
    [
        ("echo x; exit 3", {}, State(), State("exited", None, 0, 3), "x\n"),
        (
            "echo x; exit 3",
            {"restart": "on-failure", "max_restarts": 2},
            State(),
            State("exited", None, 2, 3),
            "x\n" * 3,
        ),
        ("echo x", {"restart": "on-failure"}, State(), COMPLETED, "x\n"),
        ("echo x", {"restart": "always"}, State(), State("restarting", None, 1, 0), "x\n" * 2),
        ("kill -9 $$", {}, State(), State("exited", None, 0, 137), ""),
        (
            "",
            {"argv": ["nosuch"]},
            State(),
            State("exited", None, 0, 127),
            "aenv: cannot run nosuch: it is not on the PATH\n",
        ),
        ("head -c 200000 /dev/zero; echo end", {}, State(), COMPLETED, "\0" * (runner.LOG_BYTES - 4) + "end\n"),
        # After its container was killed.
        ("echo x", {}, State("running"), State("exited", None, 0, 137), ""),
        ("echo x", {"restart": "on-failure"}, State("running", None, 4), State("exited", None, 5, 0), "x\n"),
        ("echo x", {"restart": "always"}, COMPLETED, COMPLETED, ""),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_service_is_restarted_by_its_policy(monkeypatch, script, fields, before, end, log):
    def start(argv, *, env, files, **_):
        """As the daemon's own, but it leaves this process's identity and other children alone."""
        if not (program := spawn.which(argv[0], env["PATH"])):
            raise Refusal(client.Code.INVALID, f"cannot run {argv[0]}: it is not on the PATH")
        outputs = [(os.POSIX_SPAWN_DUP2, files[number], number) for number in (1, 2)]
        pid = os.posix_spawn(program, argv, env, file_actions=outputs, setsid=True)
        return pid, asyncio.ensure_future(asyncio.to_thread(lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))

    async def scene():
        running = runner.Runner(lambda: None)
        for _ in range(2):
            running.start(PLAIN._replace(**{"argv": ["sh", "-c", script], **fields}), before)
        async with asyncio.timeout(30):
            while running.state != end:
                await running.changed_from(running.state)
        return running.log.decode()

    monkeypatch.setattr(spawn, "spawn", start)
    monkeypatch.setattr(spawn, "signal_tree", lambda *_: None)
    assert asyncio.run(scene()) == log


@pytest.fixture
def launch(monkeypatch):
    """Plays the inner daemons. Each service goes through the states given for it, once it is started."""
    monkeypatch.setattr(supervisor, "_SETTLE_S", 0.01)
    monkeypatch.setattr(supervisor.Supervisor, "_start_keeper", lambda _: None)
    played = SimpleNamespace(events=[], orders={})

    async def scene(stack, lives, timeout_s):
        started = {name: asyncio.Event() for name in lives}

        async def call(name, path, message=None):
            if path == "/init":
                played.orders[name] = message
            elif path == "/start":
                played.events.append(f"start {name}")
                started[name].set()
            elif path == "/state":
                await started[name].wait()
                await (asyncio.sleep(0) if lives[name] else asyncio.Future())
                played.events.append(f"{name} {lives[name][0].health or lives[name][0].state}")
                return lives[name].pop(0)._asdict()
            return {"text": "".join(f"line {number}\n" for number in range(100)), "check": "refused"}

        monkeypatch.setattr(client, "call", call)
        running = supervisor.Supervisor(stack)
        running.introduce("authorities")
        await running.wait_until_ready(timeout_s)
        return played

    return lambda stack, lives, timeout_s=30: asyncio.run(scene(stack, lives, timeout_s))


def test_services_start_when_their_conditions_are_met_and_learn_only_their_own_variables(launch, monkeypatch):
    monkeypatch.setattr(supervisor.identity, "current", supervisor.identity.Identity("id", env={"KEY": "given"}))
    stack = project(
        service("db", env={"PASSWORD": "secret"}),
        service("cache", depends_on={"db": "service_started"}),
        service("seed", depends_on={"db": "service_healthy"}),
        service("main", depends_on={"seed": "service_completed_successfully"}),
    )
    lives = {
        "db": [*[State("running", "starting")] * 9, HEALTHY],
        "cache": [State("running")],
        "seed": [*[State("running")] * 9, COMPLETED],
        "main": [State("running")],
    }
    played = launch(stack, lives)
    order = ["db starting", "start cache", "db healthy", "start seed", "seed exited", "start main", "main running"]
    assert sorted(order, key=played.events.index) == order
    told = {name: (order["env"], order["ca_certificates"]) for name, order in played.orders.items()}
    assert told["db"] == ({"PASSWORD": "secret"}, "authorities") and told["main"] == ({"KEY": "given"}, "authorities")
    assert "secret" not in str([spec.plan(stack, each) for each in stack.services])


@pytest.mark.parametrize(
    ("life", "what"),
    [
        ([State("exited", exit_code=2)], "exited with status 2"),
        ([State("running", "unhealthy")], "is unhealthy"),
        ([State("restarting", None, 8, 1)], "exited with status 1, after 8 restarts"),
        ([COMPLETED], "exited, but service 'main' waits for it to be healthy"),
        ([State("running", "starting")], "was not ready after 0.2 s"),
        # After it seemed ready.
        ([HEALTHY, *[HEALTHY] * 9, State("exited", exit_code=1)], "exited with status 1"),
    ],
)
def test_a_launch_fails_with_the_line_and_the_end_of_the_log(launch, life, what):
    stack = project(service("main", depends_on={"db": "service_healthy"}), service("db", line=12))
    with pytest.raises(Refusal) as refused:
        launch(stack, {"main": [State("running")], "db": list(life)}, 0.2 if "after 0.2" in what else 30)
    assert refused.value.message.startswith(
        f"compose.yaml, line 12: service 'db' {what}.\nThe end of its log:\nline 70\n"
    )
    assert refused.value.message.endswith("line 99\nIts last health check printed:\nrefused")


@pytest.mark.parametrize("lie", [{}, {"state": []}, {"health": 1}, {"restarts": -1}, {"exit_code": "x"}])
def test_a_state_that_makes_no_sense_is_refused(lie):
    with pytest.raises(Refusal):
        client.as_state(HEALTHY._asdict() | lie if lie else {})


def port(target, published=None, protocol="tcp"):
    return {"target": target, "published": published, "protocol": protocol, "line": target}


@pytest.mark.parametrize(
    ("main", "db", "on_gvisor", "on_firecracker"),
    [
        (
            [port(80)],
            [port(80)],
            "line 80: service 'db' uses port 80, and so does service 'main' .line 80.*Firecracker",
            None,
        ),
        ([port(80)], [port(80, protocol="udp")], None, None),
        ([port(80), port(80, 80), port(80, 81)], [port(5, 82)], None, None),
        ([port(80)], [port(5, 80)], "line 5: service 'db' uses port 80", "Publish one of them on another port"),
        ([port(5, 80)], [port(80)], "line 80: service 'db' uses port 80", None),
        ([], [port(5, 49983)], "port 49983, which is the guest daemon's", "port 49983, which is the guest daemon's"),
    ],
)
def test_ports_that_a_runtime_cannot_keep_apart_are_refused(main, db, on_gvisor, on_firecracker):
    stack = project(service("main", ports=main), service("db", ports=db))
    for shared_network, message in ((True, on_gvisor), (False, on_firecracker)):
        if message is None:
            ports.check_declared(stack, shared_network=shared_network)
        else:
            with pytest.raises(Refusal, match=message):
                ports.check_declared(stack, shared_network=shared_network)


def test_a_clash_that_nobody_declared_is_refused_too():
    stack = project(service("main"), service("db", ports=[port(5)]))
    ports.check_listeners(stack, {"main": {("A", 80)}, "db": {("B", 80), ("", 5)}})
    for found in ({"main": {("", 80)}, "db": {("B", 80)}}, {"main": {("", 5)}, "db": set()}):
        with pytest.raises(Refusal, match=r"uses port \d+, on which service '\w+' listens"):
            ports.check_listeners(stack, found)
