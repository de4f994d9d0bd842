"""However commands are made quick, each gets a login shell of its own, started when it is."""

import shlex

from tests.guest.sdk import output, run

PROBE = r"""echo "$0 $- $# $SHLVL $PWD $PPID $(id) $(umask)"; tr '\0' '|' < /proc/$$/cmdline
[ $(ps -o sid= -p $$) = $$ ] && echo leads its session
shopt; set -o; trap; ulimit -a; ls /proc/$$/fd; readlink /proc/$$/exe /proc/$$/fd/0; env | sort; declare -f
no-such-program
exit 7"""
# The shell hands its first variables to a plain one. What its own profile printed comes before the marks.
PLAINLY = f"""mapfile -d '' given < /proc/$$/environ; printf MARK; printf MARK >&2
exec env --default-signal --ignore-environment "${{given[@]}}" /bin/bash -l -c {shlex.quote(PROBE)}"""
EDIT = r"""echo first > read-by-profile; : > logins
echo 'echo $$ >> logins; export READ=$(cat read-by-profile); umask 027; greet() { :; }; echo hello; oops' >> .profile"""


def compared_with_a_plain_shell(sandbox):
    ours, plain = run(sandbox, PROBE), run(sandbox, PLAINLY)
    assert (ours.stdout, ours.stderr) == (plain.stdout.partition("MARK")[2], plain.stderr.partition("MARK")[2])
    assert ours.exit_code == plain.exit_code == 7
    assert "leads its session" in ours.stdout and "line 4: no-such-program" in ours.stderr
    return ours


def test_a_command_sees_what_a_plain_login_shell_does_also_after_its_profile_is_edited(sandbox):
    assert "hello" not in compared_with_a_plain_shell(sandbox).stdout

    output(sandbox, EDIT)
    assert sandbox.files.read("logins") == ""
    first = output(sandbox, "echo $$ $READ; echo second > read-by-profile").split()
    second = output(sandbox, "echo $$ $READ").split()
    assert (first[::2], second[::2]) == (["hello", "first"], ["hello", "second"])
    assert sandbox.files.read("logins").split() == [first[1], second[1]]
    assert "oops: command not found" in compared_with_a_plain_shell(sandbox).stderr

    # Beside init and the daemon, nothing waits for the next command.
    _, ours, *processes = output(sandbox, "echo 1,$PPID,$$; exec ps -e -o pid=").split()
    assert processes == ours.split(",")
