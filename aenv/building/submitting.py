"""Sends plans to the server, and follows their builds."""

import hashlib
import json
import math
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from aenv.building import plans
from aenv.building.plans import Files, Plan, Services, Upload
from aenv.client.api import Api, Json, reaching, refusal, segment
from aenv.display import progress
from aenv.display.text import note
from aenv.errors import CommandError, Refused, Unreachable
from aenv.transfer import archives

# The earlier stages of NAME, and its services' images, are builds of the template NAME.stages, which keeps their cache
# and is never published.
STAGES_SUFFIX = ".stages"
# A Compose stack's memory, unless one is given.
MEMORY_PER_SERVICE_MIB = 512
MAX_DEFAULT_MEMORY_MIB = 4096
POLL_S = 0.25
RETRY_S = 2
# The server quotes a step as it was sent, with a shell around it. Where these match, the Dockerfile's own words or
# its line are shown instead. A message that they do not match is shown as it is.
FAILED_COMMAND = re.compile(r"^failed to run command '.*': (?=exit status|command failed)", re.DOTALL)
STEP_TITLE = re.compile(r"(CACHED )?\[([0-9]+)/([0-9]+)\] ")

Result = TypeVar("Result")


class BuildFailed(CommandError):
    def __init__(self, message: str, *, by_platform: bool, cancelled: bool) -> None:
        super().__init__(message)
        self.by_platform, self.cancelled = by_platform, cancelled


