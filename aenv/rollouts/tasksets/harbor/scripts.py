"""Runs a Harbor task's own scripts in a sandbox: its set-up, its solution and its verifier."""

import asyncio
import json
import math
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from aenv.client.tools import BASH, BUSYBOX
from aenv.rollouts.commands import REFUSALS
from aenv.rollouts.episodes import Episode
from aenv.rollouts.failures import SetupError, require_ok
from aenv.rollouts.grading import explain
from aenv.rollouts.steps import CANNOT_RUN, Step
from aenv.rollouts.tasksets.harbor.config import HealthCheck, Phase
from aenv.transfer import archives

ARCHIVE = "/aenv-upload.tar"
LOGS = "/logs/agent /logs/artifacts /logs/verifier"
MAX_REWARD_BYTES = 4096
NO_REWARD = "The verifier wrote no reward file in /logs/verifier."
# Whatever the agent left in these places goes: a reward, a conftest.py, a link. A stack's volume can only be emptied.
CLEAR = f"""set -e; [ -d /logs ] && [ ! -L /logs ] || {BUSYBOX} rm -f /logs
for path in /logs/verifier /tests {ARCHIVE}; do
    {BUSYBOX} rm -rf $path || {{ [ ! -L $path ]; left=$({BUSYBOX} ls -A $path); [ -z "$left" ]; }}
done
{BUSYBOX} mkdir -p /logs/verifier; {BUSYBOX} chmod 777 /logs/verifier"""
# The script's output goes to stdout. So stderr holds only this report, a line for each reward file.
VERIFY = f"""/tests/test.sh 2>&1; status=$?; found=
for name in reward.txt reward.json; do
    [ -f /logs/verifier/$name ] || continue
    found=1; echo "$name: $({BUSYBOX} head -c {MAX_REWARD_BYTES} /logs/verifier/$name | {BUSYBOX} tr '\\r\\n' '  ')" >&2
done
[ -n "$found" ] || echo '{NO_REWARD}' >&2
exit $status"""


@dataclass(frozen=True)
class SetUp:
    health_check: HealthCheck | None
    workdir: str | None
    # For the working directory, when the task has an image and no Dockerfile to copy them.
    files: Sequence[archives.Member] = field(repr=False)

    async def __call__(self, episode: Episode) -> None:
        made = f"{BUSYBOX} mkdir -p {LOGS} {shlex.quote(self.workdir or '/')} && {BUSYBOX} chmod 777 {LOGS}"
        require_ok(await episode.run(made, user="root", cwd="/", shell=BASH), "Could not make /logs in the sandbox")
        if self.files:
            folder = self.workdir or (await episode.run("pwd", shell=BASH)).stdout.removesuffix("\n")
            require_ok(await _upload(episode, self.files, folder), "Could not copy environment/ to the sandbox")
        if self.health_check:
            await _wait_until_healthy(episode, self.health_check)


@dataclass(frozen=True)
class Solution:
    agent: Phase = field(repr=False)
    files: Sequence[archives.Member] = field(repr=False)

    async def __call__(self, episode: Episode) -> None:
        require_ok(await _upload(episode, self.files, "/solution"), "Could not copy solution/ to the sandbox")
        env = {"DEBIAN_FRONTEND": "noninteractive", **self.agent.env}
        await episode.run("/solution/solve.sh", timeout_s=self.agent.timeout_s, env=env, shell=BASH)


@dataclass(frozen=True)
class Verifier:
    """A grader. If the script times out or leaves no reward, that is a 0, since the agent can bring either about."""

    verifier: Phase = field(repr=False)
    files: Sequence[archives.Member] = field(repr=False)

    async def __call__(self, fork: Episode) -> float:
        if not (await fork.run(CLEAR, user="root", cwd="/", shell=BASH)).ok:
            explain(fork, "What the agent left in /tests or /logs could not be removed, which scores 0.")
            return 0
        if not (await _upload(fork, self.files, "/tests")).ok:
            explain(fork, "The tests could not be copied into the agent's files, which scores 0.")
            return 0
        # The verifier does not run as the agent's user, but as the image's, unless it names another.
        fork.defaults = fork.defaults.for_user(None)
        timeout_s, env = self.verifier.timeout_s, self.verifier.env
        step = await fork.run(VERIFY, timeout_s=timeout_s, user=self.verifier.user, env=env, shell=BASH)
        if step.timed_out:
            explain(fork, f"The verifier {step.ending}, which scores 0.")
            return 0
        explain(fork, f"The verifier {step.ending}.", *_notes_on(step.stderr))
        return reward_in(step.stderr)


def reward_in(report: str) -> float:
    """Of two rewards the lower counts: a script writes one file, and the code that it tests could write the other."""
    return min((_reward(name, content) or 0 for name, content in _reward_files(report)), default=0)


def _notes_on(report: str) -> list[str]:
    notes = []
    for name, content in _reward_files(report):
        remark = ", which is no reward and scores 0" if _reward(name, content) is None else ""
        notes.append(f"It wrote {content.strip()!r} to {name}{remark}.")
    if len(notes) > 1:
        notes.append("The lower reward counts.")
    return notes or ["It wrote no reward file in /logs/verifier, which scores 0."]


def _reward_files(report: str) -> list[tuple[str, str]]:
    lines = (line.partition(": ") for line in report.split("\n"))
    return [(name, content) for name, _, content in lines if name in ("reward.txt", "reward.json")]


def _reward(name: str, content: str) -> float | None:
    try:
        value = float(content) if name == "reward.txt" else json.loads(content)
        if isinstance(value, dict):
            (value,) = [value["reward"]] if "reward" in value else value.values()
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
    except (ValueError, OverflowError, RecursionError):
        return None


async def _upload(episode: Episode, files: Sequence[archives.Member], folder: str) -> Step:
    """Sends the files as a tar, which keeps their modes."""
    tar = await asyncio.to_thread(lambda: b"".join(archives.pack(files)))
    try:
        await episode.write({ARCHIVE: tar}, user="root")
    except REFUSALS as error:
        # An agent that leaves no room for the tests must not be spared a score.
        episode.transcript.append(Step(f"write {ARCHIVE}", CANNOT_RUN, "", str(error), 0))
        return episode.transcript[-1]
    quoted = shlex.quote(folder)
    command = f"{BUSYBOX} mkdir -p {quoted} && {BUSYBOX} tar -xf {ARCHIVE} -C {quoted} && {BUSYBOX} rm {ARCHIVE}"
    return await episode.run(command, user="root", cwd="/", shell=BASH, timeout_s=600)


async def _wait_until_healthy(episode: Episode, check: HealthCheck) -> None:
    grace_ends_s, failures = time.monotonic() + check.start_period_s, 0
    while True:
        in_grace = time.monotonic() < grace_ends_s
        if (step := await episode.run(check.command, timeout_s=check.timeout_s, shell=BASH)).ok:
            return
        failures += not in_grace
        if failures >= check.retries:
            raise SetupError(f"The health check failed {failures} times:\n{step.text[-2000:]}")
        await asyncio.sleep(check.start_interval_s if in_grace else check.interval_s)
