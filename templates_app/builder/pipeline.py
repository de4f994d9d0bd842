"""One build, from its base through its steps to a template."""

import errno
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from django.conf import settings
from msgspec.structs import replace

from aenv_common.api.errors import ApiError
from aenv_common.protocol.messages import Cause, Stack
from aenv_common.store.errors import StorageError
from templates_app import cache, catalogue
from templates_app.backend import Guest, backend
from templates_app.builder import mirrors
from templates_app.builder.bases import base_stage
from templates_app.builder.steps import Steps
from templates_app.builder.workshop import Workshop, open_workshop
from templates_app.errors import BuildOutage
from templates_app.jobs import Job
from templates_app.recipes import Stage, Step

ROOM_WAIT_S = 600
ROOM_RETRY_S = 2
# After each step the sandbox exports all that has changed since its boot. From this size on, it is cheaper to make
# those changes part of the root, and to boot another sandbox from that for the next step.
MAX_CARRIED_BYTES = 8 << 20

Result = TypeVar("Result")


def run_build(job: Job) -> None:
    """Returns once a sandbox can be created from the build. Raises `BuildError` or `ApiError` if none can."""
    try:
        with open_workshop(job) as workshop:
            Pipeline(job, workshop).run()
    except StorageError as error:
        raise BuildOutage(str(error)) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise BuildOutage("The server's disk is full. Have the operator make room, then build again.") from error


class Pipeline:
    def __init__(self, job: Job, workshop: Workshop) -> None:
        self._job, self._workshop = job, workshop
        self._template = job.build.template
        self._stage = base_stage(job, workshop)
        self._sandbox = ExitStack()
        self._guest: Guest | None = None
        # The root that the sandbox booted from. Its exported changes apply to this.
        self._guest_root: Stack | None = None

    def run(self) -> None:
        job, recipe = self._job, self._job.recipe
        self._stage = replace(self._stage, env=mirrors.variables() | self._stage.env)
        with self._sandbox:
            forced = recipe.force
            for number, step in enumerate(recipe.steps, 1):
                job.save(step=str(number))
                forced = forced or step.force
                self._run_step(step, f"[{number}/{len(recipe.steps)}] {_describe(step)}", forced)

        job.save(step="finalize")
        stage = self._flattened()
        if (own_command := recipe.start_command or self._entrypoint()) or recipe.ready_command:
            start_command = own_command or stage.start_command
            stage = replace(stage, start_command=start_command, ready_command=recipe.ready_command)
        job.save_result(stage)
        if job.build.services:
            job.log(f"Starting the services, and waiting until they are healthy: {', '.join(job.build.services)}")
        if stage.start_command:
            job.log(f"Starting the template: {stage.start_command}")
        if stage.ready_command:
            job.log(f"Waiting until this succeeds: {stage.ready_command}")
        if job.build.needs_warm_up:
            self._when_there_is_room(lambda: backend().warm(job.build))

    def _entrypoint(self) -> str | None:
        arguments, program = self._job.recipe.entrypoint_args, self._job.build.image_startup.entrypoint
        return shlex.join([*program, *arguments]) if program and arguments is not None else None

    def _run_step(self, step: Step, title: str, forced: bool) -> None:
        team = self._template.team
        from_root = catalogue.resolve_files(team, step.from_template).root_stack if step.from_template else None
        # The key includes the previous step's result, so rerunning that step also invalidates this one.
        key = cache.key_of(
            "step", self._stage, step.type, step.args, from_root or step.files_hash, settings.AENV_APT_MIRRORS
        )
        # Once the sandbox runs, no step is taken from the cache: its files would be missing from the sandbox.
        if not forced and self._guest is None and (cached := cache.use_stage(self._template, key)):
            self._job.log(f"CACHED {title}")
            self._stage = cached
            return
        self._job.log(title)
        steps = Steps(self._job, self._workshop, self._started_guest)
        stage, wrote = steps.apply(step, self._stage, from_root)
        if wrote:
            with self._started_guest().changes() as pieces:
                stage = replace(stage, root=self._guest_root, changes=self._workshop.keep_changes(pieces))
        cache.keep_stage(self._template, key, stage)
        self._stage = stage
        if wrote and stage.changes and stage.changes.size > MAX_CARRIED_BYTES:
            self._sandbox.close()
            self._guest = None

    def _started_guest(self) -> Guest:
        if self._guest is None:
            root = self._guest_root = self._flattened().root
            self._guest = self._when_there_is_room(lambda: backend().start_guest(self._job.build, root))
            self._sandbox.callback(self._guest.keep_alive, False)
            self._sandbox.enter_context(self._job.on_renewal(self._guest.keep_alive))
            mirrors.install(self._guest)
        return self._guest

    def _flattened(self) -> Stage:
        stage = self._stage
        if stage.changes is None:
            return stage
        key = cache.key_of("flattened", stage.root, stage.changes)
        flat = cache.use_stage(self._template, key)
        if flat is None:
            self._job.log("Packing the image")
            flat = Stage(root=self._workshop.flatten(stage.root, stage.changes), user=stage.user)
            cache.keep_stage(self._template, key, flat)
        return replace(stage, root=flat.root, changes=None)

    def _when_there_is_room(self, attempt: Callable[[], Result]) -> Result:
        """Retries while the nodes are full or restarting."""
        give_up_at, logged = time.monotonic() + ROOM_WAIT_S, False
        while True:
            try:
                return attempt()
            except ApiError as error:
                transient = error.status == 503 and error.error_code != Cause.GUEST_UNRESPONSIVE
                if not transient or time.monotonic() > give_up_at:
                    raise
                if not logged:
                    self._job.log(f"Waiting for a node. {error}", level="warn")
                    logged = True
            time.sleep(ROOM_RETRY_S)
            self._job.check()


def _describe(step: Step) -> str:
    # Values of variables are often secrets, and logs are passed around.
    shown = step.args[::2] if step.type == "ENV" else step.args[:2] if step.type == "COPY" else step.args[:1]
    return " ".join([step.type, *shown])
