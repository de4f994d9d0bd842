import base64
import contextlib
import hashlib
import struct

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    SandboxException,
    TimeoutException,
)

from tests.guest.sdk import MIB, alive, daemon_memory_bytes, daemon_pid, frame, messages, open_stream, output, run
from tests.support.waiting import wait_until

START = "/process.Process/Start"
# One child stays in the process group, one leaves it, and one leaves the session.
FAMILY = "sleep 600 & a=$!; set -m; sleep 600 & b=$!; set +m; setsid sleep 600 & echo $$ $a $b $!; wait"


def first_line(handle):
    text = ""
    for stdout, _, _ in handle:
        text += stdout or ""
        if "\n" in text:
            return text.partition("\n")[0]
    pytest.fail(f"The command ended after printing {text!r}")


@pytest.mark.also_on_firecracker
def test_streams_and_the_exit_code_come_back_apart(shared):
    result = run(shared, "echo 'out é'; echo err > /dev/stderr; exit 3")
    assert (result.stdout, result.stderr, result.exit_code, result.error) == ("out é\n", "err\n", 3, "exit status 3")


def test_death_by_a_signal_is_exit_code_minus_one(shared):
    result = run(shared, "kill -9 $$")
    assert (result.exit_code, result.error) == (-1, "signal: killed")


@pytest.mark.also_on_cluster
def test_long_output_arrives_whole_and_in_order(shared):
    assert output(shared, "seq 200000").split() == [str(number) for number in range(1, 200001)]


def test_commands_run_as_the_user_asked_for(shared):
    command = "echo $(id -un) $(id -run) $(id -gn) $HOME $USER $PWD"
    assert output(shared, command) == "user user user /home/user user /home/user"
    assert output(shared, command, user="root").startswith("root root root /root root ")
    assert output(shared, "echo $(id -u) $(id -G)", user="4321:765", cwd="/") == "4321 765"
    with pytest.raises(AuthenticationException, match="invalid username: 'nobody-here'"):
        shared.commands.run("true", user="nobody-here")


@pytest.mark.also_on_firecracker
def test_a_command_inherits_nothing_of_the_daemon(shared):
    assert output(shared, "ls /proc/$$/fd; true").split() == ["0", "1", "2"]
    assert output(shared, "trap; umask; cat /proc/self/oom_score_adj /proc/$PPID/oom_score_adj").split() == [
        "0022",
        "0",
        "-1000",
    ]
    assert output(shared, "awk '/^Cap(Prm|Eff)/ {print $2 + 0}' /proc/self/status").split() == ["0", "0"]
    assert "AENV" not in output(shared, "env")


def test_later_variables_win_and_path_survives_the_login_shell(shared):
    assert output(shared, "echo $FROM_CREATE $E2B_SANDBOX_ID") == f"created {shared.sandbox_id}"
    envs = {"FROM_CREATE": "a 'b' $c\nd", "PATH": "/opt/mine:/usr/bin:/bin"}
    assert output(shared, 'echo "$FROM_CREATE|$PATH"', envs=envs) == "a 'b' $c\nd|/opt/mine:/usr/bin:/bin"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"cmd": "true", "cwd": "/missing"}, "/missing"),
        ({"cmd": "true", "cwd": "/root"}, "Permission denied"),
        ({"cmd": "true", "envs": {"A=B": "c"}}, "A=B"),
        ({"cmd": "true\0; false"}, "NUL"),
        ({"cmd": "#" * (3 * MIB)}, "write it to a file"),
    ],
    ids=["missing cwd", "closed cwd", "bad name", "NUL", "too long"],
)
def test_a_command_that_cannot_start_says_why(shared, options, complaint):
    with pytest.raises(InvalidArgumentException, match=complaint):
        shared.commands.run(**options)


