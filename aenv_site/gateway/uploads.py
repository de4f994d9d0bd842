"""The gateway's route for build contexts and image archives, which are too large to pass through Django."""

import asyncio
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO

from aiohttp import web
from django.conf import settings

from aenv_common.api.errors import ApiError, Forbidden
from aenv_common.protocol.messages import Stack
from aenv_common.store.errors import StorageError
from aenv_common.store.publish import publish_file
from aenv_common.store.space import require_free_space
from aenv_site.gateway.guards.revocation import only_while
from aenv_site.gateway.lookups import Lookups
from templates_app import cache
from templates_app.builder import workshop

IDLE_TIMEOUT_S = 60
PIECE_BYTES = 1 << 20
WRITING_THREADS = 8
STORING_THREADS = 4


class Uploads:
    """It has threads of its own, since guests wait for the store's reads in the event loop's default ones."""

    def __init__(self, lookups: Lookups) -> None:
        self._lookups = lookups
        self._writing = ThreadPoolExecutor(WRITING_THREADS, "upload")
        # Storing takes minutes, and must not stall the uploads that are still arriving.
        self._storing = ThreadPoolExecutor(STORING_THREADS, "publish")

    def routes(self) -> list[web.RouteDef]:
        return [web.put("/uploads/{token}", self._receive)]

    async def _receive(self, request: web.Request) -> web.Response:
        upload, key_id = await self._lookups.run(partial(cache.access_upload, request.match_info["token"]))

        async def is_allowed() -> bool:
            return await self._lookups.ask_keyring(str(upload.team_id), lambda keys: key_id in keys.digests)

        if not await is_allowed():
            raise Forbidden("The API key that asked for this upload link has been revoked. Ask for a new link.")
        try:
            # The file has no name, so that no crash can leave it behind.
            with only_while(request, is_allowed), tempfile.TemporaryFile(dir=workshop.scratch_folder()) as file:
                await self._copy_body(request, file)
                content = await self._store(file)
        except TimeoutError:
            raise ApiError(408, f"The upload stalled for {IDLE_TIMEOUT_S} s. Send it again.") from None
        except ConnectionError:
            raise
        except (OSError, StorageError) as error:
            raise ApiError(507, f"The upload could not be stored: {error}") from error
        await self._lookups.run(partial(cache.complete_upload, upload, content))
        return web.Response()

    async def _copy_body(self, request: web.Request, file: IO[bytes]) -> None:
        limit_mib = settings.AENV_IMAGE_LIMIT_MIB
        too_large = ApiError(413, f"An upload may have {limit_mib} MiB. The operator sets AENV_IMAGE_LIMIT_MIB.")
        if (request.content_length or 0) > limit_mib << 20:
            raise too_large
        while piece := await asyncio.wait_for(request.content.read(PIECE_BYTES), IDLE_TIMEOUT_S):
            if file.tell() + len(piece) > limit_mib << 20:
                raise too_large
            await asyncio.get_running_loop().run_in_executor(self._writing, _append, file, piece)
        file.flush()

    async def _store(self, file: IO[bytes]) -> Stack:
        # A hang-up closes `file` while the thread goes on, and the next upload may get its descriptor's number.
        descriptor = os.dup(file.fileno())
        storing = self._storing.submit(_publish, descriptor)
        storing.add_done_callback(lambda _: os.close(descriptor))
        return await asyncio.wrap_future(storing)


def _append(file: IO[bytes], piece: bytes) -> None:
    require_free_space(workshop.scratch_folder(), len(piece))
    file.write(piece)


def _publish(descriptor: int) -> Stack:
    return publish_file(workshop.object_store(), Path(f"/proc/self/fd/{descriptor}"))
