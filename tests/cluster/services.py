"""Real PostgreSQL and Redis servers from conda-forge, on loopback."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest
import redis
from psycopg.rows import dict_row

from aenv_site.provision import cache
from tests.support.waiting import wait_until

NOBODY = 65534


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def ensure_programs():
    # Installed in place, unlike the cache's own entries, because PostgreSQL cannot be moved afterwards.
    prefix = cache.folder() / "databases-for-tests"
    with cache.locked(prefix.name):
        if not (prefix / "complete").exists():
            if not shutil.which("micromamba"):
                pytest.fail("The cluster tests install PostgreSQL and Redis from conda-forge. Put micromamba on PATH.")
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge"]
            subprocess.run([*create, "postgresql", "redis-server"], check=True)
            (prefix / "complete").touch()
    return prefix / "bin"


class _Server:
    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="aenv-test-"))
        self._process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(self._argv(), cwd=self.folder, stdout=log, stderr=log)
        wait_until(lambda: self._process.poll() is not None or self.answers(), 60, type(self).__name__)
        assert self._process.poll() is None, (self.folder / "log").read_text()
        return self

    def stop(self):
        """Without warning, as in a crash."""
        if self._process and self._process.poll() is None:
            self._process.send_signal(self._crash)
            self._process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(_Server):
    """`with Postgres() as server: url = server.new_database()`."""

    _crash = signal.SIGQUIT
    # PostgreSQL refuses to run as root. The capability lets it read the cache, wherever that is.
    _as_nobody = (
        *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--pdeathsig=QUIT"),
        *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
    )

    def url(self, database="postgres"):
        return f"postgres://aenv@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"aenv_{secrets.token_hex(4)}"
        query(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def _argv(self):
        data = self.folder / "data"
        if not data.exists():
            os.chown(self.folder, NOBODY, NOBODY)
            options = ["-U", "aenv", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
            initdb = [ensure_programs() / "initdb", *options]
            subprocess.run([*self._as_nobody, *initdb, data], cwd=self.folder, check=True, stdout=subprocess.DEVNULL)
        # What it has written survives its own death without fsync, and no test cuts the power.
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-N", "400", "-F"]
        return [*self._as_nobody, ensure_programs() / "postgres", "-D", data, *options]

    def answers(self):
        try:
            return query(self.url(), "SELECT 1")
        except psycopg.OperationalError:
            return False


class Redis(_Server):
    """It keeps nothing across a restart."""

    _crash = signal.SIGKILL

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def _argv(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        return ["setpriv", "--pdeathsig=KILL", ensure_programs() / "redis-server", *options]

    def answers(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port)), redis.Redis.from_url(self.url) as client:
                return client.ping()
        except (OSError, redis.RedisError):
            return False


def query(url, sql, *parameters):
    with psycopg.connect(url, autocommit=True, row_factory=dict_row) as connection:
        cursor = connection.execute(sql, parameters or None)
        return cursor.fetchall() if cursor.description else []
