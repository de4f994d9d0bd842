"""How every aenv process writes its log: AENV_LOG_FORMAT chooses text, or one JSON object a line.

Also how a log file is kept within its limit.
"""

import json
import logging
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

LIMIT_BYTES = 16 * 2**20


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def formatter(log_format: str) -> logging.Formatter:
    text = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    return JsonLines() if log_format == "json" else text


def set_up(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter(log_format))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def rotate(path: Path) -> None:
    """Moves the end of a log that is over its limit to `NAME.1`, and empties the log.

    The file stays in place, because its writers have it as their standard error. They must have opened it to append.
    """
    with suppress(OSError):
        if path.stat().st_size <= LIMIT_BYTES:
            return
        with path.open("r+b") as log:
            log.seek(-LIMIT_BYTES, os.SEEK_END)
            end = log.read()
            # First, since on a full disk this makes the room for the copy.
            log.truncate(0)
        path.with_name(f"{path.name}.1").write_bytes(end)
