"""The outer daemon's part: it introduces the inner daemons, starts the services in order, and follows their states."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable

from .. import identity, journal
from ..errors import Code, Refusal
from ..layout import KEEPER, MAX_PROCESSES, ON_GVISOR
from ..processes import spawn
from ..rootfs import mending
from ..rootfs.accounts import ROOT
from ..serving import fields
from ..serving.tunnel import Streams
from . import client, ports, spec
from .spec import KILLED, Project, Service, State

_NO_CONTAINER = 125
_RETRY_S = 0.05
# How long an inner daemon gets to answer a question.
_ANSWER_S = 1 if ON_GVISOR else 2
# How long the services must stay ready, so that one with no health check shows that it fails at once.
_SETTLE_S = 1
# A service that has restarted this often, which takes half a minute, is not just waiting for another.
_HOPELESS_RESTARTS = 8
_LOG_LINES, _LOG_CHARS = 30, 3000


def is_met(condition: str, state: State) -> bool:
    if condition == "service_healthy":
        return state.health == "healthy"
    if condition == "service_completed_successfully":
        return state.state == "exited" and state.exit_code == 0
    return state.state != "created"


class Container:
    """One service, as the outer daemon sees it."""

    def __init__(self, service: Service, *, main: bool) -> None:
        self.service, self.name, self.main = service, service.name, main
        self.state = State()
        # Why its container could not be made.
        self.failure = ""
        # Whether its inner daemon may have recorded events since they were collected.
        self.has_news = False
        self._connections: set[asyncio.StreamWriter] = set()
        self.daemon_restarts = 0
        self.replacing = asyncio.Lock()
        self._introduction: asyncio.Task[None] | None = None

    def introduce(self, certificates: str) -> None:
        """Nothing waits for this but the service's own requests, so a hostile daemon can hold up nothing else."""
        known = identity.current
        if not self.main:
            known = known._replace(user=self.service.user or "root", workdir=self.service.workdir, env=self.service.env)
        if self._introduction:
            self._introduction.cancel()
        self._introduction = asyncio.create_task(self._introduce({**known._asdict(), "ca_certificates": certificates}))

    async def _introduce(self, order: fields.Message) -> None:
        with contextlib.suppress(Refusal):
            await client.call(self.name, "/init", order)

    async def introduced(self) -> None:
        while self._introduction and not self._introduction.done():
            await asyncio.wait([self._introduction])

    async def connect(self, kind: str) -> Streams:
        await self.introduced()
        reader, writer = await client.connect(self.name, kind)
        self._connections = {each for each in self._connections if not each.is_closing()} | {writer}
        return reader, writer

    async def logs(self) -> tuple[str, str]:
        """The end of the service's output, and that of its last health check."""
        try:
            async with asyncio.timeout(5 * _ANSWER_S):
                answer = await client.call(self.name, "/logs")
        except client.NoContainer as failure:
            return f"aenv: {failure.message}\n", ""
        except TimeoutError:
            raise Refusal(Code.COMMAND_FAILED, f"the daemon in service {self.name!r} does not answer") from None
        return fields.get(answer, "text", ""), fields.get(answer, "check", "")

    async def collect_events(self) -> None:
        if not (self.has_news or self._connections):
            return
        self.has_news, self._connections = False, {each for each in self._connections if not each.is_closing()}
        with contextlib.suppress(Refusal, TimeoutError):
            async with asyncio.timeout(_ANSWER_S):
                events: list[object] = fields.get(await client.call(self.name, "/events"), "events", [])
            for event in (each for each in events[-journal.MAX_EVENTS :] if isinstance(each, dict)):
                message = ("" if self.main else f"{self.name}: ") + fields.get(event, "message", "")
                journal.record(
                    "info" if event.get("level") == "info" else "warn", message, fields.get(event, "time_s", 0.0)
                )


