"""Files that the operator supplies in place of the ones that aenv would fetch."""

import os
from pathlib import Path

from aenv_site.provision import ProvisionError


def named_file(setting: str, *, executable: bool = False) -> Path | None:
    if not (value := os.environ.get(setting)):
        return None
    path = Path(value).resolve()
    if not path.is_file():
        raise ProvisionError(f"{setting} names {value!r}, which is not a file. Correct it or unset it.")
    if executable and not os.access(path, os.X_OK):
        raise ProvisionError(f"{setting} names {value!r}, which is not executable. Run `chmod +x` on it.")
    return path
