"""`aenv up`: provisions this machine, starts and checks an instance, and stops it on a signal."""

import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.db import Error as DatabaseError

from aenv.connection import API_KEY_NAME, Connection
from aenv.errors import CommandError
from aenv_common.store.errors import StorageError
from aenv_common.store.objects import check_access, open_store
from aenv_common.store.publish import publish_part
from aenv_site.emulation import system as emulated_system
from aenv_site.launcher import preflight, programs, settings, stop_signals
from aenv_site.launcher.commands import explained
from aenv_site.launcher.endpoint import Endpoint, check_domain, check_tls
from aenv_site.launcher.folder import DataFolder
from aenv_site.launcher.programs import BUILDER, BUILTINS, GATEWAY, NODE, WEB, WORKER
from aenv_site.launcher.supervisor import Supervisor
from hostagent import config as node_config

START_TIMEOUT_S = 120


def say(text: str = "") -> None:
    # A closed terminal or pipe must not keep the sandboxes from being paused.
    with suppress(OSError):
        os.write(sys.stdout.fileno(), f"{text}\n".encode(errors="replace"))


def up(
    *,
    data_dir: Path,
    port: int,
    host: str,
    runtime: str,
    emulate: bool,
    domain: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
) -> None:
    preflight.check_privilege("up")
    domain = check_domain(domain)
    tls = check_tls(tls_cert, tls_key, domain)
    with explained():
        gateway_count = settings.gateway_count()
    preflight.raise_file_limit()
    data_dir = data_dir.resolve()
    # A folder in use is the likelier cause of a port in use, and a new folder is made only once the port is ours.
    claimed = DataFolder(data_dir) if data_dir.exists() else None
    endpoint = Endpoint.open(host, port, domain, tls, gateway_count)
    instance = Instance(claimed or DataFolder(data_dir), endpoint, emulate)
    try:
        stop_signals.raise_at_first(_keep_stopping)
        with explained(instance.supervisor.log_tails):
            instance.start(runtime)
        while True:
            signal.pause()
    except stop_signals.Stopped:
        pass
    except (ImproperlyConfigured, DatabaseError, OSError) as error:
        raise CommandError(f"Could not start: {error}{instance.supervisor.log_tails()}") from error
    finally:
        stop_signals.handle_with(_keep_stopping)
        all_saved = instance.stop()
    if not all_saved:
        raise CommandError("Some sandboxes could not be paused. They were left running, for the next start to adopt.")


def _keep_stopping() -> None:
    say("Still stopping. To stop at once and leave the sandboxes running, press Ctrl-\\.")


