"""Expires and finishes batches, and deletes what is no longer needed.

One job runner does this at a time. It alone reads the clock, and what it concludes goes on the
log, where the first word wins; so a second janitor wastes work and does no harm.
"""

import asyncio
import logging
import sqlite3
from contextlib import aclosing, closing, suppress
from tempfile import TemporaryFile
from typing import IO

from tokentape.schemas.base import Failure
from tokentape.schemas.facts import Fact
from tokentape.schemas.files import KEPT_MS, File
from tokentape.schemas.jobs import Batch, Finish, Halt, Progress, Share
from tokentape.streams.clock import now_ms
from tokentape.streams.jobs.board import JOBS, Board
from tokentape.streams.jobs.files import WRITE_MS, FileGone, remove, store
from tokentape.streams.jobs.hosting import is_mcp
from tokentape.streams.jobs.plan import read_plan
from tokentape.streams.jobs.results import Collation, delete_rows
from tokentape.streams.jobs.rows import failure_row, halted
from tokentape.streams.log.base import LogUnavailable
from tokentape.streams.tasks import task_group

logger = logging.getLogger(__name__)

ROUND_SECONDS = 1.0
HALT_SECONDS = 30.0
"""How long a halted batch waits for a partition that does not answer."""
LINGER_MS = 60_000
"""Rows outlive their batch by this long, for readers and for writes that are under way."""

ROW_LOST = Failure(status=500, code="result_lost", message="Its result is no longer on the log.")


class Janitor:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._wake = asyncio.Event()
        self._halted_since: dict[str, float] = {}

    async def run(self) -> None:
        """Work whenever this process holds the `jobs` partition, until cancelled."""
        await self._board.loaded.wait()
        async with aclosing(self._board.log.share("janitor", JOBS)) as shares:
            partitions = await anext(shares)
            while True:
                async with task_group() as tasks:
                    working = tasks.create_task(self._work()) if partitions else None
                    partitions = await anext(shares)
                    if working:
                        working.cancel()

    async def _work(self) -> None:
        self._board.listeners.add(self._notice)
        try:
            while True:
                self._wake.clear()
                try:
                    await self.round()
                except LogUnavailable as error:
                    logger.warning("batches cannot be finished for now: %s", error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(ROUND_SECONDS):
                        await self._wake.wait()
        finally:
            self._board.listeners.discard(self._notice)

    def _notice(self, fact: Fact) -> None:
        if isinstance(fact, Batch) or (isinstance(fact, Progress) and fact.is_final):
            self._wake.set()

    async def round(self) -> None:
        board = self._board
        await board.catch_up()
        for batch in list(board.batches.values()):
            if finish := board.finishes.get(batch.id):
                await self._clear_away(batch, finish)
            elif self._is_over(batch):
                try:
                    await self._finish(batch)
                except (OSError, sqlite3.OperationalError) as error:  # Smaller ones may still fit.
                    logger.warning("%s cannot be finished in TMPDIR for now: %s", batch.id, error)
            elif now_ms() >= batch.expires_at and batch.id not in board.halts:
                await board.write([Halt(batch=batch.id, reason="expired", at=now_ms())])
        for file in list(board.files.values()):
            if self._is_waste(file):
                await remove(board, file)
        await board.write(drop=self._strays())
        for batch_id in self._halted_since.keys() & board.finishes.keys():
            del self._halted_since[batch_id]

    def _is_final(self, share: Share) -> bool:
        progress = self._board.progress.get(share.plan)
        return progress is not None and progress.is_final

    def _is_over(self, batch: Batch) -> bool:
        if all(map(self._is_final, batch.shares)):
            return True
        if batch.id not in self._board.halts:
            return False
        now = asyncio.get_running_loop().time()
        return now - self._halted_since.setdefault(batch.id, now) > HALT_SECONDS

    async def _finish(self, batch: Batch) -> None:
        board, started_at = self._board, now_ms()
        halt = board.halts.get(batch.id)
        silent = [share for share in batch.shares if not self._is_final(share)]
        with closing(Collation()) as rows, TemporaryFile() as output, TemporaryFile() as errors:
            # The plans are gone if another janitor was first, or if none ran for a month.
            with suppress(FileGone):
                await rows.gather(board, batch)
                for share in batch.shares if len(rows) < batch.lines else ():
                    await self._fill_in(rows, batch, share, halt, share in silent)
            tally = await rows.write(output, errors)
            finish = Finish(
                batch=batch.id,
                status="failed" if batch.fault else halt.reason if halt else "completed",
                tally=tally,
                output_file=await self._keep(batch, output, "output"),
                error_file=await self._keep(batch, errors, "error"),
                finalizing_at=started_at,
                at=now_ms(),
            )
        await board.write([finish])

    async def _fill_in(
        self, rows: Collation, batch: Batch, share: Share, halt: Halt | None, is_silent: bool
    ) -> None:
        """A line with no row never started, unless its partition did not say."""
        failure = halted(halt.reason) if halt else ROW_LOST
        async for line, body, _ in read_plan(self._board, share.plan):
            if line.number not in rows:
                is_loop = isinstance(tools := body.get("tools"), list) and any(map(is_mcp, tools))
                may_have_acted = is_loop and (is_silent or halt is None)
                row = failure_row(
                    batch.id, line.number, line.custom_id, failure, side_effects=may_have_acted
                )
                rows.add(row)

    async def _keep(self, batch: Batch, content: IO[bytes], name: str) -> str | None:
        if not content.tell():
            return None
        file = await store(
            self._board,
            content,
            tenant=batch.tenant,
            filename=f"{batch.id}_{name}.jsonl",
            purpose="batch_output",
            kept_ms=batch.output_kept_ms,
            batch=batch.id,
        )
        return file.id

    async def _clear_away(self, batch: Batch, finish: Finish) -> None:
        board, age = self._board, now_ms() - finish.at
        plans = [batch.rejects, *(share.plan for share in batch.shares)]
        left = [board.files[plan] for plan in plans if plan and plan in board.files]
        # The plans go last: while one is there, the rows may be too.
        if left and age > LINGER_MS:
            await delete_rows(board.log, batch)
            for file in left:
                await remove(board, file)
        if age > KEPT_MS:
            await board.write(drop=[batch])

    def _is_waste(self, file: File) -> bool:
        now = now_ms()
        if now >= file.expires_at:
            return True
        if file.batch is None or now - file.created_at < WRITE_MS:
            return False
        # What is left of an edge or a janitor that crashed, or that lost a race.
        if (batch := self._board.batches.get(file.batch)) is None:
            return True
        if file.purpose == "plan":
            return file.id not in (batch.rejects, *(share.plan for share in batch.shares))
        finish = self._board.finishes.get(batch.id)
        return finish is not None and file.id not in (finish.output_file, finish.error_file)

    def _strays(self) -> list[Fact]:
        board = self._board
        of_batches: list[Halt | Finish] = [*board.halts.values(), *board.finishes.values()]
        return [
            *(fact for fact in of_batches if fact.batch not in board.batches),
            *(fact for fact in board.progress.values() if fact.plan not in board.files),
            *(fact for fact in board.offers.values() if fact.at and now_ms() - fact.at > KEPT_MS),
        ]
