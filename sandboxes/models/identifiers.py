import base64
import secrets


def new_id() -> str:
    """Lower-case letters and digits only, because IDs appear in host names."""
    return base64.b32encode(secrets.token_bytes(13)).decode().lower()[:20]


def new_token() -> str:
    return secrets.token_hex(32)