def test_commands_terminals_and_kernels_start_after_the_default_directory_is_gone(sandbox):
    assert sandbox.list_code_contexts()[0].cwd == "/home/user"
    assert output(sandbox, "pwd; chmod 0 .") == "/home/user"
    assert output(sandbox, "pwd") == "/"
    output(sandbox, "rm -r /home/user", user="root")

    assert output(sandbox, "pwd") == "/"
    assert sandbox.run_code("pwd", language="bash", timeout=0).logs.stdout == ["/\n"]
    terminal, shown = sandbox.pty.create(PtySize(cols=80, rows=24), timeout=0), []
    sandbox.pty.send_stdin(terminal.pid, b"echo in=$PWD.; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"in=/." in b"".join(shown)
    with pytest.raises(InvalidArgumentException, match="does not exist"):
        sandbox.commands.run("true", cwd="/home/user")

    output(sandbox, "mkdir /home/user", user="root")
    assert output(sandbox, "pwd") == "/home/user"


def test_cat_ends_at_once_with_stdin_off_and_echoes_with_it_on(shared):
    assert output(shared, "cat") == ""
    cat = shared.commands.run("cat", background=True, stdin=True, timeout=0)
    cat.send_stdin("one\n")
    assert first_line(cat) == "one"
    cat.close_stdin()
    assert cat.wait().exit_code == 0


@pytest.mark.also_on_cluster
def test_input_larger_than_a_pipe_arrives_whole(shared):
    data = bytes(range(256)) * 4096
    digest = shared.commands.run("sha256sum", background=True, stdin=True, timeout=0)
    digest.send_stdin(data)
    digest.close_stdin()
    assert digest.wait().stdout.split()[0] == hashlib.sha256(data).hexdigest()


def test_input_to_a_command_without_stdin_is_refused(shared):
    sleeper = shared.commands.run("sleep 600", background=True, timeout=0)
    with pytest.raises(SandboxException, match="stdin is not enabled"):
        shared.commands.send_stdin(sleeper.pid, "x")
    sleeper.kill()


def test_a_detached_child_neither_holds_the_call_nor_dies_with_it(shared):
    pid = int(output(shared, "sleep 600 >/dev/null 2>&1 & echo $!"))
    assert alive(shared, [pid]) == [pid]


def test_output_of_a_child_that_outlives_its_shell_is_waited_for(shared):
    assert (
        output(shared, "(while kill -0 $$ 2>/dev/null; do sleep 0.05; done; echo late) & echo early") == "early\nlate"
    )


@pytest.mark.also_on_firecracker
def test_kill_takes_the_whole_tree(shared):
    shell = shared.commands.run(FAMILY, background=True, timeout=0)
    pids = [int(pid) for pid in first_line(shell).split()]
    assert alive(shared, pids) == pids
    assert shell.pid in [process.pid for process in shared.commands.list()]
    assert shell.kill()
    with pytest.raises(CommandExitException, match="code -1"):
        shell.wait()
    wait_until(lambda: not alive(shared, pids))
    assert shell.pid not in [process.pid for process in shared.commands.list()]
    assert not shell.kill()


@pytest.mark.also_on_cluster
def test_a_timeout_takes_the_whole_tree(instance, shared):
    printed = []
    # On a crowded host, the first timeout may come before the family has started.
    for timeout_s in (max(2, instance.scale), 15 * instance.scale):
        if not printed:
            with pytest.raises(TimeoutException):
                shared.commands.run(FAMILY, timeout=timeout_s, on_stdout=printed.append)
    pids = "".join(printed).split()
    assert len(pids) == 4
    wait_until(lambda: not alive(shared, pids))


def test_a_command_outlives_its_stream_and_can_be_joined_again(shared):
    first = shared.commands.run("read line; echo got $line; exit 7", background=True, stdin=True, timeout=0)
    first.disconnect()
    joined = [shared.commands.connect(first.pid, timeout=0) for _ in range(2)]
    shared.commands.send_stdin(first.pid, "it\n")
    for handle in joined:
        with pytest.raises(CommandExitException) as ended:
            handle.wait()
        assert (ended.value.stdout, ended.value.exit_code) == ("got it\n", 7)
    with pytest.raises(CommandExitException, match="code 7"):
        shared.commands.connect(first.pid).wait()
    with pytest.raises(NotFoundException):
        shared.commands.connect(4_000_000)


@pytest.mark.also_on_cluster
def test_tags_streamed_input_keepalives_and_sigterm(envd):
    script = "trap 'echo term; exit 9' TERM; read line; echo $line; while :; do sleep 1 & wait; done 2>/dev/null"
    start = frame({"process": {"cmd": "bash", "args": ["-c", script]}, "tag": "mine"})
    selector = {"process": {"tag": "mine"}}
    with open_stream(envd, START, start, **{"Keepalive-Ping-Interval": "1"}) as response:
        events = (message.get("event") for message in messages(response))
        assert "start" in next(events)
        assert next(events) == {"keepalive": {}}
        events = (event for event in events if event != {"keepalive": {}})
        pieces = [{"start": selector}, {"keepalive": {}}, {"data": {"input": {"stdin": "aGkK"}}}]
        with open_stream(envd, "/process.Process/StreamInput", map(frame, pieces)) as answer:
            assert list(messages(answer)) == [{}, {}]
        assert next(events) == {"data": {"stdout": "aGkK"}}
        envd.post("/process.Process/SendSignal", json={**selector, "signal": "SIGNAL_SIGTERM"}).raise_for_status()
        assert base64.b64decode(next(events)["data"]["stdout"]) == b"term\n"
        assert next(events)["end"]["exitCode"] == 9


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (struct.pack(">BI", 0, 2**31) + b"{", "over 16 MiB"),
        (struct.pack(">BI", 1, 2) + b"{}", "flags"),
        (struct.pack(">BI", 0, 9) + b"{}", "middle of a frame"),
        (struct.pack(">BI", 0, 100_000) + b"[" * 100_000, "not valid JSON"),
        (frame({"process": {"cmd": ["ls"]}}), "cmd must be a string"),
        (b"", "exactly one"),
    ],
    ids=["oversized", "compressed", "cut short", "nested", "wrong type", "empty"],
)
def test_a_bad_frame_is_refused(envd, body, complaint):
    with open_stream(envd, START, body) as response:
        (closing,) = messages(response)
    assert closing["error"]["code"] == "invalid_argument"
    assert complaint in closing["error"]["message"]


