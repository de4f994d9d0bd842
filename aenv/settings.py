"""The environment variables that the CLI and the rollout library read.

The server's commands, such as `aenv up`, also take each flag's default from the variable that its `--help` names.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    api_url: str
    api_key: str = field(repr=False)
    sandbox_url: str
    credentials_path: Path
    task_checks_dir: Path
    terminal_type: str
    show_tracebacks: bool
    record: str
    # All of them, for a Compose file to refer to.
    variables: Mapping[str, str] = field(repr=False)


def read() -> Settings:
    """Reads them anew at each call, since a program that uses the library may set them after importing it."""
    get = os.environ.get
    return Settings(
        api_url=get("E2B_API_URL", ""),
        api_key=get("E2B_API_KEY", ""),
        sandbox_url=get("E2B_SANDBOX_URL", ""),
        credentials_path=Path(get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "aenv/credentials.json"),
        task_checks_dir=Path(get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "aenv/task-checks"),
        terminal_type=get("TERM") or "xterm-256color",
        show_tracebacks=bool(get("AENV_TRACEBACK")),
        record=get("AENV_RECORD", ""),
        variables=os.environ,
    )
