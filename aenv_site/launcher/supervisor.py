"""Keeps the instance's processes running, and ends them."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from aenv_common import logs
from aenv_site.launcher.folder import DataFolder

ROTATE_EVERY_S = 1
FIRST_RESTART_DELAY_S = 0.1
LAST_RESTART_DELAY_S = 10.0


@dataclass(frozen=True)
class Program:
    # The programs of one kind share a log.
    kind: str
    argv: Sequence[str]
    # None inherits the launcher's.
    env: Mapping[str, str] | None = None
    fds: Sequence[int] = ()
    # How long it may take to end after SIGTERM.
    grace_s: float = 5
    # Whether it must clean up on the host. If so it gets SIGTERM, not SIGKILL, when the launcher is killed.
    cleans_up: bool = False
    # With this the program runs once and is not restarted. The argument says whether it succeeded.
    on_finish: Callable[[bool], None] | None = None
    # Among those of its kind.
    number: int = 1

    @property
    def name(self) -> str:
        return self.kind if self.number == 1 else f"{self.kind}-{self.number}"


class Child:
    """One program, watched by a thread of its own: the kernel ties a parent-death signal to the starting thread."""

    def __init__(self, program: Program, folder: DataFolder, report: Callable[[str], None], log_file: bool) -> None:
        self.program = program
        self._log_file = log_file
        self.log = folder.logs / f"{program.kind}.log"
        self.crashed = False
        self._folder = folder
        self._report = report
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._pid: int | None = None
        self._log_start = 0
        self._thread = threading.Thread(target=self._watch, name=program.name, daemon=True)
        self._thread.start()

    def ask_to_stop(self) -> None:
        self._stopping.set()
        self._send(signal.SIGTERM if self.program.grace_s else signal.SIGKILL)

    def wait_until_stopped(self, asked_at: float) -> None:
        self._thread.join(max(asked_at + self.program.grace_s - time.monotonic(), 0))
        self._send(signal.SIGKILL)
        self._thread.join()

    def log_tail(self) -> str:
        """The end of the program's log since this start, without control characters."""
        try:
            with self.log.open("rb") as log:
                size = self.log.stat().st_size
                # A log that is shorter than at the start has been rotated.
                log.seek(max(self._log_start if self._log_start <= size else 0, size - 16384))
                tail = log.read().decode(errors="replace").splitlines()[-25:]
        except FileNotFoundError:
            return ""
        return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in tail)

    def _send(self, number: signal.Signals) -> None:
        with self._lock:
            if self._pid is not None:
                os.kill(self._pid, number)

    def _watch(self) -> None:
        with suppress(FileNotFoundError):
            self._log_start = self.log.stat().st_size
        delay_s = FIRST_RESTART_DELAY_S
        while True:
            started = time.monotonic()
            try:
                status = self._run_once()
                ending = f"signal {-status}" if status < 0 else f"status {status}"
            except OSError as error:
                status, ending = 1, str(error)
            if self._stopping.is_set():
                return
            if self.program.on_finish is not None:
                self.program.on_finish(status == 0)
                return
            self.crashed = True
            if time.monotonic() - started > LAST_RESTART_DELAY_S:
                delay_s = FIRST_RESTART_DELAY_S
            where = f" See {self.log}" if self._log_file else ""
            self._report(f"The {self.program.name} process ended ({ending}) and will start again.{where}")
            if self._stopping.wait(delay_s):
                return
            delay_s = min(delay_s * 2, LAST_RESTART_DELAY_S)

    def _run_once(self) -> int:
        pid_file = self._folder.run / f"{self.program.name}.pid"
        with self._lock:
            if self._stopping.is_set():
                return 0
            process = self._spawn()
            self._pid = process.pid
        with suppress(OSError):
            pid_file.write_text(f"{process.pid}\n")
        # Left unreaped for now, so that its id cannot pass to another process while we still signal it.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        with self._lock:
            self._pid = None
        if not self.program.cleans_up:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        with suppress(OSError):
            pid_file.unlink()
        return process.wait()

    def _spawn(self) -> subprocess.Popen[bytes]:
        with self.log.open("ab") if self._log_file else nullcontext() as log:
            return subprocess.Popen(
                ["setpriv", "--pdeathsig", "TERM" if self.program.cleans_up else "KILL", *self.program.argv],
                env=self.program.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(*self.program.fds, self._folder.children_lock),
                # Ctrl-C must reach the launcher alone: it needs its children to pause the sandboxes.
                start_new_session=True,
            )


class Supervisor:
    def __init__(self, folder: DataFolder, report: Callable[[str], None], *, log_files: bool = True) -> None:
        """Without `log_files`, the programs write to our own output."""
        self._log_files = log_files
        self._folder = folder
        self._report = report
        self.children: dict[str, Child] = {}
        if log_files:
            threading.Thread(target=self._rotate_logs, name="logs", daemon=True).start()

    def start(self, *programs: Program) -> None:
        for program in programs:
            self.children[program.name] = Child(program, self._folder, self._report, self._log_files)

    def stop(self, *kinds: str) -> None:
        """Stops the programs of these kinds together, and returns once they have ended."""
        children = [child for child in self.children.values() if child.program.kind in kinds]
        asked_at = time.monotonic()
        for child in children:
            child.ask_to_stop()
        for child in children:
            child.wait_until_stopped(asked_at)

    def stop_all(self) -> None:
        self.stop(*(child.program.kind for child in self.children.values()))

    def crashed(self) -> list[str]:
        return [name for name, child in self.children.items() if child.crashed]

    def log_tails(self) -> str:
        """The logs that best explain a failed start: those of what crashed, or else all that say anything."""
        writers = {self.children[name].log: self.children[name] for name in self.crashed() or self.children}
        return "".join(f"\n\n==> {log} <==\n{tail}" for log, child in writers.items() if (tail := child.log_tail()))

    def _rotate_logs(self) -> None:
        while True:
            time.sleep(ROTATE_EVERY_S)
            for log in {child.log for child in list(self.children.values())}:
                logs.rotate(log)
