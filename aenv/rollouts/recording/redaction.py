"""Keeps the values of secret variables out of records, which the whole team can read."""

import re
import threading
from collections.abc import Mapping

# As Harbor chooses the variables to remove from a trial's files, but for Git's `GIT_AUTHOR_NAME` and its like.
SECRET_NAME = re.compile(r"KEY|SECRET|TOKEN(?!S)|PASSWORD|CREDENTIAL|AUTH(?!OR_)", re.IGNORECASE)
# A shorter value is a flag, such as `true`, and also stands for other things in a transcript.
MIN_SECRET_CHARS = 8
# Bounds the work on each record, in a process that gives every task secrets of its own.
MAX_SECRETS = 1000
MARK = "[REDACTED]"

# The one that was used longest ago comes first.
_secrets: dict[str, None] = {}
_lock = threading.Lock()


def learn(env: Mapping[str, str]) -> None:
    for name, value in env.items():
        if isinstance(value, str) and len(value) >= MIN_SECRET_CHARS and SECRET_NAME.search(name):
            with _lock:
                _secrets.pop(value, None)
                _secrets[value] = None
                if len(_secrets) > MAX_SECRETS:
                    del _secrets[next(iter(_secrets))]


def redacted(text: str) -> str:
    with _lock:
        found = [secret for secret in _secrets if secret in text]
    # The longest first, since one may hold another.
    for secret in sorted(found, key=len, reverse=True):
        text = text.replace(secret, MARK)
    return text
