"""Rows on the log, where a replay may write a line twice, and their choice of one for each line."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import IO, cast

import orjson

from tokentape.schemas.codec import decode, encode
from tokentape.schemas.files import Row
from tokentape.schemas.jobs import Batch, Tally
from tokentape.streams.jobs.board import RESULTS, Board, send_all
from tokentape.streams.jobs.files import read_lines
from tokentape.streams.jobs.scratch import scratch_database
from tokentape.streams.log.base import Entry, Log
from tokentape.streams.unreadable import set_aside

_ROWS_AT_ONCE = 256
_ERROR, _WARNING, _REPLY = range(3)
"""Two owners may differ on a line that was cut off. Then the row that tells most is kept."""


def row_entry(batch: str, row: Row) -> tuple[bytes, bytes]:
    # With a key of its own, a row cannot be compacted away from under a reader.
    return f"{batch}/{row['number']}/{secrets.token_hex(4)}".encode(), encode(row)


async def _entries(log: Log, batch: Batch) -> AsyncGenerator[list[Entry], None]:
    prefix = f"{batch.id}/".encode()
    _, end = await log.bounds(RESULTS, 0)
    async with aclosing(log.read(RESULTS, 0, batch.results_from, end)) as batches:
        async for entries in batches:
            yield [each for each in entries if each.value and (each.key or b"").startswith(prefix)]
            await asyncio.sleep(0)


async def delete_rows(log: Log, batch: Batch) -> None:
    async for entries in _entries(log, batch):
        await send_all(log, RESULTS, [(entry.key, None) for entry in entries])


class Collation:
    """One row for each line, kept on disk and read back in the input's order."""

    def __init__(self) -> None:
        self._rows = scratch_database(
            "CREATE TABLE rows (number INTEGER PRIMARY KEY, rank, usage, text)"
        )

    def close(self) -> None:
        self._rows.close()

    async def gather(self, board: Board, batch: Batch) -> None:
        if batch.rejects:
            async for text in read_lines(board, batch.rejects):
                self.add(cast(Row, decode(text)))
        async for entries in _entries(board.log, batch):
            for entry in entries:
                with set_aside(RESULTS, entry):
                    self.add(cast(Row, decode(entry.value)))

    def __len__(self) -> int:
        [(count,)] = self._rows.execute("SELECT count(*) FROM rows")
        return int(count)

    def __contains__(self, number: int) -> bool:
        return bool(self._rows.execute("SELECT 1 FROM rows WHERE number = ?", (number,)).fetchall())

    def add(self, row: Row) -> None:
        error = row["result"]["error"]
        rank = _REPLY if error is None else _WARNING if error["side_effects"] else _ERROR
        self._rows.execute(
            "REPLACE INTO rows SELECT :number, :rank, :usage, :text WHERE NOT EXISTS "
            "(SELECT 1 FROM rows WHERE number = :number AND rank >= :rank)",
            {
                "number": row["number"],
                "rank": rank,
                "usage": orjson.dumps(row["usage"]),
                "text": orjson.dumps(row["result"], option=orjson.OPT_APPEND_NEWLINE),
            },
        )

    async def texts(self) -> AsyncGenerator[bytes, None]:
        async for _, _, text in self._in_order():
            yield text

    async def write(self, output: IO[bytes], errors: IO[bytes]) -> Tally:
        is_reply, used = Counter[bool](), Counter[str]()
        async for rank, usage, text in self._in_order():
            is_reply[rank == _REPLY] += 1
            used.update(orjson.loads(usage))
            (output if rank == _REPLY else errors).write(text)
        return Tally(completed=is_reply[True], failed=is_reply[False], usage=used)

    async def _in_order(self) -> AsyncGenerator[tuple[int, bytes, bytes], None]:
        rows = self._rows.execute("SELECT rank, usage, text FROM rows ORDER BY number")
        for count, row in enumerate(rows):
            yield row
            if count % _ROWS_AT_ONCE == 0:
                await asyncio.sleep(0)
