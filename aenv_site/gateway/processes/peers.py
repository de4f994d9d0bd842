"""Lets a gateway put a question to all the others of its launcher, each of which has a unix socket in one folder."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from django.conf import settings

from aenv_common.api.errors import ApiError
from aenv_site.gateway.backoff import GIVE_UP_AFTER_S

_SUFFIX = ".peer"


class Peers:
    """A question is one line, and so is an answer."""

    def __init__(self, folder: Path, answer: Callable[[str], str]) -> None:
        self._answer = answer
        self._own = folder / f"{secrets.token_hex(4)}{_SUFFIX}"

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        # Under its real name it must listen already, or it would be taken for a dead gateway's.
        unfinished = self._own.with_suffix(".new")
        with closing(await asyncio.start_unix_server(self._serve, unfinished, backlog=4096)):
            unfinished.rename(self._own)
            try:
                yield
            finally:
                self._own.unlink(missing_ok=True)

    async def ask(self, question: str) -> list[str]:
        """One that has died says nothing. One that lives may know something, and so there is no going on without it."""
        others = [path for path in self._own.parent.glob(f"*{_SUFFIX}") if path != self._own]
        try:
            async with asyncio.timeout(GIVE_UP_AFTER_S * settings.AENV_TIMEOUT_SCALE):
                return await asyncio.gather(*(_ask_one(path, question) for path in others))
        except OSError:
            message = "One of the server's gateways does not answer. Try again shortly."
            raise ApiError(503, message, headers={"Retry-After": "1"}) from None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            question = await reader.readline()
            writer.write(f"{self._answer(question.decode().strip())}\n".encode())


async def _ask_one(path: Path, question: str) -> str:
    try:
        reader, writer = await asyncio.open_unix_connection(path)
    except (FileNotFoundError, ConnectionError) as error:
        if isinstance(error, ConnectionRefusedError):
            path.unlink(missing_ok=True)
        return ""
    with closing(writer), suppress(ConnectionError):
        writer.write(f"{question}\n".encode())
        return (await reader.readline()).decode().strip()
    return ""
