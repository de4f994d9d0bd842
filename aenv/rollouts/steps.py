"""The result of one command."""

from collections import deque
from dataclasses import dataclass

MAX_OUTPUT_CHARS = 64 << 10
# As `timeout` and shells report them.
TIMED_OUT = 124
CANNOT_RUN = 126
KILLED = 137


@dataclass(frozen=True)
class Step:
    command: str
    exit_code: int
    stdout: str
    stderr: str
    duration_s: float
    timed_out: bool = False
    # The connection broke and was made again, so some of the output may be missing.
    interrupted: bool = False
    # The service of a Compose stack that it ran in, unless that was the main one.
    service: str | None = None

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def ending(self) -> str:
        """How it ended, to follow its name in a sentence."""
        return f"timed out after {self.duration_s:.0f} s" if self.timed_out else f"exited with code {self.exit_code}"

    @property
    def text(self) -> str:
        """What to show a model."""
        ending = "[timed out]" if self.timed_out else "" if self.ok else f"[exit code {self.exit_code}]"
        return "\n".join(part.removesuffix("\n") for part in (self.stdout, self.stderr, ending) if part)


class Output:
    """Keeps both ends of an output of any length."""

    def __init__(self, max_chars: int = MAX_OUTPUT_CHARS) -> None:
        self._half = max_chars // 2
        self._head: list[str] = []
        self._tail = deque[str]()
        self._length = self._tail_length = 0

    def add(self, text: str) -> None:
        room = max(self._half - self._length, 0)
        self._length += len(text)
        if room:
            self._head.append(text[:room])
        if rest := text[room:]:
            self._tail.append(rest)
            self._tail_length += len(rest)
            while self._tail_length - len(self._tail[0]) >= self._half:
                self._tail_length -= len(self._tail.popleft())

    def __str__(self) -> str:
        cut = self._length - 2 * self._half
        gap = f"\n[{cut} characters left out]\n" if cut > 0 else ""
        return "".join(self._head) + gap + "".join(self._tail)[-self._half :]


def shortened(text: str, max_chars: int = MAX_OUTPUT_CHARS) -> str:
    """Keeps both ends. It copies only what it keeps."""
    if len(text) <= max_chars:
        return text
    half = max_chars // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[len(text) - half :]}"