@pytest.mark.slow
@pytest.mark.also_on_cluster
def test_endless_output_to_a_stalled_reader_blocks_the_command_until_the_reader_leaves(instance, shared, envd):
    before_bytes = daemon_memory_bytes(shared)
    flood = "while head -c 1M /dev/zero; do echo >> /tmp/mebibytes; done"
    with open_stream(envd, START, frame({"process": {"cmd": "bash", "args": ["-c", flood]}})) as response:
        events = messages(response)
        pid = next(events)["event"]["start"]["pid"]
        settle = (
            f"until a=$(wc -c < /tmp/mebibytes); sleep {instance.scale**0.5:.0f}; [ $a = $(wc -c < /tmp/mebibytes) ]"
        )
        stalled_mib = int(output(shared, f"touch /tmp/mebibytes; {settle}; do :; done; echo $a"))
        assert daemon_memory_bytes(shared) - before_bytes < 8 * MIB
    wait_until(lambda: int(output(shared, "wc -c < /tmp/mebibytes")) > stalled_mib + 2, 30 * instance.scale)
    assert shared.commands.kill(pid)


@pytest.mark.also_on_firecracker
def test_a_user_cannot_reach_the_daemon_from_inside(shared):
    result = run(shared, "curl -sS --noproxy '*' http://169.254.0.21:49983/files?path=/etc/shadow")
    assert (result.stdout, result.exit_code != 0) == ("", True)


@pytest.mark.also_on_firecracker
def test_sudo_passes_on_streams_directory_and_exit_code(shared):
    result = run(shared, "cd /tmp; echo in | sudo sh -c 'cat; echo $(id -u) $SUDO_USER $PWD; echo err >&2; exit 5'")
    assert (result.stdout, result.stderr, result.exit_code) == ("in\n0 user /tmp\n", "err\n", 5)
    assert output(shared, "sudo -u nobody id -un; sudo -E printenv FROM_CREATE; sudo sudo id -u").split() == [
        "nobody",
        "created",
        "0",
    ]


@pytest.mark.also_on_firecracker
def test_sudo_refuses_a_user_without_the_right(shared):
    result = run(shared, "LD_SHOW_AUXV=1 /.aenv/bin/busybox env sudo -n id -u", user="nobody", cwd="/")
    assert result.exit_code == 1
    assert "a password is required" in result.stderr
    # What the loader would print if it took sudo for an ordinary program, and so obeyed LD_PRELOAD too.
    assert "/usr/bin/sudo" not in result.stdout


def test_kill_reaches_what_sudo_started(shared):
    shell = shared.commands.run("sudo sh -c 'sleep 600 & echo $$ $!; wait'", background=True, timeout=0)
    pids = first_line(shell).split()
    shell.kill()
    wait_until(lambda: not alive(shared, pids))


@pytest.mark.also_on_firecracker
def test_killing_every_python_leaves_the_daemon_and_a_killed_daemon_comes_back(instance, sandbox):
    pid = daemon_pid(sandbox)
    run(sandbox, "pkill -9 python; pkill -9 -f python", user="root")
    assert daemon_pid(sandbox) == pid
    # The stream breaks with the daemon, and the SDK has no exception of its own for that.
    with contextlib.suppress(Exception):
        sandbox.commands.run("kill -9 $PPID", user="root")

    def identity():
        try:
            return output(sandbox, "echo $E2B_SANDBOX_ID $USER $(sudo id -u)")
        except SandboxException:
            return None

    assert wait_until(identity, 30 * instance.scale) == f"{sandbox.sandbox_id} user 0"
    assert daemon_pid(sandbox) != pid


@pytest.mark.slow
def test_the_next_command_works_beside_one_that_has_taken_every_process(sandbox):
    hog = "import os, time\ntry:\n    while True: os.posix_spawn('/bin/sleep', ['sleep', '600'], {})\n"
    hog += "except BlockingIOError:\n    print('full', flush=True); time.sleep(600)"
    sandbox.files.write("hog.py", hog)
    bomb = sandbox.commands.run("python hog.py", background=True, user="root", cwd="/home/user", timeout=0)
    assert first_line(bomb) == "full"
    assert int(output(sandbox, "pgrep -c sleep")) > 50
    assert bomb.kill()
    wait_until(lambda: run(sandbox, "pgrep -c sleep").stdout == "0\n", 120)


def test_a_stream_left_behind_by_a_fork_does_not_block_the_childs_process(instance, sandbox):
    command = "echo up; until [ -e go ]; do sleep 0.1; done; head -c 16M /dev/zero; touch done"
    writer = sandbox.commands.run(command, background=True, timeout=0)
    assert first_line(writer) == "up"
    (child,) = sandbox.fork(count=1, timeout=600)
    try:
        child.files.write("go", "")
        wait_until(lambda: child.files.exists("done"), 30 * instance.scale)
    finally:
        child.kill()
