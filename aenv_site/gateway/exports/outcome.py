"""What the process that makes an archive tells the gateway."""

from msgspec import Struct


class Made(Struct, tag=True):
    left_out: int
    docker_left_out: bool


class Failed(Struct, tag=True):
    """The arguments of an `ApiError`."""

    status: int
    message: str
    error_code: str | None
    headers: dict[str, str]
