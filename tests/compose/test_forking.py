"""The stack of examples/compose, on Debian's PostgreSQL and Redis."""

import json
from contextlib import ExitStack

from e2b import Sandbox

from tests.cli.support import Cli
from tests.compose import databases
from tests.templates.images import new_name
from tests.templates.registries import run_registry


def ask(sandbox, sql):
    return sandbox.commands.run(f'ask "{sql}"').stdout.splitlines()


def test_a_stack_is_forked_in_an_open_transaction_and_each_copy_commits_its_own_rows(gvisor, tmp_path):
    name = new_name()
    with run_registry(tmp_path) as registry:
        aenv = Cli(tmp_path, gvisor.connection.environment() | databases.push(registry))
        aenv("build", databases.EXAMPLE, "--name", name, "--cpu", 1)

    with ExitStack() as cleanup:
        cleanup.callback(aenv, "template", "rm", name)
        parent = cleanup.enter_context(Sandbox.create(name, **gvisor.sdk_options))
        connection = ask(parent, "BEGIN; INSERT INTO notes VALUES ('before'); SELECT pg_backend_pid(), txid_current()")
        first, second = map(cleanup.enter_context, parent.fork(count=2))
        second.pause()
        second.connect()

        copies = {"parent": parent, "first": first, "second": second}
        for word, copy in copies.items():
            assert (
                ask(copy, f"INSERT INTO notes VALUES ('{word}'); SELECT pg_backend_pid(), txid_current()") == connection
            )
        select = ("psql", "-Atc", "SELECT text FROM notes ORDER BY 1")
        for word, copy in copies.items():
            assert aenv("exec", copy.sandbox_id, *select) == ""
            assert ask(copy, "COMMIT") == []
            assert aenv("exec", copy.sandbox_id, *select).split() == ["before", word]

        assert aenv("exec", "--service", "cache", second.sandbox_id, "redis-cli", "GET", "questions") == "3\n"
        aenv("download", "--service", "db", second.sandbox_id, "/var/lib/postgresql/data/PG_VERSION")
        assert (tmp_path / "PG_VERSION").read_text() == "17\n"
        assert second.commands.run("ls /var/lib/postgresql/data", user="root").stdout == ""
        assert "nope" in aenv.error("exec", "--service", "nope", second.sandbox_id, "true", status=125)

        ask(first, "SELECT '\x1b[2J'")
        assert "Question 4: SELECT '\\x1b[2J'\n" in aenv("logs", "--service", "main", first.sandbox_id, "-o", "table")
        lines = aenv("logs", "--service", "db", first.sandbox_id).splitlines()
        assert any("ready to accept connections" in json.loads(line)["message"] for line in lines)
        listed = aenv.json("services", second.sandbox_id)
        assert {row["name"]: (row["main"], row["health"], row["restarts"]) for row in listed} == {
            "main": (True, "healthy", 0),
            "db": (False, "healthy", 0),
            "cache": (False, "healthy", 0),
        }
