"""The fields that several of the template routes' forms have."""

import re
from typing import Any

from rest_framework import serializers

from aenv_common.api.forms import Text

HASH = re.compile(r"[A-Za-z0-9_-]{1,128}")
MAX_COMMAND_BYTES = 120 * 1024


def check_hash(text: str) -> None:
    if not HASH.fullmatch(text):
        raise serializers.ValidationError("Use up to 128 letters, digits, dashes and underscores.")


def _check_command(text: str) -> None:
    if len(text.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise serializers.ValidationError(f"The limit is {MAX_COMMAND_BYTES >> 10} KiB. COPY a script and run that.")


def command(**kwargs: Any) -> Text:
    return Text(allow_blank=True, validators=[_check_command], **kwargs)
