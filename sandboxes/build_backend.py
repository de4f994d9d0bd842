"""The implementation of `templates_app.backend.Backend`."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from aenv_common.api.errors import BadRequest, Conflict, NotFound
from aenv_common.protocol.messages import FILES_ONLY_ENV, Boot, Identity, Machine, Stack
from sandboxes import lifecycle, limits, snapshots
from sandboxes.lifecycle import warmup
from sandboxes.models import Node, Sandbox, Team
from sandboxes.nodes.client import NodeClient, Unreachable
from sandboxes.nodes.guest import GuestClient, GuestError, StreamFailed
from sandboxes.teams import audit
from templates_app.backend import Guest
from templates_app.errors import BuildError, CommandFailed
from templates_app.models import Build

# A build's sandbox times out this long after its worker has died.
LIFETIME_S = 60
SILENCE_LIMIT_S = 120


class Backend:
    max_env_bytes = limits.MAX_ENV_BYTES

    def check_request(self, team: Team, name: str, machine: Machine) -> None:
        if snapshots.matching(team, name).exists():
            raise Conflict(f"A snapshot is already called {name!r}. Delete it, or give the template another name.")
        if machine.cpu_count > limits.MAX_CPU_COUNT:
            raise BadRequest(f"cpuCount must be at most {limits.MAX_CPU_COUNT}.")
        if not limits.MIN_MEMORY_MIB <= machine.memory_mib <= limits.MAX_MEMORY_MIB:
            raise BadRequest(f"memoryMB must be from {limits.MIN_MEMORY_MIB} to {limits.MAX_MEMORY_MIB}.")

    def check_fits(self, memory_mib: int) -> None:
        known = Node.objects.filter(revoked_at=None, lost_at=None, heard_at__isnull=False)
        most_mib = max((node.memory_cap_mib for node in known.only("last_pressure", "memory_total_mib")), default=None)
        if most_mib is not None and memory_mib > most_mib:
            raise BadRequest(
                f"No node can run a sandbox of {memory_mib} MiB: the largest has {most_mib} MiB for all of its "
                "sandboxes. Build with less memory, or add a larger node."
            )

    def start_guest(self, build: Build, root: Stack) -> Guest:
        assert build.template.team is not None
        self.check_fits(build.memory_mib)
        boot, identity = Boot(root, warmup.machine_of(build)), Identity(build.template_id, "root", env=FILES_ONLY_ENV)
        return _BuildGuest(lifecycle.create_hidden(build.template.team, boot, identity, _lifetime_s()))

    def warm(self, build: Build) -> None:
        self.check_fits(build.memory_mib)
        warmup.ensure_warm(build)

    def audit(self, team: Team, action: str, target: str, detail: str = "") -> None:
        audit.record(team, action, target, detail)

    def delete_snapshot(self, team: Team, reference: str) -> bool:
        snapshot = snapshots.find(team, reference)
        return snapshot is not None and snapshots.delete(snapshot)


class _BuildGuest(Guest):
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def run(self, argv: list[str], *, user: str, cwd: str | None, env: dict[str, str]) -> Generator[bytes | int]:
        with self._client() as client:
            yield from client.run(argv, user=user, cwd=cwd, env=env)

    def write_file(self, path: str, pieces: Iterable[bytes]) -> None:
        with self._client() as client:
            client.write_file(path, pieces)

    def changes(self) -> AbstractContextManager[Iterator[bytes]]:
        return NodeClient(self._sandbox.node).export_changes(self._sandbox.id)

    def keep_alive(self, wanted: bool) -> None:
        with suppress(NotFound):
            row = Sandbox.objects.get(id=self._sandbox.id)
            if wanted:
                lifecycle.set_timeout(row, _lifetime_s())
            else:
                lifecycle.kill(row)

    @contextmanager
    def _client(self) -> Iterator[GuestClient]:
        # A restarted host agent may listen elsewhere.
        self._sandbox.reload()
        try:
            yield GuestClient(self._sandbox, SILENCE_LIMIT_S)
        except StreamFailed as error:
            raise CommandFailed(error.why) from error
        except (GuestError, Unreachable) as error:
            self._sandbox.reload()
            raise BuildError(
                f"The build's sandbox failed: {self._sandbox.end_detail or error.why}. "
                "If it ran out of memory or disk, build with a larger memoryMB or minFreeDiskMb."
            ) from error


def _lifetime_s() -> int:
    return int(limits.scaled(LIFETIME_S).total_seconds())
