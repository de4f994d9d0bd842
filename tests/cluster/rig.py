"""A real cluster on one machine: `aenv init`, `aenv serve` behind a load balancer, and `aenv join` on each host."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import trustme

from aenv.connection import Connection
from aenv_common.protocol.pinning import client_context
from aenv_site.provision import host as machine
from aenv_site.provision import parts
from tests.cluster import hosts
from tests.cluster.services import Postgres, Redis, free_port, query
from tests.storage import seaweed
from tests.support.instance import AENV, START_TIMEOUT_S, Instance, seed_store
from tests.support.waiting import wait_until

LOST_AFTER_S = 20
ROOT = Path(__file__).parents[2]


class Process:
    def __init__(self, cluster, name, argv, env):
        self.name = name
        self.data_dir = cluster.home / name
        self.log = cluster.home / f"{name}.log"
        self.argv, self.env = [*argv, f"--data-dir={self.data_dir}"], env
        self.process = None

    def launch(self, *flags):
        with self.log.open("ab") as log:
            argv = ["setpriv", "--pdeathsig=TERM", *self.argv, *flags]
            self.process = subprocess.Popen(argv, env=self.env, stdout=log, stderr=log, start_new_session=True)
        return self

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self, number=signal.SIGTERM, timeout_s=120):
        if self.is_running:
            self.process.send_signal(number)
        return self.process.wait(timeout_s)


class Replica(Process):
    def __init__(self, cluster, name):
        self.port = free_port()
        argv = [*AENV, "serve", f"--port={self.port}", f"--domain={cluster.domain}"]
        super().__init__(cluster, name, argv, cluster.env)
        self.url = f"http://127.0.0.1:{self.port}"

    def wait_until_ready(self):
        def is_ready():
            assert self.is_running, self.log.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/readyz", trust_env=False).is_success

        wait_until(is_ready, 180, f"{self.name} to be ready")

    def kill(self, part):
        """The replica starts another."""
        with suppress(FileNotFoundError, ValueError, ProcessLookupError):
            os.kill(int((self.data_dir / "run" / f"{part}.pid").read_text()), signal.SIGKILL)


class Node(Process):
    """Without a `host` it runs on this machine itself, as an emulated one must."""

    def __init__(self, cluster, name, host, flags, env):
        self.cluster, self.host = cluster, host
        self.enter = host.enter if host else ()
        where = [cluster.url_for_nodes, f"--ca-file={cluster.ca_file}"] if host else [cluster.url]
        argv = [*self.enter, *AENV, "join", *where, f"--token={cluster.join_token}", f"--name={name}", *flags]
        super().__init__(cluster, name, argv, {**cluster.node_env, **env})

    def start(self, *flags):
        before = self.shown().get("heardAt")
        return self.launch(*flags).wait_for_report(before)

    def wait_for_report(self, before):
        def has_reported():
            assert self.is_running, self.log.read_text()
            shown = self.shown()
            return shown.get("live") and shown["heardAt"] != before

        wait_until(has_reported, START_TIMEOUT_S, f"{self.name} to report")
        return self

    def shown(self):
        return next((each for each in self.cluster.get("/nodes") if each["name"] == self.name), {})

    def wait_for_state(self, state):
        wait_until(lambda: self.shown()["state"] == state, 3 * LOST_AFTER_S, f"{self.name} to be {state}")

    def row(self):
        return self.cluster.query("SELECT * FROM sandboxes_node WHERE name = %s", self.name)[0]

    def agent(self):
        """A client for its own API, which reaches it even while it is cut off."""
        row = self.row()
        transport = httpx.HTTPTransport(
            client_context(row["control_token"]), local_address=self.cluster.bridge.observer
        )
        headers = {"Authorization": f"Bearer {row['control_token']}"}
        return httpx.Client(base_url=row["url"], headers=headers, transport=transport, timeout=60, trust_env=False)

    def holds(self):
        with self.agent() as agent:
            report = agent.get("/report").raise_for_status().json()
        return {status["id"] for status in report["sandboxes"]} | set(report["captures"])

    def power_off(self):
        """Its agent and sandboxes end without a word. Its disk stays."""
        self.stop(signal.SIGKILL if self.host else signal.SIGTERM)
        if self.host and (self.data_dir / "node").exists():
            clean = [*self.enter, sys.executable, "-m", "hostagent", "clean"]
            subprocess.run(clean, env={**self.env, "AENV_NODE_DIR": str(self.data_dir / "node")}, check=True)

    def wipe(self):
        """Leaves it only its credential."""
        for path in (self.data_dir / "node").iterdir():
            if path.is_dir():
                shutil.rmtree(path)

    def close(self):
        try:
            if self.process:
                self.power_off()
        finally:
            if self.host:
                self.host.close()


class Cluster(Instance):
    """Without `services` it has one replica on SQLite, and the nodes share a folder in place of S3."""

    def __init__(self, *, services=True, replicas=2, env=None):
        super().__init__(env=env)
        self.scale = int(self.env.get("AENV_TIMEOUT_SCALE", 1))
        self._services = services
        self._replica_count = replicas if services else 1
        self._stack = ExitStack()
        self._stack.callback(shutil.rmtree, self.home)
        self.nodes, self.replicas = [], []
        self.port = free_port()
        self.url, self.domain = f"http://127.0.0.1:{self.port}", f"localhost:{self.port}"
        self.api_key, self.join_token = f"e2b_{secrets.token_hex(20)}", secrets.token_hex(32)
        self.connection = Connection(self.url, self.domain, self.api_key)
        self.ca_file = self.home / "ca.pem"

    def start(self, nodes=("a", "b")):
        self.bridge = self._stack.enter_context(hosts.bridge())
        self._http = self._stack.enter_context(self.client())
        self.env |= {"AENV_BUILTIN_TEMPLATES": "base", "AENV_LOG_FORMAT": "json", **seaweed.ENVIRONMENT}
        self.node_env = {"AENV_NODE_WORKERS": "2", **self.env}
        self.env |= {"AENV_JOIN_TOKEN": self.join_token, "AENV_NODE_LOST_AFTER_S": str(LOST_AFTER_S)}
        forwards = self._start_services() if self._services else self._share_a_folder()
        self.replicas = [Replica(self, f"replica{number}") for number in range(self._replica_count)]
        self._start_balancer(forwards)
        first = self.replicas[0].data_dir
        init = [*AENV, "init", f"--data-dir={first}"]
        subprocess.run(init, env={**self.env, "AENV_FIRST_KEY": self.api_key}, check=True)
        self._stack.callback(self._stop_replicas)
        for replica in self.replicas:
            replica.launch()
        joining = [self.add_node(name).launch() for name in nodes]
        for replica in self.replicas:
            replica.wait_until_ready()
        for node in joining:
            node.wait_for_report(None)
        if joining:
            self.wait_until_healthy()
        return self

    def wait_until_healthy(self):
        wait_until(lambda: self._http.get("/health").is_success, START_TIMEOUT_S, "template base")

    @property
    def firecracker_flags(self):
        return [
            "--runtime=firecracker",
            *([] if machine.virtualisation()[0] else ["--emulate", "--listen=127.0.0.1:0"]),
        ]

    def add_node(self, name, *flags, env=None):
        """Not started yet."""
        if not flags:
            # A node's own network reaches no package mirror.
            machine.ensure_packages(False, print)
            parts.ensure_parts("gvisor", print)
        host = None if "--emulate" in flags else hosts.Host(self.bridge)
        self.nodes.append(Node(self, name, host, flags or ["--runtime=gvisor"], env or {}))
        return self.nodes[-1]

    def remove_node(self, node):
        self.nodes.remove(node)
        node.close()
        self._http.delete(f"/nodes/{node.name}/credential")

    def close(self):
        with self._stack:
            for node in self.nodes:
                self._stack.callback(node.close)

    def get(self, path, **query):
        return self._http.get(path, params=query).raise_for_status().json()

    def query(self, sql, *parameters):
        return query(self.env["AENV_DATABASE_URL"], sql, *parameters)

    def node_of(self, sandbox):
        node_id = self.get(f"/sandboxes/{sandbox.sandbox_id}")["clientID"]
        return next(node for node in self.nodes if node.shown()["nodeID"] == node_id)

    def other_than(self, node):
        return next(other for other in self.nodes if other is not node)

    def take_sandboxes_on(self, *wanted):
        """Drains all the other nodes, and waits until they are empty."""
        for node in sorted(self.nodes, key=lambda node: node not in wanted):
            self._http.request("DELETE" if node in wanted else "PUT", f"/nodes/{node.name}/drain").raise_for_status()
        wait_until(lambda: not any(each["remaining"] for each in self.get("/nodes") if each["live"]), 120, "the drain")

    def aenv(self, *arguments):
        env = {**self.node_env, **self.connection.environment()}
        return subprocess.run([*AENV, *arguments], env=env, capture_output=True, text=True, timeout=240)

    def python(self, code):
        env = {**self.env, "AENV_DATA_DIR": str(self.replicas[0].data_dir)}
        argv = [sys.executable, "-c", f"import django; django.setup()\n{code}"]
        env["DJANGO_SETTINGS_MODULE"] = "aenv_site.settings"
        return subprocess.run(argv, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def log_tails(self, lines=30):
        tails = {path.name: path.read_text(errors="replace").splitlines()[-lines:] for path in self.home.glob("*.log")}
        return "\n".join(f"==> {name} <==\n" + "\n".join(tail) for name, tail in sorted(tails.items()))

    def _start_services(self):
        self.postgres, self.redis = (self._stack.enter_context(kind()) for kind in (Postgres, Redis))
        (self.home / "s3").mkdir()
        s3 = seaweed.Seaweed(self.home / "s3")
        s3.start()
        self._stack.callback(s3.stop)
        self.s3_port = s3.port
        self.env |= {
            "AENV_DATABASE_URL": self.postgres.new_database(),
            "AENV_BROKER_URL": self.redis.url,
            "AENV_STORE_URL": s3.url("cluster"),
            "AENV_SECRET_KEY": secrets.token_hex(32),
        }
        self.node_env["AENV_STORE_URL"] = s3.url("cluster").replace("127.0.0.1", self.bridge.address)
        return [[self.bridge.address, s3.port, [s3.port], None]]

    def _share_a_folder(self):
        seed_store(self.home / "shared")
        self.env["AENV_STORE_URL"] = self.node_env["AENV_STORE_URL"] = str(self.home / "shared")
        return []

    def _start_balancer(self, forwards):
        """Clients come in on loopback, and nodes over the bridge with TLS."""
        authority, pem = trustme.CA(), self.home / "front.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert(self.bridge.address).private_key_and_cert_chain_pem.write_to_path(pem)
        self.url_for_nodes = f"https://{self.bridge.address}:{self.port}"
        ports = [replica.port for replica in self.replicas]
        forwards += [["127.0.0.1", self.port, ports, None], [self.bridge.address, self.port, ports, str(pem)]]
        argv = ["setpriv", "--pdeathsig=KILL", sys.executable, "-m", "tests.cluster.balancer", json.dumps(forwards)]
        balancer = self._stack.enter_context(subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.PIPE))
        self._stack.callback(balancer.kill)
        assert balancer.stdout.readline() == b"ready\n"

    def _stop_replicas(self):
        for replica in self.replicas:
            replica.stop(signal.SIGKILL)
        # Their children end with them, and hold this lock until they have.
        for replica in self.replicas:
            subprocess.run(["flock", replica.data_dir / "run", "true"], check=False)