class Instance:
    def __init__(self, folder: DataFolder, endpoint: Endpoint, emulate: bool) -> None:
        self.supervisor = Supervisor(folder, say)
        self._folder = folder
        self._endpoint = endpoint
        self._emulate = emulate
        self._node_answered = False

    def start(self, requested_runtime: str) -> None:
        began = time.monotonic()
        later_templates, wants_self_check = settings.later_templates(), settings.wants_self_check()
        builtin_cpu_count = settings.builtin_cpu_count()
        runtime = preflight.choose_runtime(requested_runtime, self._emulate, say)
        parts_dir = preflight.provision_node(runtime, self._emulate, self._folder.node, say)
        if self._emulate:
            emulated_system.prepare(say)
            settings.allow_for_emulation()
        settings.set_up_django(self._folder.path, self._endpoint.domain)
        from aenv_site.launcher import builtin_templates, control

        timeout_scale = django_settings.AENV_TIMEOUT_SCALE
        node_env = programs.node_environment(self._folder, self._endpoint, runtime, parts_dir, self._emulate)
        node_config.load(node_env)
        store = open_store(django_settings.AENV_STORE_URL)
        try:
            check_access(store)
        except StorageError as error:
            # An outage or a full disk must not keep aenv from starting.
            say(f"Warning: {error}")
        api_key = control.prepare_database(self._folder.path / API_KEY_NAME, later_templates, say)
        control.check_connection_limit(len(self._endpoint.public), say)
        connection = Connection(self._endpoint.url, self._endpoint.domain, api_key)
        if self._emulate:
            # The node would store these itself, but takes minutes over it under emulation.
            for part in parts_dir.iterdir():
                publish_part(store, part)
        control.readmit(node_env["AENV_NODE_NAME"], self._folder.node / node_config.CREDENTIALS_NAME, say)
        # Before the gateway starts, so that `aenv env` works as soon as `/health` passes.
        connection.save(self._folder.path)
        node_started = datetime.now(UTC)
        self.supervisor.start(*programs.gateways(self._folder, self._endpoint), *programs.web_processes(self._folder))
        self.supervisor.start(programs.node(node_env, self._emulate))
        base = builtin_templates.register("base", builtin_cpu_count, say)
        if wants_self_check:
            threading.Thread(target=importlib.import_module, args=["e2b"], daemon=True).start()

        timeout_s = START_TIMEOUT_S * timeout_scale
        self._wait_for("the node", lambda: control.has_reported(node_env["AENV_NODE_NAME"], node_started), timeout_s)
        self._node_answered = True
        self.supervisor.start(*programs.workers())
        control.warm(base, say)
        self._wait_for("the API", self._is_ready, timeout_s)
        if wants_self_check:
            from aenv_site.launcher.self_check import self_check

            # The certificate's name may not lead to this machine yet.
            url = self._endpoint.local_url if self._endpoint.tls else connection.url
            say(f"Self-check: {self_check(Connection(url, connection.domain, api_key), timeout_scale)}.")
        control.resume_sandboxes(say)
        say(
            f"\naenv is ready at {connection.url}, after {time.monotonic() - began:.1f} s. "
            f"Point the E2B SDKs at it with:\n\n{connection.exports()}\n\n"
            f"{control.console_line(connection)}\n\n"
            f"Logs are in {self._folder.logs}. Ctrl-C pauses the sandboxes and stops."
        )
        if self._endpoint.is_exposed:
            say("Other machines can reach this port, and it has no TLS: keys and files cross the network in the clear.")
        if later_templates:
            self._build_in_background(later_templates)

    def stop(self) -> bool:
        """Returns whether every sandbox was paused."""
        if not self.supervisor.children:
            self._folder.remove_run_folder()
            return True
        from aenv_site.launcher import control

        all_saved = True
        try:
            self.supervisor.stop(BUILTINS, BUILDER)
            if self._node_answered:
                control.pause_sandboxes(say)
            self.supervisor.stop(GATEWAY, WEB, WORKER)
            if self._node_answered:
                # Until the gateway closed, clients could still create and resume.
                all_saved = control.pause_sandboxes(say)
        finally:
            self.supervisor.stop_all()
            self._folder.remove_run_folder()
        if not self._emulate and not control.any_sandbox_runs():
            self._clean_up_after_node()
        say("aenv has stopped.")
        return all_saved

    def _clean_up_after_node(self) -> None:
        env = {**settings.inherited_by_node(), "AENV_NODE_DIR": str(self._folder.node)}
        # A node that clears the host itself removes its run folder last.
        if NODE in self.supervisor.crashed() or node_config.load_folders(env).run.exists():
            subprocess.run([*programs.PYTHON, "hostagent", "clean"], env=env, start_new_session=True)

    def _wait_for(self, what: str, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition():
            if crashed := self.supervisor.crashed():
                raise CommandError(f"The {crashed[0]} process could not start.")
            if time.monotonic() > deadline:
                raise CommandError(f"Waited {timeout_s:.0f} s for {what}, which is still not ready.")
            time.sleep(0.05)

    def _is_ready(self) -> bool:
        import httpx  # Only now, after `fast_imports` has made it cheap.

        try:
            return httpx.get(f"{self._endpoint.local_url}/readyz", trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False

    def _build_in_background(self, names: list[str]) -> None:
        listed = ", ".join(names)
        log = self._folder.logs / f"{BUILTINS}.log"

        def announce(built: bool) -> None:
            say(f"Template {listed} is ready." if built else f"Template {listed} could not be built. See {log}")

        say(f"Preparing {listed} in the background.")
        self.supervisor.start(programs.builtins(names, announce))
