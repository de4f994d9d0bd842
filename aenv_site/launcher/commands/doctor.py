"""`aenv doctor`."""

from pathlib import Path

from aenv.errors import CommandError
from aenv_site.launcher import preflight
from aenv_site.provision import host
from aenv_site.provision.advice import advice
from aenv_site.provision.doctor import checks


def doctor(data_dir: Path, runtime: str) -> None:
    if problem := host.architecture_problem():
        raise CommandError(f"{problem} Run the server on another machine. The CLI and the SDKs work here.")
    chosen = preflight.choose_runtime(runtime, False, print)
    found = checks(chosen, data_dir.resolve() / "node")
    failed = [check.name for check in found if check.required and not check.ok]
    if not failed:
        found += advice(chosen)
    for check in found:
        verdict = "ok" if check.ok else "FAIL" if check.required else "note"
        print(f"{verdict:<5}{check.name}: {check.detail}")
        if not check.ok:
            print(f"{'':<5}{check.remedy}")
    if failed:
        raise CommandError(f"`aenv up` cannot run here until these are mended: {', '.join(failed)}.")
    print("\n`aenv up` can run here.")
