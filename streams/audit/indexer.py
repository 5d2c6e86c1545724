"""Follows `ledger` and `records` into an edge's index, and lets callers wait for it."""

import asyncio
import logging
import secrets
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress

from tokentape.schemas.base import Refusal
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.ids import Place
from tokentape.schemas.ledger import LEDGER_ENTRY
from tokentape.schemas.records import PieceKey
from tokentape.streams.audit.index import Index
from tokentape.streams.audit.ledger import LEDGER
from tokentape.streams.audit.pieces import decode_record, joined, read_values
from tokentape.streams.catalog import ModelTopics, discover, registered
from tokentape.streams.log.base import FILLER_KEY, Entry, Log, LogUnavailable, Topic
from tokentape.streams.tasks import task_group
from tokentape.streams.unreadable import set_aside

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_ENTRIES_AT_ONCE = 24
_YIELD_SECONDS = 0.001
"""Deltas take several turns of the event loop to arrive, and must not wait for a batch in each."""


class Indexer:
    def __init__(self, log: Log, index: Index) -> None:
        self._log, self._index = log, index
        self.on_erased: list[Callable[[str], None]] = []
        self.may_have_leftovers = asyncio.Event()
        """Set when a piece of an erased response may stand on `records`."""
        self._models: dict[str, ModelTopics] = {}
        self._cursors: dict[tuple[str, int], int] = {}
        self._started = asyncio.Event()
        self._advanced = asyncio.Event()

    async def run(self) -> None:
        await insisting(self._start)
        async with task_group() as tasks:
            tasks.create_task(self._index.database.keep_flushing())
            tasks.create_task(self._follow(LEDGER, 1, self._take_ledger))
            # Erasures come first, so that a rebuild never writes erased text to the disk.
            await insisting(self.reach_ledger)
            async with aclosing(discover(self._log)) as models:
                async for topics in models:
                    self._models[topics.key] = topics
                    tasks.create_task(
                        self._follow(topics.records, topics.partitions, self._take_records)
                    )

    async def reach_all(self) -> None:
        await self._started.wait()
        await asyncio.gather(*(self._reach_end(*each) for each in await self._partitions()))

    async def reach_ledger(self) -> None:
        await self._started.wait()
        await self._reach_end(LEDGER, 0)

    async def reach_records(self, place: Place, offset: int) -> None:
        await self._started.wait()
        if place.model_key not in self._models:
            await self._partitions()
        await self._reach(self._models[place.model_key].records, place.partition, offset)

    def records_topic(self, place: Place) -> Topic | None:
        topics = self._models.get(place.model_key)
        return topics.records if topics and place.partition < topics.partitions else None

    async def _start(self) -> None:
        log, index = self._log, self._index
        await log.ensure(LEDGER, 1)
        if (await log.bounds(LEDGER, 0))[1] == 0:
            await log.append(LEDGER, 0, encode({"type": "origin", "id": secrets.token_hex()}))
        origin = await read_values(log, LEDGER, 0, [0])
        cursors = index.cursors()
        for topic, partition in await self._partitions():
            _, end = await log.bounds(topic, partition)
            if cursors.get((topic.name, partition), 0) > end:
                index.database.reset(f"it is ahead of {topic.name}")
                break
        index.adopt(origin.get(0, b""))
        self._cursors = index.cursors()
        self._started.set()
        self.may_have_leftovers.set()

    async def _partitions(self) -> list[tuple[Topic, int]]:
        self._models.update((topics.key, topics) for topics in await registered(self._log))
        return [
            (LEDGER, 0),
            *(
                (topics.records, partition)
                for topics in self._models.values()
                for partition in range(topics.partitions)
            ),
        ]

    async def _reach_end(self, topic: Topic, partition: int) -> None:
        await self._reach(topic, partition, (await self._log.bounds(topic, partition))[1])

    async def _reach(self, topic: Topic, partition: int, offset: int) -> None:
        while self._cursor(topic, partition) < offset:
            await self._advanced.wait()

    def _cursor(self, topic: Topic, partition: int) -> int:
        return self._cursors.get((topic.name, partition), 0)

    def _advance(self, topic: Topic, partition: int, offset: int) -> None:
        self._cursors[topic.name, partition] = offset
        self._advanced.set()
        self._advanced.clear()

    async def _follow(
        self, topic: Topic, partitions: int, take: Callable[[Topic, list[Entry]], Awaitable[None]]
    ) -> None:
        async def take_all(batches: AsyncIterator[list[Entry]]) -> None:
            async for batch in batches:
                for start in range(0, len(batch), _ENTRIES_AT_ONCE):
                    await take(topic, batch[start : start + _ENTRIES_AT_ONCE])
                    await asyncio.sleep(_YIELD_SECONDS)

        async def follow() -> None:
            # Compaction can leave a hole at the end, which following alone would never pass.
            for partition in range(partitions):
                _, end = await self._log.bounds(topic, partition)
                start = min(self._cursor(topic, partition), end)
                async with aclosing(self._log.read(topic, partition, start, end)) as batches:
                    await take_all(batches)
                self._advance(topic, partition, max(end, self._cursor(topic, partition)))
            starts = {partition: self._cursor(topic, partition) for partition in range(partitions)}
            async with aclosing(self._log.follow(topic, starts)) as batches:
                await take_all(batches)

        await insisting(follow)

    async def _take_ledger(self, topic: Topic, entries: list[Entry]) -> None:
        erased, end = [], entries[-1].offset + 1
        with self._index.advancing(topic.name, 0, end):
            for entry in entries:
                with set_aside(topic, entry):
                    if (value := decode(entry.value))["type"] != "origin":
                        self._index.add_ledger_entry(LEDGER_ENTRY.validate_python(value))
                    if value["type"] == "erasure":
                        erased.append(value["id"])
        for response_id in erased:
            self.may_have_leftovers.set()
            for callback in self.on_erased:
                callback(response_id)
        self._advance(topic, 0, end)

    async def _take_records(self, topic: Topic, entries: list[Entry]) -> None:
        index, partition, end = self._index, entries[0].partition, entries[-1].offset + 1
        earlier = await self._earlier_pieces(topic, entries)
        with index.advancing(topic.name, partition, end):
            for entry in entries:
                if entry.key == FILLER_KEY:
                    continue
                with set_aside(topic, entry):
                    key = PieceKey.decode(entry.key or b"")
                    if entry.value is None:
                        index.drop_piece(key)
                        continue
                    index.place_piece(key, entry.offset, len(entry.value))
                    if not index.wants(key.id, key.first):
                        self.may_have_leftovers.set()
                    elif key.pieces == 1:
                        index.add_record(decode_record(entry.value))
                    else:
                        earlier[entry.offset] = entry.value
                        location = index.locate(key[:2])
                        if location.is_whole and (data := joined(earlier, location.offsets)):
                            index.add_record(decode_record(data))
        self._advance(topic, partition, end)

    async def _earlier_pieces(self, topic: Topic, entries: list[Entry]) -> dict[int, bytes]:
        """The pieces that these entries may complete. A transaction cannot wait for them."""
        offsets: list[int] = []
        for entry in entries:
            if entry.key and not entry.key.endswith(b"/1"):
                with suppress(ValueError):
                    offsets += self._index.locate(PieceKey.decode(entry.key)[:2]).offsets
        return await read_values(self._log, topic, entries[0].partition, offsets)


async def insisting(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await work()
        except (LogUnavailable, Refusal, sqlite3.OperationalError) as error:
            logger.warning("the index waits: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)
