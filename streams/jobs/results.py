"""Rows on the log, where a replay may write a line twice, and their choice of one for each line."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import IO, cast

import orjson

from tokentape.schemas.codec import decode, encode
from tokentape.schemas.files import Row
from tokentape.schemas.jobs import Batch, Tally
from tokentape.streams.jobs.board import RESULTS, Board, send_all
from tokentape.streams.jobs.files import read_lines
from tokentape.streams.jobs.rows import tally_of
from tokentape.streams.log.base import Entry, Log
from tokentape.streams.unreadable import set_aside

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

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._end = 0
        self._chosen: dict[int, int] = {}
        """By line number: the row's place in the spool times four, plus its rank."""

    async def gather(self, board: Board, batch: Batch) -> None:
        if batch.rejects:
            async for text in read_lines(board, batch.rejects):
                self.add(cast(Row, decode(text)))
        async for entries in _entries(board.log, batch):
            for entry in entries:
                with set_aside(RESULTS, entry):
                    self.add(cast(Row, decode(entry.value)))

    def __len__(self) -> int:
        return len(self._chosen)

    def __contains__(self, number: int) -> bool:
        return number in self._chosen

    def add(self, row: Row) -> None:
        error = row["result"]["error"]
        rank = _REPLY if error is None else _WARNING if error["side_effects"] else _ERROR
        chosen = self._chosen.get(row["number"])
        if chosen is None or rank > chosen % 4:
            self._chosen[row["number"]] = self._end * 4 + rank
            self._end += self._spool.write(orjson.dumps(row) + b"\n")

    def rows(self) -> Iterator[Row]:
        for number in sorted(self._chosen):
            self._spool.seek(self._chosen[number] // 4)
            yield orjson.loads(self._spool.readline())

    def write(self, output: IO[bytes], errors: IO[bytes]) -> Tally:
        tally = Tally()
        for row in self.rows():
            tally += tally_of(row)
            target = errors if row["result"]["error"] else output
            target.write(orjson.dumps(row["result"]) + b"\n")
        return tally
