"""The grader for tasks about a repository."""

import asyncio
import base64
import posixpath
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from aenv.client.tools import BASH, BUSYBOX
from aenv.rollouts.episodes import Episode
from aenv.rollouts.grading import GradingCopy, Verdict
from aenv.rollouts.patches import changes, guest_tool
from aenv.rollouts.patches.reports import Outcome, Results
from aenv.rollouts.patches.rules import Rules
from aenv.rollouts.patches.tool_calls import SCRATCH_DIR, call
from aenv.rollouts.steps import Step, shortened

MAX_REPORT_BYTES = 32 << 20
MAX_NAMED = 20
# Runs its first argument. Reports go through a pipe, so that a second run of pytest adds to the first one's.
_WITH_REPORTS = f"""
{BUSYBOX} cat "$0/pipe" > "$0/report" & exec 9> "$0/pipe"
PYTEST_ADDOPTS="$PYTEST_ADDOPTS --junitxml=$0/pipe" {" ".join(BASH)} "$1" 9>&-
status=$?; exec 9>&-; wait; exit $status
"""
_WITH_ONE_STREAM = f'exec {" ".join(BASH)} "$1" 2>&1'


@dataclass(frozen=True)
class PatchTests:
    """Applies the agent's changes to `repo` in a clean fork of the set-up, writes `files`, and runs `command` there.

    The reward is 1 if each test of `must_pass` is reported as passed, and 0 otherwise.
    """

    command: str
    _: KW_ONLY
    repo: str
    # pytest's IDs, or JUnit's `classname.name`. With `parse`, whatever it calls them.
    must_pass: Sequence[str]
    # The tests of `must_pass` for which pytest's XFAIL also counts.
    may_xfail: Collection[str] = ()
    # A relative path starts at `repo`, as do all those below.
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    # Paths or globs whose changes are applied, or are not, whatever the rules say.
    keep: Sequence[str] = ()
    leave_out: Sequence[str] = ()
    # Globs of the JUnit files that the command writes. pytest's report, and files that the command names, need none.
    report: str | Sequence[str] = ()
    # In place of JUnit: takes the command's whole output, and says of each test whether it passed.
    parse: Callable[[str], Mapping[str, bool]] | None = None
    timeout_s: float = 600

    def __post_init__(self) -> None:
        for name in ("must_pass", "may_xfail", "keep", "leave_out"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"PatchTests takes a list as {name}, not a string. Put it in brackets.")
        if not self.must_pass:
            raise ValueError("PatchTests needs at least one test in must_pass, or any patch would score 1.")
        if not posixpath.isabs(self.repo):
            raise ValueError(f"PatchTests needs an absolute path as repo, not {self.repo!r}.")
        if self.parse and (self.report or self.may_xfail):
            raise ValueError("With parse, PatchTests reads no JUnit report. Leave out report and may_xfail.")

    async def __call__(self, copy: GradingCopy) -> float:
        if not isinstance(copy, GradingCopy):
            raise TypeError("PatchTests needs the set-up too. Use `await grade(run, task, episode)`.")
        report_dir = f"{SCRATCH_DIR}/report-{secrets.token_hex(8)}"
        async with copy.clean_fork() as clean:
            await self._apply(clean, await changes.take(clean, copy, self.repo, self.keep), report_dir, copy.verdict)
            outcomes = await (self._test_by_output(clean) if self.parse else self._test_by_reports(clean, report_dir))
        step = copy.transcript[-1]
        findings = [
            *_naming("Changes that were not applied", copy.verdict.left_out),
            *_naming("Tests that did not pass", [name for name, passed in outcomes.items() if passed is False]),
            *_naming("Tests that were not reported", [name for name, passed in outcomes.items() if passed is None]),
        ]
        copy.transcript[-1] = replace(step, stderr=step.stderr + "".join(f"\n[{each}]" for each in findings))
        copy.verdict.notes.append(self._summary(step, outcomes))
        if not copy.verdict.patch and not copy.verdict.left_out:
            copy.verdict.notes.append(f"The patch is empty: the agent changed nothing that counts in {self.repo}.")
        copy.verdict.notes += findings
        return float(all(outcomes.values()) and not step.timed_out)

    def _summary(self, step: Step, outcomes: Mapping[str, bool | None]) -> str:
        if step.timed_out:
            return f"The tests {step.ending}, which scores 0."
        if all(passed is None for passed in outcomes.values()):
            missing = "printed no result" if self.parse else "wrote no report"
            return f"The tests' command {step.ending}, and {missing} of any required test."
        return f"Required tests that passed: {sum(map(bool, outcomes.values()))} of {len(outcomes)}."

    async def _apply(self, clean: Episode, taken: changes.Changes, report_dir: str, verdict: Verdict) -> None:
        rules = self.rules_for(taken.existing)
        left_out = [path for path in taken.files if not rules.takes(path)]
        tests = {
            path: base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
            for path, data in self.files.items()
        }
        arguments = {"changes": taken.files, "left_out": left_out, "tests": tests, "report_dir": report_dir}
        applied = await call(clean, guest_tool.apply, repo=self.repo, **arguments)
        verdict.patch = applied["diff"]
        verdict.left_out = sorted([*left_out, *taken.too_large, *applied["unwritable"]])

    def rules_for(self, existing: frozenset[str]) -> Rules:
        # A doctest's ID names a source file, which the agent must be able to change.
        named = (re.match(r"([^:]+)::[Tt]est", test_id) for test_id in self.must_pass)
        paths = [*self.files, *(match[1] for match in named if match)]
        return Rules(
            existing,
            command=self.command.replace(f"{self.repo.rstrip('/')}/", ""),
            test_files=[posixpath.relpath(posixpath.join(self.repo, path), self.repo) for path in paths],
            keep=self.keep,
            leave_out=self.leave_out,
        )

    async def _test_by_output(self, clean: Episode) -> dict[str, bool | None]:
        assert self.parse
        step = await self._run(clean, _WITH_ONE_STREAM, "bash")
        results = await asyncio.to_thread(self.parse, step.stdout)
        return {name: results[name] is True if name in results else None for name in self.must_pass}

    async def _test_by_reports(self, clean: Episode, report_dir: str) -> dict[str, bool | None]:
        given = [self.report] if isinstance(self.report, str) else list(self.report)
        where = {"repo": self.repo, "patterns": given or re.findall(r"[\w./*-]+\.xml\b", self.command)}
        before = await call(clean, guest_tool.stamp, **where) if where["patterns"] else {}
        await self._run(clean, _WITH_REPORTS, report_dir)
        reports = await call(
            clean, guest_tool.collect, **where, before=before, report_dir=report_dir, max_bytes=MAX_REPORT_BYTES
        )
        results = await asyncio.to_thread(Results, _decoded(reports))
        needed = dict.fromkeys(self.may_xfail, Outcome.FAILED_AS_EXPECTED)
        found = {name: results.outcome(name) for name in self.must_pass}
        return {name: None if got is None else got >= needed.get(name, Outcome.PASSED) for name, got in found.items()}

    async def _run(self, clean: Episode, wrapper: str, name: str) -> Step:
        """The transcript keeps the ends of the output, and the caller gets it whole."""
        shell = (*BASH, wrapper, name)
        step = await clean.run(
            self.command, cwd=self.repo, shell=shell, timeout_s=self.timeout_s, max_chars=MAX_REPORT_BYTES, record=False
        )
        clean.transcript.append(replace(step, stdout=shortened(step.stdout), stderr=shortened(step.stderr)))
        return step


def _decoded(reports: object) -> list[bytes]:
    """The code under test has run by now, so the sandbox may say anything."""
    try:
        return [base64.b64decode(report) for report in reports]  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        return []


def _naming(title: str, names: Sequence[str]) -> list[str]:
    more = f", and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    # A file's name may hold bytes that no log can encode.
    listed = ", ".join(names[:MAX_NAMED]).encode(errors="replace").decode()
    return [f"{title}: {listed}{more}"] if names else []
