import io
import zipfile

import pytest
from e2b import Sandbox


@pytest.fixture(scope="module")
def base(gvisor):
    sandbox = Sandbox.create("base", **gvisor.sdk_options)
    yield sandbox
    sandbox.kill()


def wheel(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(f"{name}.py", f"def main(): print('{name} works')")
        info = f"{name}-1.0.dist-info"
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        archive.writestr(f"{info}/RECORD", "")
    return content.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("user", ["user", "root"])
def test_pip_installs_and_its_commands_are_found(base, user):
    path = f"/tmp/for{user}-1.0-py3-none-any.whl"
    base.files.write(path, wheel(f"for{user}"))
    base.commands.run(f"pip install --no-index {path}", user=user)
    assert base.commands.run(f"for{user}", user=user).stdout == f"for{user} works\n"


def test_sudo_needs_no_password_and_says_nothing(base):
    result = base.commands.run("id -u; echo $HOME; sudo id -u")
    assert (result.stdout, result.stderr) == ("1000\n/home/user\n0\n", "")


def test_the_promised_programs_are_there(base):
    programs = ["python", "python3", "pip", "git", "curl", "ps", "ip"]
    found = base.commands.run(f"type -P {' '.join(programs)}; python -c 'import venv, ensurepip'").stdout.split()
    assert [path.rpartition("/")[2] for path in found] == programs


def test_the_login_shell_keeps_the_callers_path(base):
    assert "/opt/mine:/usr/bin" in base.commands.run("echo $PATH", envs={"PATH": "/opt/mine:/usr/bin"}).stdout


def test_apt_knows_nothing_of_the_host_that_built_it(base):
    assert base.commands.run("ls /etc/apt/apt.conf.d").stdout.split() == ["01autoremove", "70debconf"]


def test_pythons_bytecode_matches_its_sources(base):
    trace = base.commands.run("python -B -v -c 'import json, pip'").stderr
    assert "json/__pycache__/__init__.cpython-313.pyc matches" in trace
    assert "bytecode is stale" not in trace
