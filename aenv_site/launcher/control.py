"""What the launcher does in the control plane's database. Import it after `django.setup()`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from django.conf import settings
from django.core.management import call_command
from django.db import connection

from aenv.connection import Connection
from aenv.errors import CommandError
from aenv_site.backup.restoring import UNFINISHED
from aenv_site.backup.tables import applied_migrations, known_migrations
from aenv_site.provision import Report
from aenv_site.provision.recipes import images
from sandboxes.lifecycle import placement, warmup
from sandboxes.models import Node, Sandbox
from sandboxes.states import GONE, State
from sandboxes.teams import accounts
from sandboxes.teams.bootstrap import ensure_first_key
from sandboxes.upkeep import draining, shutdown
from templates_app.catalogue import announce_builtin, fail_builtin
from templates_app.models import Build

# The connections to the database that are kept between requests. A web process has its idle threads' beside these.
CONNECTIONS_OF_GATEWAY, CONNECTIONS_OF_WEB_LOOPS, CONNECTIONS_OF_WORKERS = 4, 3, 24


@contextmanager
def init_lock() -> Iterator[None]:
    """Waits for any other `aenv init` on this database. SQLite's folder has a lock of its own."""
    if connection.vendor == "postgresql":
        connection.cursor().execute("SELECT pg_advisory_lock(hashtext('aenv init'))")
    try:
        yield
    finally:
        connection.close()


def needs_migrating() -> bool:
    return bool(known_migrations() - applied_migrations())


def is_being_restored() -> bool:
    return UNFINISHED in applied_migrations()


def migrate() -> None:
    if unknown := applied_migrations() - known_migrations():
        raise CommandError(
            f"The database has migration {'.'.join(min(unknown))}, which this aenv does not know. "
            "Upgrade aenv, or use another --data-dir."
        )
    if needs_migrating():
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)


def check_connection_limit(gateway_count: int, report: Report) -> None:
    if connection.vendor != "postgresql":
        return
    with connection.cursor() as cursor:
        cursor.execute("SHOW max_connections")
        allowed = int(cursor.fetchone()[0])
    connection.close()
    of_web = settings.AENV_WEB_PROCESSES * (settings.IDLE_REQUEST_THREADS + CONNECTIONS_OF_WEB_LOOPS)
    if (kept := of_web + gateway_count * CONNECTIONS_OF_GATEWAY + CONNECTIONS_OF_WORKERS) > allowed:
        report(
            f"Warning: these processes may keep {kept} connections to PostgreSQL, which allows {allowed}. "
            "Raise its max_connections, or lower AENV_WEB_PROCESSES and AENV_GATEWAYS."
        )


def prepare_database(key_file: Path, later_templates: list[str], report: Report) -> str:
    """Returns the API key."""
    migrate()
    for name in images.RECIPES:
        if name in later_templates:
            announce_builtin(name)
        else:
            # An earlier start may have announced it and been stopped.
            fail_builtin(name, "AENV_BUILTIN_TEMPLATES leaves it out.")
    return ensure_first_key(key_file, report)


def join_url(instance: Connection, token: str) -> str:
    return f"{instance.url}/console/join/{token}"


def console_line(instance: Connection) -> str:
    if accounts.has_operator():
        return f"The console is at {instance.url}/console/"
    link = join_url(instance, accounts.invite_operator())
    return f"Make the console's first admin account with this link, which works once:\n{link}"


def readmit(node_name: str, credentials: Path, report: Report) -> None:
    """Undoes a drain or a revocation of this machine's own node, which `aenv up` cannot start without."""
    own = Node.objects.filter(name=node_name).first()
    if own and own.draining:
        report(f"Node {own} was drained. It takes sandboxes again: to stop that, run `aenv nodes drain {own}`.")
        draining.set_draining(own, False)
    if own and own.revoked_at:
        report(f"Node {own} was revoked. It enrols again, with a new credential.")
        credentials.unlink(missing_ok=True)


def has_reported(node_name: str, since: datetime) -> bool:
    return Node.objects.filter(name=node_name, heard_at__gt=since).exists()


def any_sandbox_runs() -> bool:
    return Sandbox.objects.exclude(state__in=(State.PAUSED, *GONE)).exists()


def warm(build: Build, report: Report) -> None:
    if warmup.find_warm(build, warmup.machine_of(build), placement.live_nodes()) is None:
        report(f"Booting the {build.template.name} template once, to take the snapshot that sandboxes start from")
        warmup.ensure_warm(build)


def resume_sandboxes(report: Report) -> None:
    _report_outcome(shutdown.resume_all(), "Resumed", "resume", report)


def pause_sandboxes(report: Report) -> bool:
    """Returns whether none failed."""
    if not any_sandbox_runs():
        return True
    report("Pausing the running sandboxes")
    outcome = shutdown.pause_all()
    _report_outcome(outcome, "Paused", "pause", report)
    return not outcome.failed


def _report_outcome(outcome: shutdown.Outcome, did: str, do: str, report: Report) -> None:
    if count := len(outcome.done):
        report(f"{did} {count} sandbox{'' if count == 1 else 'es'}.")
    for sandbox_id, message in outcome.failed.items():
        report(f"Could not {do} sandbox {sandbox_id}: {message}")
