"""Files on the log: chunks in `files`, and a `File` on the board that says where they are."""

import asyncio
import io
import os
import secrets
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import IO, Literal

from tokentape.schemas.files import CHUNK_BYTES, File
from tokentape.streams.clock import now_ms
from tokentape.streams.jobs.board import FILES, Board, send_all
from tokentape.streams.log.base import Log, Topic

WRITE_MS = 3_600_000
"""A file that is still unfinished after this long was left by a crash."""


class FileGone(Exception):
    """The file was deleted, or it expired."""


async def store(
    board: Board,
    source: IO[bytes],
    *,
    tenant: str,
    filename: str,
    purpose: Literal["batch", "batch_output", "plan"],
    kept_ms: int,
    batch: str | None = None,
) -> File:
    now = now_ms()
    file = File(
        id=f"file-{secrets.token_hex(12)}",
        tenant=tenant,
        filename=filename,
        purpose=purpose,
        size=source.seek(0, os.SEEK_END),
        created_at=now,
        expires_at=now + WRITE_MS,
        batch=batch,
    )
    # Announced first, so that the chunks are deleted if this process dies half way.
    await board.write([file])
    source.seek(0)
    offsets = [
        await board.log.append(FILES, 0, source.read(CHUNK_BYTES), key) for key in file.chunk_keys
    ]
    file = file.model_copy(update={"offsets": offsets, "expires_at": now + kept_ms})
    await board.write([file])
    return file


def is_readable(file: File) -> bool:
    return file.offsets is not None and now_ms() < file.expires_at


async def withdraw(board: Board, file: File) -> None:
    """Stop serving the file now. The janitor removes it."""
    await board.write([file.model_copy(update={"offsets": None, "expires_at": 0})])


async def remove(board: Board, file: File) -> None:
    await send_all(board.log, FILES, [(key, None) for key in file.chunk_keys])
    await board.write(drop=[file])


async def read_at(log: Log, topic: Topic, offsets: Iterable[int]) -> AsyncGenerator[bytes, None]:
    for offset in offsets:
        found = [entry async for batch in log.read(topic, 0, offset, offset + 1) for entry in batch]
        if not found or found[0].value is None:
            raise FileGone
        yield found[0].value


def read_chunks(board: Board, file_id: str) -> AsyncGenerator[bytes, None]:
    file = board.files.get(file_id)
    if file is None or file.offsets is None:
        raise FileGone
    return read_at(board.log, FILES, file.offsets)


async def read_lines(board: Board, file_id: str) -> AsyncGenerator[bytes, None]:
    """The lines of a file that we wrote ourselves, so that each ends in a newline."""
    rest = b""
    async with aclosing(read_chunks(board, file_id)) as chunks:
        async for chunk in chunks:
            for piece in io.BytesIO(chunk):
                rest += piece
                if rest.endswith(b"\n"):
                    yield rest
                    rest = b""
            await asyncio.sleep(0)  # The embedded log reads without giving others a turn.
