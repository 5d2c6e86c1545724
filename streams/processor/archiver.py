"""Joins a partition's deltas with its tape, and writes `records`.

It joins what was published rather than parsing again, so a record holds what clients were told
even if another processor, or another parser version, told them.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from tokentape.schemas.codec import encode
from tokentape.schemas.deltas import DeltaFrame, Mark
from tokentape.schemas.records import Record, split
from tokentape.schemas.tokens import Checkpoint, Frame
from tokentape.streams.catalog import ModelTopics
from tokentape.streams.clock import CHORE_GRACE_SECONDS, next_beat
from tokentape.streams.log.base import Entry, Log, LogUnavailable
from tokentape.streams.outbox import Outbox
from tokentape.streams.processor.join import RecordJoin
from tokentape.streams.readers import DeltaReader, TapeReader
from tokentape.streams.unreadable import MISSHAPEN, report_unreadable

logger = logging.getLogger(__name__)

PASS_SECONDS = 0.2
"""Between two passes, so that records are written several at a time."""
RETRY_SECONDS = 1.0
REMEMBERED_FRAMES = 512


class Published(NamedTuple):
    """A frame that this process sent, which saves reading it back."""

    offset: asyncio.Future[int]
    deltas: DeltaFrame
    tape: Frame
    after: Checkpoint


class Archiver:
    def __init__(self, log: Log, topics: ModelTopics, partition: int, mark: Mark) -> None:
        self._log, self._topics, self._partition = log, topics, partition
        self._own: deque[Published] = deque(maxlen=REMEMBERED_FRAMES)
        self._has_landed = asyncio.Event()
        self._unwritten: list[Record] = []
        self.mark = mark
        self._rewind()

    def offer(self, published: Published) -> None:
        self._own.append(published)
        published.offset.add_done_callback(lambda _: self._has_landed.set())

    async def run(self) -> None:
        while True:
            try:
                await self._read_back()
                await self._follow_own()
            except LogUnavailable as error:
                logger.warning("the archiver waits for the log: %s", error)
                self._rewind()
                await asyncio.sleep(RETRY_SECONDS)

    async def _read_back(self) -> None:
        topic, partition = self._topics.deltas, self._partition
        _, end = await self._log.bounds(topic, partition)
        async for batch in self._log.read(topic, partition, self._deltas.offset, end):
            await self._archive(batch)
            await self._write_records()

    async def _follow_own(self) -> None:
        """Join frames as they land, since a pass's worth at once would hold up the next step."""
        now, is_unbroken = asyncio.get_running_loop().time, True
        while is_unbroken:
            await self._has_landed.wait()
            due = next_beat(PASS_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(due + CHORE_GRACE_SECONDS):
                    while (is_unbroken := self._join_own()) and now() < due:
                        await self._has_landed.wait()
            await self._write_records()

    def _join_own(self) -> bool:
        """False if the log holds something else between our frames."""
        self._has_landed.clear()
        while self._own and self._own[0].offset.done():
            sent, deltas, tape, after = self._own.popleft()
            if (offset := sent.result()) < self._deltas.offset:
                continue
            if (offset, deltas["start"]) != (self._deltas.offset, self._deltas.cursor):
                return False
            self._deltas.offset, self._deltas.cursor = offset + 1, deltas["end"]
            self._tape.at = after
            self._join_frame(offset, deltas, tape)
        return True

    async def _write_records(self) -> None:
        records, self._unwritten = self._unwritten, []
        for record in records:
            for key, piece in split(record, encode(record)):
                await self._records.send(piece, key.encode())
        await self._records.confirm()  # The mark passes only records that are on the log.
        here = self._join.oldest or Mark(self._deltas.offset, self._tape.at)
        self.mark = here._replace(records=max(self.mark.records, self._records.end))

    def _rewind(self) -> None:
        self._deltas = DeltaReader.at_mark(self._topics.deltas, self.mark)
        self._tape = TapeReader(self._topics.tokens, self.mark.tape)
        self._before = self.mark.tape
        """The tape where the next delta frame begins."""
        self._records = Outbox(self._log, self._topics.records, self._partition)
        self._join = RecordJoin()
        self._unwritten = []

    async def _archive(self, batch: list[Entry]) -> None:
        frames = deque(
            (entry.offset, frame) for entry in batch if (frame := self._deltas.take(entry))
        )
        if not frames:
            return
        start, end = self._tape.at.offset, frames[-1][1]["end"]
        async for tape in self._log.read(self._topics.tokens, self._partition, start, end):
            for entry in tape:
                while frames[0][1]["end"] <= entry.offset:
                    self._join_frame(*frames.popleft(), None)
                tape_frame = self._tape.take(entry)
                if frames[0][1]["end"] == entry.offset + 1:
                    self._join_frame(*frames.popleft(), tape_frame)
        for offset, frame in frames:
            self._join_frame(offset, frame, None)

    def _join_frame(self, offset: int, deltas: DeltaFrame, tape: Frame | None) -> None:
        before = Mark(offset, self._before)
        self._before = self._tape.at = self._tape.at._replace(offset=deltas["end"])
        try:
            self._unwritten += self._join.apply(deltas, tape, before)
        except MISSHAPEN as error:
            report_unreadable(
                self._topics.deltas, Entry(self._partition, offset, None, None), error
            )