@dataclass(frozen=True)
class Builder:
    api: Api
    cpu_count: int | None = None
    memory_mib: int | None = None
    no_cache: bool = False
    registry_login: Json | None = None
    # When to stop waiting, on the monotonic clock.
    deadline_s: float | None = None
    # How long to wait for one build, leaving out its time in the queue.
    running_limit_s: float | None = None
    # How long a server that has stopped answering is asked again.
    patience_s: float = 300
    # Whether the team's other builds go first.
    background: bool = False
    # With several builds at once, neither logs nor bars would be readable.
    quiet: bool = False
    # The least room for files that a sandbox of the template has.
    free_disk_mib: int | None = None
    _stages: dict[Plan, str] = field(default_factory=dict)
    _archive_hashes: dict[Path, str] = field(default_factory=dict)

    @property
    def is_out_of_time(self) -> bool:
        return self.deadline_s is not None and time.monotonic() > self.deadline_s

    def build(
        self,
        plan: Plan,
        reference: str,
        *,
        tags: Sequence[str] = (),
        wait: bool = True,
        reuse_key: str | None = None,
        reuse: bool = False,
    ) -> Json:
        """With `reuse`, a build of the same key is taken over, ready or not. Earlier stages are always waited for."""
        if isinstance(plan.base, Services) and self.memory_mib is None:
            memory_mib = min(MEMORY_PER_SERVICE_MIB * len(plan.base.services), MAX_DEFAULT_MEMORY_MIB)
            sized = replace(self, memory_mib=memory_mib)
            return sized.build(plan, reference, tags=tags, wait=wait, reuse_key=reuse_key, reuse=reuse)
        stages_name = reference.partition(":")[0].removesuffix(STAGES_SUFFIX) + STAGES_SUFFIX
        self._build_stages(plan, stages_name, reuse and not self.no_cache)
        size = {"cpuCount": self.cpu_count, "memoryMB": self.memory_mib, "minFreeDiskMb": self.free_disk_mib}
        reusing = {"reuseKey": reuse_key, "reuse": reuse}
        reserved = self.api.call("POST", "/v3/templates", name=reference, tags=tags, **size, **reusing)
        template_id, build_id, status = reserved["templateID"], reserved["buildID"], reserved["status"]
        # A build that waits for a registry's quota takes the login over.
        if status == "waiting" or (status == "building" and self.registry_login):
            self.api.call("POST", f"/v2/templates/{template_id}/builds/{build_id}", **self._recipe(plan, template_id))
            status = "building"
        if wait and status != "ready":
            self.follow(reference, template_id, build_id, plan)
            status = "ready"
        return {"name": reference, "templateID": template_id, "buildID": build_id, "status": status}

    def _build_stages(self, plan: Plan, name: str, reuse: bool) -> None:
        """Each is queued as soon as what it needs is ready, so they are built side by side. Their logs come in turn."""
        waiting = [stage for stage in plans.stages_of(plan) if stage not in self._stages]
        queued: dict[Plan, Json] = {}
        while waiting or queued:
            for stage in [each for each in waiting if all(needed in self._stages for needed in each.needs())]:
                waiting.remove(stage)
                # Only a build that has its tag is reused, so each stage gets a tag of its own.
                key = plans.digest_of(stage) if reuse else None
                reference = f"{name}:{key[:16]}" if key else name
                queued[stage] = self.build(stage, reference, wait=False, reuse_key=key, reuse=reuse)
            built = queued.pop(stage := next(iter(queued)))
            if not self.quiet and isinstance(plan.base, Services):
                for service in (each for each in plan.base.services if each.image is stage):
                    note(f"The image of {service.name}:")
            if built["status"] != "ready":
                self.follow(name, built["templateID"], built["buildID"], stage)
            self._stages[stage] = f"{built['templateID']}:{built['buildID']}"

    def key_of_pull(self, plan: Plan) -> str:
        """A digest of all that decides the result of a plan that copies no files, short of a tag that has moved."""
        base = self._hash(plan.base) if isinstance(plan.base, Path) else plan.base
        steps = [(step.type, step.args) for step in plan.steps]
        inputs = [base, steps, plan.start_command, plan.ready_command, self.cpu_count, self.memory_mib]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()

    def patiently(self, call: Callable[[], Result]) -> Result:
        """Outlasts a restart of the server. The call must be safe to repeat."""
        give_up_s = None
        while True:
            try:
                return call()
            except (Unreachable, Refused) as error:
                give_up_s = give_up_s or time.monotonic() + self.patience_s
                is_final = isinstance(error, Refused) and error.status not in (429, 502, 503, 504)
                if is_final or time.monotonic() > give_up_s or self.is_out_of_time:
                    raise
            time.sleep(RETRY_S)

    def follow(self, name: str, template_id: str, build_id: str, plan: Plan | None = None) -> None:
        """Returns once the build is ready."""
        path, offset = f"/templates/{segment(template_id)}/builds/{build_id}/status", 0
        last_queued_s = time.monotonic()
        with progress.bar(f"Building {name}", hidden=self.quiet) as bar:
            while True:
                status = self.patiently(partial(self.api.get, path, logsOffset=offset, limit=0 if self.quiet else None))
                offset += len(status["logEntries"])
                for entry in status["logEntries"]:
                    if entry["level"] != "error":
                        _show(entry, plan, bar)
                if status["logEntries"]:
                    continue
                if status["status"] == "ready":
                    return
                if status["status"] == "error":
                    reason = status["reason"]
                    message = self._failure(name, reason, plan)
                    raise BuildFailed(message, by_platform=reason["byPlatform"], cancelled=reason["cancelled"])
                if "queued" in status:
                    last_queued_s = time.monotonic()
                if self.is_out_of_time or time.monotonic() - last_queued_s > (self.running_limit_s or math.inf):
                    raise CommandError(f"{name} is still building. `aenv template watch {name}` follows it.")
                time.sleep(POLL_S * (4 if self.quiet else 1))

    def _recipe(self, plan: Plan, template_id: str) -> Json:
        recipe: Json = {"force": self.no_cache, "startCmd": plan.start_command, "readyCmd": plan.ready_command}
        if isinstance(plan.base, Plan):
            recipe["fromTemplate"] = self._stages[plan.base]
        elif isinstance(plan.base, str):
            recipe |= {"fromImage": plan.base, "fromImageRegistry": self.registry_login}
        elif isinstance(plan.base, Files):
            recipe["fromFiles"] = self._upload(plan.base.upload, template_id)
        elif isinstance(plan.base, Services):
            recipe["fromServices"] = self._services(plan.base, plan.file, template_id)
        else:
            recipe["fromArchive"] = self._upload(plan.base, template_id)
        recipe["dockerDefaults"] = not isinstance(plan.base, Plan)
        recipe["entrypointArgs"] = plan.entrypoint_args
        recipe["background"] = self.background
        recipe["steps"] = [
            {
                "type": step.type,
                "args": step.args,
                "filesHash": None if step.upload is None else self._upload(step.upload, template_id),
                "fromTemplate": step.copy_from and self._stages[step.copy_from],
            }
            for step in plan.steps
        ]
        return recipe

    def _services(self, stack: Services, file: Path | None, template_id: str) -> Json:
        services = [
            {"name": each.name, "line": each.line, "template": self._stages[each.image]} | each.settings
            for each in stack.services
        ]
        bound = {} if stack.bound is None else {"filesHash": self._upload(stack.bound, template_id)}
        return {"file": file and file.name, "main": stack.main, "services": services} | bound

    def _upload(self, upload: Upload, template_id: str) -> str:
        files_hash = self._hash(upload)
        link = self.api.get(f"/templates/{template_id}/files/{files_hash}")
        if link["present"]:
            return files_hash
        with ExitStack() as stack:
            file: BinaryIO
            if isinstance(upload, Path):
                file = stack.enter_context(upload.open("rb"))
            else:
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(archives.pack(upload))
            size_bytes = file.seek(0, 2)
            file.seek(0)
            bar = stack.enter_context(progress.bar("Uploading", size_bytes, in_bytes=True, hidden=self.quiet))
            pieces = bar.counting(iter(partial(file.read, archives.PIECE_BYTES), b""))
            # The server keeps whatever arrives under this hash, so the files must still be those that were hashed.
            if not isinstance(upload, Path) and self._hash(upload) != files_hash:
                raise CommandError("The files to copy changed while they were being read. Try again.")
            with reaching(self.api.connection.url):
                response = self.api.http.put(link["url"], content=pieces, headers={"Content-Length": str(size_bytes)})
        if not response.is_success:
            raise refusal(response.status_code, response.content)
        return files_hash

    def _hash(self, upload: Upload) -> str:
        if not isinstance(upload, Path):
            return plans.hash_of(upload)
        if upload not in self._archive_hashes:
            self._archive_hashes[upload] = plans.hash_of(upload)
        return self._archive_hashes[upload]

    def _failure(self, name: str, reason: Json, plan: Plan | None) -> str:
        message, step = reason["message"], reason["step"]
        if reason["cancelled"]:
            return f"The build of {name} was cancelled."
        if plan and isinstance(plan.base, Services):
            # The rest is the failed service's output, which is nowhere in the build's log.
            if self.quiet:
                return f"The build of {name} failed: {message}"
            for text in message.split("\n")[1:]:
                note(text)
        if plan is None or plan.file is None or isinstance(plan.base, Services):
            return f"The build of {name} failed: {_first_line(message)}."
        if step == "finalize":
            remedy = " CMD and ENTRYPOINT run in the build: --start-cmd '' skips them." if plan.start_command else ""
            return f"The build of {name} failed: {_first_line(message)}.{remedy}"
        line = plan.steps[int(step) - 1].line if step.isdecimal() else plan.line
        return f"{plan.file}, line {line}: {_first_line(FAILED_COMMAND.sub('RUN failed: ', message))}."


def why_queued(state: Json) -> str | None:
    """Why a build waits, if that is for more than its turn."""
    queued = state.get("queued", {})
    if "until" not in queued:
        return None
    return f"Waiting until {queued['until'][:16].replace('T', ' ')} UTC. {queued['message']}"


def _first_line(message: str) -> str:
    """The rest of a failure's message repeats the end of the log."""
    return message.partition("\n")[0].rstrip(".:")


def _show(entry: Json, plan: Plan | None, bar: progress.Bar) -> None:
    message, title = entry["message"], STEP_TITLE.match(entry["message"])
    if title and title[2] == entry["step"]:
        bar.move_to(int(title[2]) - 1, int(title[3]) + 1)
        if plan is not None:
            message = title[0] + plan.steps[int(title[2]) - 1].title
    for line in message.split("\n"):
        note(line)
