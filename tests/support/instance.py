"""A real `aenv up`, driven as an operator would drive it."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import django
import httpx

from aenv.connection import Connection
from aenv_common.store import manifest, packs
from aenv_common.store.objects import open_store
from aenv_common.store.publish import publish_file
from aenv_site.launcher import folder
from aenv_site.provision import cache, host
from aenv_site.provision.recipes import images
from tests.support.waiting import wait_until

AENV = (sys.executable, "-m", "aenv")
EMULATION_SCALE = 10
# Generous, because the first start on a machine builds the images.
START_TIMEOUT_S = 1200
READY_LINE = "aenv is ready"
DATABASE = "db.sqlite3"
# With more, gVisor and emulated guests spin while they wait for a busy core. A test that needs more asks for them.
ONE_VCPU = {"AENV_BUILTIN_CPU_COUNT": "1"}
# Left in the developer's shell, these would send a test to a real installation's data.
NOT_INHERITED = (
    *("AENV_BROKER_URL", "AENV_DATABASE_URL", "AENV_DATA_DIR", "AENV_DOMAIN", "AENV_HOST", "AENV_NODE_"),
    *("AENV_PORT", "AENV_RUNTIME", "AENV_STORE_URL", "AENV_TLS_", "DJANGO_", "E2B_"),
    # With this, every process would compile the project anew.
    "PYTHONDONTWRITEBYTECODE",
)


def plain_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}


def base_store():
    """Compressing the base image is half the work of a first start, so it is done once for all instances."""
    host.install(host.BUILD_NEEDS, print)
    image = images.ensure_image("base", print).path
    recipe = [str(image), Path(manifest.__file__), Path(packs.__file__)]
    return cache.ensure("test-store", recipe, lambda output, _: publish_file(open_store(output.as_uri()), image))


def seed_store(folder):
    shutil.copytree(base_store() / "packs", folder / "packs")


def empty_database():
    """Migrating takes a sixth of a first start, so it too is done once."""
    migrations = sorted(Path(__file__).parents[2].glob("*/migrations/*.py"))

    def migrate(output, scratch):
        env = {**plain_environment(), "AENV_DATA_DIR": str(scratch), "DJANGO_SETTINGS_MODULE": "aenv_site.settings"}
        subprocess.run([sys.executable, "-m", "django", "migrate", "--verbosity=0"], env=env, check=True)
        with closing(sqlite3.connect(scratch / DATABASE)) as database:
            database.execute("VACUUM INTO ?", [str(output / DATABASE)])

    return cache.ensure("test-database", [django.__version__, *migrations], migrate) / DATABASE


class Instance:
    def __init__(self, *, runtime="gvisor", emulated=False, env=None, flags=(), command=AENV):
        self.runtime = runtime
        self.emulated = emulated
        self.scale = EMULATION_SCALE if emulated else 1
        self.env = {**(ONE_VCPU if runtime == "gvisor" or emulated else {}), **plain_environment(), **(env or {})}
        self.flags = list(flags)
        self.command = command
        self.home = Path(tempfile.mkdtemp(prefix="aenv-test-"))
        self.data_dir = self.home / "data"
        self.port = 0
        self.process = None

    def launch(self):
        """Returns at once. Every start after the first keeps its port."""
        argv = [*self.command, "up", f"--data-dir={self.data_dir}", f"--port={self.port}", f"--runtime={self.runtime}"]
        with (self.home / "output").open("wb") as output:
            self.process = subprocess.Popen(
                # So that it stops even if pytest is killed.
                ["setpriv", "--pdeathsig", "TERM", *argv, *(["--emulate"] if self.emulated else []), *self.flags],
                env=self.env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        return self

    @contextmanager
    def on_own_disk(self, folder, size):
        """Mounts a small file system at `folder`, which a test may fill. Stop the instance within the block."""
        folder.mkdir(parents=True)
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", self.home / "disk", size], check=True, capture_output=True)
        subprocess.run(["mount", "-o", "loop,noinit_itable", self.home / "disk", folder], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)

    def start(self):
        if self.command == AENV and {path.name for path in self.data_dir.glob("*")} <= {"lost+found"}:
            seed_store(self.data_dir / "store")
            if "AENV_DATABASE_URL" not in self.env:
                shutil.copy(empty_database(), self.data_dir)
                (self.data_dir / "aenv-format").write_text(folder.FORMAT)
        return self.launch().wait_until_ready()

    def wait_until_ready(self):
        self.wait_for_output(READY_LINE)
        self.connection = Connection.load(self.data_dir)
        self.url, self.api_key, self.domain = self.connection.url, self.connection.api_key, self.connection.domain
        self.port = httpx.URL(self.url).port
        return self

    def wait_for_output(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, START_TIMEOUT_S, repr(text))
        assert text in self.output, f"aenv up ended with status {self.process.returncode}:\n{self.output}"

    def stop(self, number=signal.SIGINT):
        """Signals its whole process group, as Ctrl-C at a terminal does. Returns the exit status."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)
        return self.process.wait(120 * self.scale)

    def close(self):
        """Stops it and removes whatever it left."""
        try:
            if self.process is not None:
                self.stop()
        finally:
            if self.process is not None:
                self.process.kill()
            if (self.data_dir / "node").exists():
                clean = [sys.executable, "-m", "hostagent", "clean"]
                subprocess.run(clean, env={**self.env, "AENV_NODE_DIR": str(self.data_dir / "node")}, check=True)
            shutil.rmtree(self.home)

    @property
    def base_cpu_count(self):
        return int(self.env.get("AENV_BUILTIN_CPU_COUNT") or 2)

    @property
    def output(self):
        return (self.home / "output").read_text(errors="replace")

    @property
    def sdk_options(self):
        """For an SDK call that must reach this instance whatever the environment says."""
        return {"api_key": self.api_key, "api_url": self.url, "sandbox_url": self.url, "domain": self.domain}

    def point_sdk_here(self):
        os.environ.update(self.connection.environment())

    def client(self, **options):
        """An httpx client with the API key."""
        headers = {"X-API-Key": self.api_key}
        return httpx.Client(base_url=self.url, headers=headers, timeout=60 * self.scale, trust_env=False, **options)

    def pid_of(self, name):
        """Of gateway, web, worker, builder or node, or such as web-2. None while it is being started again."""
        try:
            return int((self.data_dir / "run" / f"{name}.pid").read_text())
        except (FileNotFoundError, ValueError):
            return None

    def kill_process(self, name):
        """SIGKILLs it, and waits until the launcher has started another."""
        pid = self.pid_of(name)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: self.pid_of(name) not in (None, pid), what=f"a new {name} process")

    def python(self, code):
        """Runs `code` against this instance's database, with Django set up, and returns what it prints."""
        env = {**self.env, "AENV_DATA_DIR": str(self.data_dir), "DJANGO_SETTINGS_MODULE": "aenv_site.settings"}
        argv = [sys.executable, "-c", f"import django; django.setup()\n{code}"]
        return subprocess.run(argv, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def query(self, sql, *parameters):
        """Reads its database, at a hundredth of the cost of `python`."""
        with closing(sqlite3.connect(f"file:{self.data_dir / DATABASE}?mode=ro", timeout=30, uri=True)) as database:
            database.row_factory = sqlite3.Row
            return [dict(row) for row in database.execute(sql, parameters)]

    def log_tails(self, lines=30):
        paths = [self.home / "output", *sorted((self.data_dir / "logs").glob("*.log"))]
        tails = {path.name: path.read_text(errors="replace").splitlines()[-lines:] for path in paths if path.exists()}
        return "\n".join(f"==> {name} <==\n" + "\n".join(tail) for name, tail in tails.items() if tail)
