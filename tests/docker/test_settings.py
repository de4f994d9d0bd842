import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostagent.guest.docker import settings as docker


@pytest.mark.parametrize(
    ("text", "starts"),
    [
        ("sudo dockerd --debug", True),
        ("exec /usr/local/bin/dockerd-entrypoint.sh", True),
        ("set -e\r\nservice docker start\r\n", True),
        ("/etc/init.d/docker restart", True),
        ("[program:docker]\ncommand=/usr/bin/dockerd", True),
        ("docker compose up -d", False),
        ("# dockerd is running by now\ndocker ps  # asks dockerd", False),
        ("docker ps || cat /.aenv/disk/docker/dockerd.log", False),
        ("service docker status", False),
    ],
)
def test_a_start_command_with_its_own_dockerd_is_recognised(tmp_path, text, starts):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/boot").write_text(text)
    (tmp_path / "bin/boot").chmod(0o755)
    for command in (text, "boot", "sh ./bin/boot&", f"supervisord --configuration='{tmp_path}/bin/boot'"):
        assert docker.starts_dockerd(command, str(tmp_path), f"{tmp_path}/bin") == starts, command


def test_a_program_that_only_holds_the_word_does_not_count(tmp_path):
    (tmp_path / "docker").write_bytes(b"\x7fELF\0 is dockerd running?")
    assert not docker.starts_dockerd("./docker ps", str(tmp_path), "")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text() | st.text("ab/.", min_size=300))
def test_any_start_command_can_be_judged(command):
    assert docker.starts_dockerd(f"dockerd\n{command}", "/nonexistent", "") == ("\0" not in command)


def test_the_hosts_of_daemon_json_are_kept_beside_the_inherited_socket():
    config = {"debug": True, "hosts": ["unix:///var/run/docker.sock", "tcp://127.0.0.1:2375"]}
    assert docker.with_inherited_socket(config) == {"debug": True, "hosts": ["fd://", "tcp://127.0.0.1:2375"]}


@pytest.mark.parametrize(
    ("content", "folder"),
    [
        (b'\xef\xbb\xbf{"data-root": "/data"}\r\n', "/data"),
        *((content, "/usual") for content in (b"{", b"[]", b"\xff", b'{"data-root": 1}', b'{"data-root": "/\\u0000"}')),
    ],
)
def test_a_bad_daemon_json_is_left_for_dockerd_to_complain_of(tmp_path, monkeypatch, content, folder):
    (tmp_path / "daemon.json").write_bytes(content)
    monkeypatch.setattr(docker, "CONFIG_FILE", str(tmp_path / "daemon.json"))
    assert docker.path_in(docker.read_config(), "data-root", "/usual") == folder