class Supervisor:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.containers = {each.name: Container(each, main=each.name == project.main) for each in project.services}
        self.main = self.containers[project.main]
        self._certificates = ""
        self._changed = asyncio.Event()
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def introduce(self, certificates: str) -> None:
        """Passes the guest's identity on. The first call also starts the stack, or finds it running."""
        self._certificates = certificates
        if not self._tasks:
            self._start_keeper()
            self._tasks = {name: asyncio.create_task(self._attend(each)) for name, each in self.containers.items()}
        for container in self.containers.values():
            container.introduce(certificates)

    def _start_keeper(self) -> None:
        if not os.path.exists(spec.PLAN_FILE):
            plans = [spec.plan(self.project, service) for service in self.project.services]
            mending.write(spec.PLAN_FILE, fields.encode(plans).decode(), 0o600)
            runtime = "gvisor" if ON_GVISOR else "firecracker"
            env = {"AENV_RUNTIME": runtime, "AENV_PIDS_MAX": str(MAX_PROCESSES), "HOME": "/", "TZ": "UTC0"}
            spawn.spawn(KEEPER, user=ROOT, cwd="/", env=env, files=[os.devnull, 1, 2])

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _note(self, container: Container, state: State) -> None:
        container.state, container.has_news = state, True
        self._changed.set()

    async def _attend(self, container: Container, before: State | None = None) -> None:
        """Each round serves one inner daemon, until it is killed. `before` is the state that it takes over."""
        while True:
            starting = asyncio.create_task(self._start(container, before))
            try:
                await self._follow(container)
            except client.NoContainer as failure:
                container.failure = failure.message
                self._note(container, State("exited", exit_code=_NO_CONTAINER))
                journal.record("error", f"Service {container.name!r} could not be set up: {failure.message}")
                return
            except Refusal:
                container.daemon_restarts += 1
                journal.record("warn", f"The container of service {container.name!r} was killed, and was made again.")
            finally:
                starting.cancel()
            if container.state.state != "created":
                before = container.state
            if container.state.state == "running":
                self._note(container, State("restarting", None, container.state.restarts, KILLED))
            container.introduce(self._certificates)
            await asyncio.sleep(_RETRY_S)

    async def _follow(self, container: Container) -> None:
        state = None
        while True:
            state = client.as_state(await client.call(container.name, "/state", {"unless": state}))
            if state.state != "created":
                self._note(container, state)

    async def _start(self, container: Container, before: State | None) -> None:
        """A service that has run `before` does not wait for the others again."""
        needs = container.service.depends_on.items()
        await self._until(lambda: before or all(is_met(need, self.containers[name].state) for name, need in needs))
        await container.introduced()
        with contextlib.suppress(Refusal):
            await client.call(container.name, "/start", {"service": container.service, "before": before or State()})

    async def replace(self, container: Container, *, run: bool) -> None:
        """Kills every process in the container, and returns once a new one answers. With `run`, the service starts."""
        # A caller that hangs up must not leave the container unattended.
        await asyncio.shield(self._replace(container, run))
        await container.introduced()

    async def _replace(self, container: Container, run: bool) -> None:
        async with container.replacing:
            pid = await client.inner_pid(container.name)
            self._tasks[container.name].cancel()
            stopped = container.state if container.state.state == "exited" else State("exited", exit_code=KILLED)
            self._note(container, before := State() if run else stopped)
            spawn.send_signal([pid], signal.SIGKILL)
            try:
                await client.inner_pid(container.name, other_than=pid)
            finally:
                container.introduce(self._certificates)
                self._tasks[container.name] = asyncio.create_task(self._attend(container, before))

    async def wait_for(self, container: Container) -> None:
        await self._until(lambda: self._is_ready(container) or self._trouble(container))

    def _is_ready(self, container: Container) -> bool:
        state = container.state
        if state.state != "running":
            return is_met("service_completed_successfully", state)
        return state.health in (None, "healthy")

    def _trouble(self, container: Container) -> str:
        """Why the service will not be ready. It is empty while there is hope."""
        state = container.state
        if container.failure:
            return "could not be set up"
        if state.state == "exited" and state.exit_code:
            return f"exited with status {state.exit_code}"
        if state.state == "restarting" and state.restarts >= _HOPELESS_RESTARTS:
            return f"exited with status {state.exit_code}, after {state.restarts} restarts"
        if state.health == "unhealthy":
            return "is unhealthy"
        for waiting in self.containers.values():
            need = waiting.service.depends_on.get(container.name)
            if state.state == "exited" and waiting.state.state == "created" and need == "service_healthy":
                return f"exited, but service {waiting.name!r} waits for it to be healthy"
        return ""

    async def wait_until_ready(self, timeout_s: float) -> None:
        """Returns once every service is healthy, has completed, or runs and has no health check."""
        everyone = list(self.containers.values())

        def states() -> list[State]:
            return [container.state for container in everyone]

        try:
            async with asyncio.timeout(timeout_s):
                settled = None
                while settled != states():
                    await self._until(lambda: all(map(self._is_ready, everyone)) or any(map(self._trouble, everyone)))
                    if any(map(self._trouble, everyone)):
                        break
                    settled = states()
                    await asyncio.sleep(_SETTLE_S)
        except TimeoutError:
            late = [each for each in everyone if not self._is_ready(each)] or everyone
            culprit = next((each for each in late if each.state.state != "created"), late[0])
            raise await self._blame(culprit, f"was not ready after {timeout_s:g} s") from None
        if failed := next(filter(self._trouble, everyone), None):
            raise await self._blame(failed, self._trouble(failed))

    async def _blame(self, container: Container, what: str) -> Refusal:
        message = f"{self.project.place_of(container.service)} {what}."
        with contextlib.suppress(Refusal):
            log, check = await container.logs()
            for title, text in (("The end of its log", log), ("Its last health check printed", check)):
                if lines := text.strip()[-_LOG_CHARS:].splitlines()[-_LOG_LINES:]:
                    message += f"\n{title}:\n" + "\n".join(lines)
        if spec.SHARED_NETWORK:
            message += ports.hint(container.service, ports.listeners(self.project))
        return Refusal(Code.COMMAND_FAILED, message)
