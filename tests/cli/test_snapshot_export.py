import gzip
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from e2b import Sandbox

from tests.api.support import query, refusal
from tests.cli.support import Cli
from tests.support.hostile import BOX, as_root, damage
from tests.support.waiting import wait_until
from tests.templates.images import Image, busybox_layer, new_name
from tests.templates.layers import file, tar

WORK = f"""set -e; cd /srv
echo new > made; {BOX} chown 1234:5678 made; {BOX} ln made twin; {BOX} chown 1234:5678 twin; {BOX} chmod 4750 made
ln -s nowhere link; {BOX} mkfifo pipe; {BOX} truncate -s 40M holes
rm gone; rm -r replaced; mkdir replaced; echo x > replaced/$'caf\\xe9 \\n'
echo /no/such/library.so > /etc/ld.so.preload"""
DESCRIBE = f"""cd /srv; {BOX} find . ! -type d | {BOX} sort | {BOX} tr -d '\\351'
{BOX} stat -c '%N %F %a %u %g %s %h %Y' made twin link pipe holes kept; {BOX} md5sum made holes kept"""


@pytest.mark.parametrize("memory", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_an_exported_snapshot_is_pulled_with_its_files_and_defaults(instance, tmp_path, memory):
    aenv, (first, saved, second) = Cli(tmp_path, instance.connection.environment()), (new_name() for _ in range(3))
    layer = tar(*(file(f"srv/{name}", b"old") for name in ("kept", "gone", "replaced/old")))
    (tmp_path / "first.tar").write_bytes(Image(busybox_layer(), layer, Env=["A=built"], WorkingDir="/srv").layout())
    aenv("pull", "first.tar", "--name", first, "--user", "ann", "--cpu", 1, "--memory", 256)
    with Sandbox.create(first, envs={"B": "kept", "TOKEN": "hunter2"}, **instance.sdk_options) as sandbox:
        as_root(sandbox, WORK)
        expected = as_root(sandbox, DESCRIBE)
        aenv("snapshot", "create", sandbox.sandbox_id, "--name", saved, *([] if memory else ["--disk-only"]))

    done = aenv.run("snapshot", "export", saved, "second.tar", "--keep-env", "B")
    assert (done.returncode, done.stdout) == (0, b""), done.stderr
    assert b"TOKEN" in done.stderr and b"hunter2" not in (tmp_path / "second.tar").read_bytes()
    aenv("pull", "second.tar", "--name", second, "--cpu", 1, "--memory", 256)
    with Sandbox.create(second, **instance.sdk_options) as sandbox:
        assert as_root(sandbox, DESCRIBE) == expected
        assert sandbox.commands.run("echo $(whoami) $PWD $A $B $TOKEN").stdout == "ann /srv built kept\n"
    aenv("template", "delete", first, saved, second)


@pytest.mark.soak
def test_a_guest_that_stopped_its_daemon_is_exported_and_a_hang_up_or_a_revocation_ends_that(gvisor, aenv):
    def hidden_states():
        sql = "SELECT state FROM sandboxes_sandbox WHERE hidden AND source_id = ?"
        return [row["state"] for row in query(gvisor, sql, snapshot_id)]

    with Sandbox.create("base", **gvisor.sdk_options) as sandbox:
        sandbox.files.write("/tmp/answer", "forty-two")
        damage(sandbox, "while :; do kill -STOP $PPID; done")
        snapshot_id = aenv("snapshot", "create", sandbox.sandbox_id, "--disk-only").strip().partition(":")[0]
    aenv("snapshot", "export", snapshot_id[:10], "out.tar")
    assert b"forty-two" in (aenv.home / "out.tar").read_bytes()

    with aenv.running("snapshot", "export", snapshot_id, "-"):
        wait_until(lambda: len(hidden_states()) == 2, 60, "the hidden sandbox")
    wait_until(lambda: hidden_states() == ["ended"] * 2, 30, "its end")

    with gvisor.client() as api:
        key = api.post("/api-keys", json={"name": "brief"}).json()
        link = api.post(f"/snapshots/{snapshot_id}/export", headers={"X-API-Key": key["key"]}).json()
        api.delete(f"/api-keys/{key['keyID']}").raise_for_status()
    assert "revoked" in refusal(httpx.get(link["url"], timeout=60), 403)
    aenv("snapshot", "delete", snapshot_id)


@pytest.fixture
def played(tmp_path):
    """The command, and a server whose archive is `whole` for the snapshot of that name, and else is cut short."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            kind, name = self.path.split("/")[1:3]
            link = {"snapshotID": name, "url": f"{url}/exports/{name}", "image": name, "leftOutEnv": []}
            body = b"whole" if kind == "exports" else json.dumps(link).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body) + (kind == "exports" and name != "whole")))
            self.send_header("X-Aenv-Left-Out", "0")
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield Cli(tmp_path, {"E2B_API_URL": url, "E2B_API_KEY": "e2b_0"})
        server.shutdown()


def test_a_file_is_written_whole_or_not_at_all(played, tmp_path):
    (tmp_path / "old.tar").write_text("old")
    assert "--force" in played.error("snapshot", "export", "whole", "old.tar")
    assert "broke" in played.error("snapshot", "export", "cut", "old.tar", "--force")
    assert "broke" in played.error("snapshot", "export", "cut", "new.tar")
    assert "pipe" in played.error("snapshot", "export", "whole", "new.tar.zst")
    assert "no folder" in played.error("snapshot", "export", "whole", "missing/new.tar")
    assert (os.listdir(tmp_path), (tmp_path / "old.tar").read_text()) == (["old.tar"], "old")

    played("snapshot", "export", "whole", "old.tar", "--force")
    played("snapshot", "export", "whole", "new.tgz")
    assert (tmp_path / "old.tar").read_bytes() == gzip.decompress((tmp_path / "new.tgz").read_bytes()) == b"whole"
    assert played("snapshot", "export", "whole", "-") == "whole"
