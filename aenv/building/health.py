"""The options of a health check, which a Dockerfile and a Compose file spell alike."""

import re

from aenv.client.api import Json

# Each with the server's name for it.
OPTIONS = {
    "interval": "intervalS",
    "timeout": "timeoutS",
    "retries": "retries",
    "start_period": "startPeriodS",
    "start_interval": "startIntervalS",
}
DEFAULTS: Json = {"intervalS": 30, "timeoutS": 30, "retries": 3, "startPeriodS": 0, "startIntervalS": 5}
OFF: Json = {"test": ["NONE"]}
MAX_DURATION_S = 86400
_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = rf"([0-9]{{1,12}}(?:\.[0-9]{{0,9}})?|\.[0-9]{{1,9}})({'|'.join(_UNITS_S)})"


def option(name: str, text: str) -> Json:
    """As the server takes it. As in Docker, 0 is the same as leaving it out. Raises ValueError."""
    value: float
    if name == "retries":
        if not re.fullmatch("[0-9]{1,6}", text):
            raise ValueError(f"retries takes a whole number, not {text[:100]!r}")
        value = int(text)
    else:
        if not re.fullmatch(f"0|(?:{_PART})+", text):
            raise ValueError(f"{name} takes a duration with its unit, such as 5s or 1m30s, not {text[:100]!r}")
        value = round(sum(float(count) * _UNITS_S[unit] for count, unit in re.findall(_PART, text)), 9)
        if value and not 0.001 <= value <= MAX_DURATION_S:
            raise ValueError(f"{name} must be from 1ms to {MAX_DURATION_S // 3600}h, not {text[:100]}")
    return {OPTIONS[name]: value} if value else {}
