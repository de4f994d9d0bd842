"""The embedded Celery broker: kombu's folder of messages, private to one installation."""

import time
import uuid
from pathlib import Path
from typing import Any

from kombu.transport import filesystem
from kombu.utils.json import dumps


class Channel(filesystem.Channel):
    def __init__(self, connection: Any, **kwargs: Any) -> None:
        options = connection.client.transport_options
        folder = Path(options["folder"])
        for name in ("queued", "drafts", "control"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        self.drafts = folder / "drafts"
        options["data_folder_in"] = options["data_folder_out"] = str(folder / "queued")
        options["control_folder"] = str(folder / "control")
        super().__init__(connection, **kwargs)

    def _put(self, queue: str, payload: dict[str, Any], **kwargs: Any) -> None:  # type: ignore[override]
        # kombu writes in place, where a worker can pick the file up while it is still empty.
        draft = self.drafts / f"{time.time_ns()}_{uuid.uuid4()}.{queue}.msg"
        try:
            draft.write_text(dumps(payload))
            draft.rename(Path(self.data_folder_out, draft.name))
        finally:
            draft.unlink(missing_ok=True)


class Transport(filesystem.Transport):
    Channel = Channel
