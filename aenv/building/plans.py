"""The description of a build that is sent to the server."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from aenv.transfer import archives

# Files to pack, or an archive to send as it is.
Upload = list[archives.Member] | Path


@dataclass(frozen=True)
class Step:
    type: str
    args: list[str]
    # The step's line in the Dockerfile, and its title in the log.
    line: int
    title: str
    upload: Upload | None = None
    copy_from: "Plan | None" = None


@dataclass(frozen=True)
class Files:
    """Files that are the whole image. Nothing is added to them and they are never booted, so they suit a mount."""

    upload: Upload


@dataclass(eq=False)
class Plan:
    # An image's reference, an image as an archive, a stage to build first, or plain files.
    base: "str | Upload | Plan | Files"
    line: int = 0
    steps: list[Step] = field(default_factory=list)
    start_command: str | None = None
    ready_command: str | None = None
    # The part of the start command that a Dockerfile's ENTRYPOINT gave.
    entrypoint: list[str] = field(default_factory=list)

    def needs(self) -> list["Plan"]:
        return [each for each in (self.base, *(step.copy_from for step in self.steps)) if isinstance(each, Plan)]


def empty_image() -> Upload:
    """What `FROM scratch` starts from."""
    manifest = json.dumps([{"Config": "config.json", "Layers": []}]).encode()
    return [archives.inline_file("manifest.json", manifest), archives.inline_file("config.json", b"{}")]
