from pathlib import Path

import httpx

PORT = 3000


def serve(sandbox, port=PORT, address="0.0.0.0", pem=None):
    """Starts guest_service.py in the sandbox, and returns once it listens."""
    sandbox.files.write("guest_service.py", Path(__file__).with_name("guest_service.py").read_text())
    command = f"python guest_service.py {port} {address}"
    if pem is not None:
        command += f" {sandbox.files.write('service.pem', pem).path}"
    service = sandbox.commands.run(command, background=True, timeout=0)
    stdout, stderr, _ = next(iter(service))
    assert stdout and stdout.startswith("listening"), stderr
    service.disconnect()


def routed(sandbox, port=PORT):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


def visitor(instance, headers=None):
    """A client that holds no key."""
    return httpx.Client(base_url=instance.url, headers=headers, timeout=60 * instance.scale, trust_env=False)


def envd_token(instance, sandbox):
    with instance.client() as api:
        return api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
