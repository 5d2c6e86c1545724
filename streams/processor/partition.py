"""The processor of one partition: the tape's fold, with its output and its archiver."""

import asyncio

from tokentape.schemas.base import Json
from tokentape.schemas.codec import encode
from tokentape.schemas.deltas import DeltaFrame, Mark
from tokentape.schemas.tokens import Checkpoint
from tokentape.streams.catalog import ModelTopics
from tokentape.streams.log.base import MAX_VALUE_BYTES, Entry, Log
from tokentape.streams.outbox import Outbox
from tokentape.streams.processor.archiver import Archiver, Published
from tokentape.streams.processor.fold import TapeFold
from tokentape.streams.processor.response import failed
from tokentape.streams.processor.tally import Tally
from tokentape.streams.readers import TapeReader

TOO_LARGE = failed("output_too_large", "One step of this response was too large for the log.")


class PartitionProcessor:
    def __init__(self, log: Log, topics: ModelTopics, partition: int, state: Json | None) -> None:
        self._tape = TapeReader(
            topics.tokens, Checkpoint(*state["tape"]) if state else Checkpoint()
        )
        self._covered: int = state["covered"] if state else 0
        """The tape before this offset has had its delta frames."""
        self._fold = TapeFold(state and state["fold"])
        self._tally = Tally(topics.model)
        self._deltas = Outbox(log, topics.deltas, partition)
        mark = Mark.of(state["mark"]) if state else Mark()
        self._archiver = Archiver(log, topics, partition, mark)
        self._archiving = asyncio.create_task(self._archiver.run())

    async def apply(self, entry: Entry) -> None:
        if self._archiving.done():
            self._archiving.result()
        if (tape := self._tape.take(entry)) is None:
            return
        frame = DeltaFrame(
            start=self._covered,
            end=entry.offset + 1,
            at=tape["at"],
            requests=tape["requests"],
            mark=self._archiver.mark,
            groups=self._fold.apply(tape, entry.offset),
        )
        self._covered = frame["end"]
        offset = await self._deltas.send(self._encode(frame))
        self._archiver.offer(Published(offset, frame, tape, self._tape.at))
        self._tally.count(frame)

    async def snapshot(self) -> Json:
        # Confirm first: a crash in between repeats deltas, and the other order would lose them.
        await self._deltas.confirm()
        return {
            "tape": list(self._tape.at),
            "covered": self._covered,
            "mark": self._archiver.mark,
            "fold": self._fold.dump(),
        }

    async def close(self) -> None:
        self._archiving.cancel()
        await asyncio.wait([self._archiving])

    def _encode(self, frame: DeltaFrame) -> bytes:
        """Many parsers may let go of held text in one step. The largest then fail, not all."""
        while len(data := encode(frame)) > MAX_VALUE_BYTES:
            groups = frame["groups"]
            largest = max(groups, key=lambda group: len(encode({"group": group})))[0]
            groups[:] = [group for group in groups if group[0] != largest]
            groups.append(self._fold.abort(largest, TOO_LARGE, frame["at"]))
        return data
