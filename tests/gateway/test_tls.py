"""One certificate for a wildcard domain, which is all that the 1.x SDK can talk to."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import trustme

from tests.gateway import clients
from tests.gateway.wildcard_dns import DOMAIN, wildcard_dns

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert(f"*.{DOMAIN}")
    # As an editor on Windows would save them.
    for name, pem in {"cert.pem": issued.cert_chain_pems[0], "key.pem": issued.private_key_pem}.items():
        (folder / name).write_text(pem.bytes().decode(), encoding="utf-8-sig", newline="\r\n")
    return folder


@pytest.fixture(scope="module")
def secure(start_module_instance, folder):
    flags = [f"--domain={DOMAIN}", f"--tls-cert={folder}/cert.pem", f"--tls-key={folder}/key.pem"]
    return start_module_instance(flags=flags, env={"AENV_OPEN_INTERPRETER": "true", "AENV_SELF_CHECK": "true"})


@pytest.fixture(scope="module")
def python(secure, folder):
    base = {"PATH": os.environ["PATH"], "SSL_CERT_FILE": str(folder / "ca.pem"), "E2B_API_KEY": secure.api_key}
    with wildcard_dns(folder) as prefix:

        def run(code, **env):
            argv = [*prefix, sys.executable, "-c", textwrap.dedent(code)]
            done = subprocess.run(argv, env=base | env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout.split()

        yield run


def test_the_api_url_and_the_key_are_enough(secure, python):
    assert secure.url == f"https://api.{DOMAIN}:{secure.port}"
    code = """
        import asyncio, httpx
        from e2b_code_interpreter import Sandbox
        from tests.gateway.serving import serve
        from websockets.asyncio.client import connect

        # The library's threaded client reads and writes one TLS socket at once, and can lose its own request.
        async def echo(url):
            async with connect(url, subprotocols=["chat"], max_size=None) as websocket:
                await websocket.send("x" * 3_000_000)
                return await websocket.recv()

        with Sandbox.create("base") as sandbox:
            print(sandbox.commands.run("whoami").stdout, sandbox.run_code("6 * 7").text)
            sandbox.files.write("note", "signed")
            print(httpx.get(sandbox.download_url("note")).text)
            serve(sandbox)
            print(httpx.get(f"https://{sandbox.get_host(3000)}/").json()["headers"]["x-forwarded-proto"])
            print(len(asyncio.run(echo(f"wss://{sandbox.get_host(3000)}/socket"))))
            with httpx.stream("GET", f"https://{sandbox.get_host(3000)}/events") as stream:
                sandbox.kill()
                try:
                    stream.read()
                except httpx.TransportError:
                    print("broken")
    """
    assert python(code, E2B_API_URL=secure.url) == ["user", "42", "signed", "https", "3000000", "broken"]


def test_the_1_x_sdk_runs_code(secure, python):
    code = """
        from importlib.metadata import version
        from e2b_code_interpreter import Sandbox

        print(version("e2b"))
        with Sandbox(template="base", metadata={"from": "1.x"}) as sbx:
            sbx.run_code("x = 41")
            print(sbx.run_code("x + 1").text)
            sbx.files.write("note", "kept")
            print(Sandbox.connect(sbx.sandbox_id).commands.run("cat note").stdout)
            print([listed.sandbox_id for listed in Sandbox.list()] == [sbx.sandbox_id])
        print(sbx.is_running())
    """
    printed = python(code, E2B_DOMAIN=secure.domain, PYTHONPATH=str(clients.old_sdk()))
    assert printed == ["1.11.1", "42", "kept", "True", "False"]


def test_the_1_x_switch_does_not_open_a_private_sandbox(secure, python):
    code = """
        import httpx
        from e2b import Sandbox

        for public in (True, False):
            with Sandbox.create(network={"allow_public_traffic": public}) as sandbox:
                print(httpx.get(f"https://{sandbox.get_host(49999)}/contexts").status_code)
    """
    assert python(code, E2B_API_URL=secure.url) == ["200", "403"]
