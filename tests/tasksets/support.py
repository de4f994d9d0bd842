import json
import os
import subprocess
import sys

FIX = """\
diff --git a/calc.py b/calc.py
--- a/calc.py
+++ b/calc.py
@@ -1,2 +1,2 @@
 def add(a, b):
-    return a - b
+    return a + b
"""
NEW_TEST = """\
diff --git a/tests/test_add.py b/tests/test_add.py
new file mode 100644
--- /dev/null
+++ b/tests/test_add.py
@@ -0,0 +1,3 @@
+from calc import add
+def test_add():
+    assert add(1, 2) == 3
"""
RECORD = {
    "instance_id": "acme__calc-1",
    "repo": "acme/calc",
    "problem_statement": "add() subtracts.",
    "patch": FIX,
    "test_patch": NEW_TEST,
    "FAIL_TO_PASS": ["tests/test_add.py::test_add"],
    "PASS_TO_PASS": ["tests/test_old.py::test_old[a"],
    "image_name": "registry.example/acme/calc:1",
}
HARBOR = {
    "task.toml": "",
    "instruction.md": "Write 42 to /answer.\n",
    "environment/Dockerfile": "FROM e2bdev/base\n",
    "solution/solve.sh": "#!/bin/bash\necho 42 >/answer\n",
    "tests/test.sh": '#!/bin/bash\n[ "$(cat /answer)" = 42 ]\necho $((! $?)) >/logs/verifier/reward.txt\n',
}


def write_records(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_harbor(folder, changes=None):
    """`changes` replace the usual files. None removes one."""
    for name, content in {**HARBOR, **(changes or {})}.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def git(folder, *arguments, **options):
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    argv = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    return subprocess.run(argv, cwd=folder, env=env, check=True, stdout=subprocess.PIPE, **options).stdout.decode()


def install(folder, packages):
    argv = [sys.executable, "-m", "uv", "--quiet", "--system-certs", "pip", "install", "--python", sys.executable]
    subprocess.run([*argv, "--no-deps", "--only-binary=:all:", "--target", folder, *packages], check=True)


def write_stack(folder, image, settings=""):
    """A Compose task of BusyBox. Its store forgets the answer whenever it starts, as a service with state in memory."""
    compose = f"""
services:
  main:
    depends_on: {{store: {{condition: service_healthy}}}}
  store:
    image: {image}
    command: sh -c 'echo hidden >/secret; echo none >/www/answer; exec busybox httpd -f -p 8080 -h /www'
    volumes: ["./cgi-bin:/www/cgi-bin", "${{HOST_VERIFIER_LOGS_PATH}}:${{ENV_VERIFIER_LOGS_PATH}}"]
    healthcheck: {{test: "busybox wget -qO- http://127.0.0.1:8080/answer", interval: 100ms, retries: 300}}
"""
    check = '[ "$(busybox wget -qO- http://store:8080/answer)" = 42 ]'
    write_harbor(
        folder,
        {
            "task.toml": f'[environment]\ndocker_image = "{image}"\ncpus = 1\nmemory_mb = 512\n{settings}',
            "environment/Dockerfile": None,
            "environment/docker-compose.yaml": compose,
            "environment/cgi-bin/put": '#!/bin/sh\necho "$QUERY_STRING" >/www/answer; echo\n',
            "solution/solve.sh": "#!/bin/sh\nbusybox wget -qO- 'http://store:8080/cgi-bin/put?42'\n",
            # The pause gives a process that the agent left its chance to forge the reward.
            "tests/test.sh": f"#!/bin/sh\n{check}\necho $((! $?)) >/logs/verifier/reward.txt; sleep 0.3\n",
        },
    )
    # The image has no chmod, which Harbor would use.
    for script in ("environment/cgi-bin/put", "solution/solve.sh", "tests/test.sh"):
        (folder / script).chmod(0o755)
    return folder
