"""`aenv doctor`."""

from aenv_site.provision.doctor import checks


def doctor() -> None:
    for check in checks():
        print(f"{'ok ' if check.ok else 'NO '} {check.name}: {check.detail}")
        if not check.ok:
            print(f"    {check.remedy}")
