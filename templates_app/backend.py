"""All that this app asks of sandboxes. The setting TEMPLATE_BACKEND names the implementation."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from django.conf import settings
from django.utils.module_loading import import_string

from aenv_common.protocol.messages import Machine, Stack
from templates_app.errors import CommandFailed
from templates_app.models import Build

BUSYBOX = "/.aenv/bin/busybox"
MAX_SCRIPT_OUTPUT_BYTES = 16 << 10


class Guest(ABC):
    """The hidden sandbox that a build's steps run in. Its methods raise `BuildError` if the sandbox fails."""

    @abstractmethod
    def run(self, argv: list[str], *, user: str, cwd: str | None, env: dict[str, str]) -> Generator[bytes | int]:
        """Yields the output, and last the exit code. Raises `CommandFailed` if the command cannot start."""

    @abstractmethod
    def write_file(self, path: str, pieces: Iterable[bytes]) -> None: ...

    @abstractmethod
    def changes(self) -> AbstractContextManager[Iterator[bytes]]:
        """The files that differ from the root it booted from, as the pieces of an OCI layer tar."""

    @abstractmethod
    def keep_alive(self, wanted: bool) -> None:
        """Extends the sandbox's short timeout if it is `wanted`, and else kills it. Another thread may call this."""

    def script(self, script: str, *args: str, user: str = "root") -> str:
        """Runs a script of ours, which relies on no tool of the image, and returns the start of what it prints."""
        output = b""
        argv = [BUSYBOX, "sh", "-euc", f"box={BUSYBOX}\n{script}", "sh", *args]
        for item in self.run(argv, user=user, cwd="/", env={}):
            if isinstance(item, bytes):
                output = (output + item)[:MAX_SCRIPT_OUTPUT_BYTES]
            elif item:
                raise CommandFailed(output.decode(errors="replace").strip()[:500] or f"exit status {item}")
        return output.decode(errors="replace").replace("\0", "")


class Backend(Protocol):
    # The limit on the total size of a sandbox's environment variables.
    max_env_bytes: int

    def check_request(self, team: Any, name: str, machine: Machine) -> None:
        """Raises `ApiError` if a snapshot has this name, or no sandbox may have this size."""

    def check_fits(self, memory_mib: int) -> None:
        """Raises `ApiError` if a sandbox of this size is too large for every node, however long it might wait."""

    def start_guest(self, build: Build, root: Stack) -> Guest:
        """Boots a hidden sandbox of the build's size. Raises `ApiError` if no node can."""

    def warm(self, build: Build) -> None:
        """Returns once a sandbox can be created from the build without a boot. Raises `ApiError` if none can."""

    def audit(self, team: Any, action: str, target: str, detail: str = "") -> None:
        """Adds an entry to the audit log, in the name of the current caller."""

    def delete_snapshot(self, team: Any, reference: str) -> bool:
        """False if the team has none by that name or ID. E2B deletes snapshots through the route for templates."""


def backend() -> Backend:
    return import_string(settings.TEMPLATE_BACKEND)()
