"""Creates, lists and chores with 1,000 generated templates and with 100,000:

    .venv/bin/python -m benchmarks.templates

It needs no server, and with `--postgres` starts its own database. It exits with 1 if a create or a list takes over 1.5
times as long at the larger size. docs/performance.md explains the method.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection

import django

ALLOWED_RATIO = 1.5
JUDGED = ("create", "list", "console: list")
CHORE_ROUNDS = 3
MIN_SIZE = 500


def serve(size: int, env: dict[str, str], pipe: Connection) -> None:
    """One installation. It sends the titles of its calls and its chores, and then times each that it is asked for."""
    os.environ.pop("AENV_DATABASE_URL", None)
    os.environ.update(env, DJANGO_SETTINGS_MODULE="aenv_site.settings")
    django.setup()
    from django.core.management import call_command
    from django.db import connection

    from sandboxes import snapshots
    from sandboxes.models import Team
    from sandboxes.upkeep import cleanup
    from templates_app import builds, cache
    from tests.api.played import PlayedNode
    from tests.support.catalogues import Visitor, generate, id_of

    call_command("migrate", verbosity=0, skip_checks=True)
    team = Team.objects.create(name="large")
    with closing(PlayedNode("node")) as node:
        generate(team, range(size), node.row)
        if connection.vendor == "postgresql":
            # As its own daemon would have by now. aenv never gathers statistics on SQLite.
            connection.cursor().execute("VACUUM ANALYZE")
        visitor = Visitor(team)
        calls: dict[str, Callable[[], object]] = {
            **visitor.calls(size // 2),
            "console: list": lambda: visitor.page("templates"),
            "heartbeat": node.heartbeat,
        }
        chores: dict[str, Callable[[], object]] = {
            "find by an ID's start": lambda: visitor.get("/v2/templates", idPrefix=id_of(size // 2)[:8]),
            "console: rare search": lambda: visitor.page("templates", q=f"image-{size // 2}:"),
            "console: common search": lambda: visitor.page("templates", q="task"),
            "chore: clean-up": cleanup.clean_up,
            "chore: settling builds": builds.settle,
            "chore: tidying the cache": cache.forget,
            "chore: builds' layers": cache.referenced_layers,
            "chore: snapshots' layers": snapshots.referenced_layers,
        }
        pipe.send((list(calls), list(chores)))
        while title := pipe.recv():
            node.heartbeat()
            began_s = time.perf_counter()
            (calls | chores)[title]()
            pipe.send(1000 * (time.perf_counter() - began_s))


def measure(sizes: list[int], rounds: int, postgres: bool) -> dict[str, list[float]]:
    """The medians in milliseconds, at each size. The sizes take turns, so that other load slows both alike."""
    from tests.cluster.services import Postgres

    processes = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        server = stack.enter_context(Postgres()) if postgres else None
        pipes = []
        for size in sizes:
            env = {"AENV_DATA_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
            if server:
                env["AENV_DATABASE_URL"] = server.new_database()
            ours, theirs = processes.Pipe()
            process = processes.Process(target=serve, args=(size, env, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(ours)
        (calls, chores), _ = (pipe.recv() for pipe in pipes)

        def time_ms(pipe: Connection, title: str) -> float:
            pipe.send(title)
            return pipe.recv()

        medians = {}
        for title, count in (dict.fromkeys(calls, rounds) | dict.fromkeys(chores, CHORE_ROUNDS)).items():
            times = [[time_ms(pipe, title) for pipe in pipes] for _ in range(count)]
            medians[title] = [statistics.median(column) for column in zip(*times, strict=True)]
        return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs=2, default=[1000, 100_000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--postgres", action="store_true", help="In place of SQLite.")
    options = parser.parse_args()
    if min(options.sizes) < MIN_SIZE or not 0 < options.rounds <= 100:
        parser.error(f"Each size must be {MIN_SIZE} or more, and --rounds from 1 to 100.")
    medians = measure(options.sizes, options.rounds, options.postgres)
    print(f"{'Median ms':<28}{options.sizes[0]:>9,}{options.sizes[1]:>9,}    ratio")
    for title, (small, large) in medians.items():
        print(f"{title:<28}{small:>9.1f}{large:>9.1f}{large / small:>9.2f}")
    sys.exit(
        any(large > ALLOWED_RATIO * small for title, (small, large) in medians.items() if title.startswith(JUDGED))
    )


if __name__ == "__main__":
    main()
