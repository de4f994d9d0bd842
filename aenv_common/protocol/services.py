"""What the control plane and a host agent say to each other about the services of a Compose stack.

| Control plane to node                                    | Answer                |
|----------------------------------------------------------|-----------------------|
| `GET /sandboxes/{id}/services`                           | `list[ServiceStatus]` |
| `GET /sandboxes/{id}/services/{name}/logs`               | `ServiceLog`          |
| `POST /sandboxes/{id}/services/{name}/stop`, `/restart`  | `ServiceStatus`       |
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# On a request to envd: the service that it is for.
SERVICE_HEADER = "X-Aenv-Service"
NAME_PATTERN = "[A-Za-z0-9_.-]{1,63}"


class ServiceStatus(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=rf"^{NAME_PATTERN}\Z")]
    main: bool
    state: Literal["created", "running", "restarting", "exited"]
    # None unless it runs and has a health check.
    health: Literal["starting", "healthy", "unhealthy"] | None
    restarts: int
    exit_code: int | None


class ServiceLog(Struct, frozen=True):
    text: str
