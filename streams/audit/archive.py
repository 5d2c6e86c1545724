"""An edge's view of finished responses: it follows `ledger` and `records`, and erases.

An erasure is one marker on the ledger. Every edge that reads it drops the response from its index
and deletes whatever pieces of it stand on `records`, then or later, so a crash between the two
steps or a record that is published again changes nothing.
"""

import asyncio
import logging
import secrets
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

from tokentape.schemas.base import Refusal
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.ids import Place, place_of
from tokentape.schemas.ledger import LEDGER_ENTRY, Erasure
from tokentape.schemas.records import PieceKey, Record
from tokentape.streams.audit.index import Index, Location, RecordName
from tokentape.streams.audit.ledger import LEDGER
from tokentape.streams.audit.pieces import decode_record, joined, read_values
from tokentape.streams.catalog import ModelTopics, discover, registered
from tokentape.streams.clock import now_ms
from tokentape.streams.log.base import FILLER_KEY, Entry, Log, LogUnavailable, Topic
from tokentape.streams.tasks import task_group
from tokentape.streams.unreadable import set_aside

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 20.0
"""How long a request waits for the index before it is refused."""
SCRUB_SECONDS = 600.0
"""A scrub rewrites all search terms, so erasures that come close together share one."""
_RETRY_SECONDS = 0.5
_FLUSH_SECONDS = 2.0
_ENTRIES_AT_ONCE = 24
_BATCH_BYTES = 2 << 20


class Archive:
    def __init__(self, log: Log, data: Path) -> None:
        self.log = log
        self.index = Index(data.expanduser() / "index")
        self.stored = self.index.responses.stored
        self.on_erased: list[Callable[[str], None]] = []
        self._models: dict[str, ModelTopics] = {}
        self._cursors: dict[tuple[str, int], int] = {}
        self._started = asyncio.Event()
        self._advanced = asyncio.Event()
        self._may_have_leftovers = asyncio.Event()
        self._needs_scrub = asyncio.Event()

    async def run(self) -> None:
        """Keep the index up to date until cancelled, then close it."""
        try:
            await insisting(self._start)
            async with task_group() as tasks:
                tasks.create_task(self._follow(LEDGER, 1, self._take_ledger))
                tasks.create_task(self._flush())
                # Erasures come first, so that a rebuild never writes erased text to the disk.
                await insisting(lambda: self._reach_ends([(LEDGER, 0)]))
                tasks.create_task(self._delete_leftovers())
                tasks.create_task(self._scrub())
                async with aclosing(discover(self.log)) as models:
                    async for topics in models:
                        self._models[topics.key] = topics
                        tasks.create_task(
                            self._follow(topics.records, topics.partitions, self._take_records)
                        )
        finally:
            self.index.database.close()

    async def catch_up(self) -> None:
        """Wait until the index reflects all that is on the log now."""
        async with _patience():
            await self._started.wait()
            await self._reach_ends(await self._partitions())

    async def catch_up_ledger(self) -> None:
        """Wait until `is_erased` knows of every erasure so far."""
        async with _patience():
            await self._started.wait()
            await self._reach_ends([(LEDGER, 0)])

    async def reach(self, model_key: str, partition: int, offset: int) -> None:
        """Wait until the records before this offset are indexed."""
        async with _patience():
            await self._started.wait()
            if model_key not in self._models:
                await self._partitions()
            await self._reach(self._models[model_key].records, partition, offset)

    def is_erased(self, response_id: str) -> bool:
        return self.index.is_erased(response_id)

    def is_final(self, response_id: str) -> bool:
        """Whether the record that ends the response is indexed."""
        return self.index.responses.is_final(response_id)

    def tenant_of(self, response_id: str) -> str | None:
        owner = self.index.responses.owner(response_id)
        return owner[0] if owner else None

    async def records(self, response_id: str) -> list[Record]:
        """The response's records in order, or none if it is unknown or erased."""
        batches = self.read_in_batches(self.index.record_names(response_id))
        records = [decode_record(data) async for batch in batches for data in batch if data]
        return [] if self.is_erased(response_id) else records

    async def read_in_batches(self, names: list[RecordName]) -> AsyncIterator[list[bytes | None]]:
        """Each record as stored, or None if it is gone, a few megabytes at a time."""
        batch: list[tuple[RecordName, Location]] = []
        size = 0
        for count, name in enumerate(names, 1):
            batch.append((name, location := self.index.locate(name)))
            size += location.size
            if size >= _BATCH_BYTES or count == len(names):
                found = await self._fetch(batch)
                absent = [name for (name, _), data in zip(batch, found, strict=True) if not data]
                if not all(self.is_erased(response_id) for response_id, _ in absent):
                    # The index has yet to see the record, its repeat or its erasure.
                    await self.catch_up()
                    found = await self._fetch(
                        [(each, self.index.locate(each)) for each, _ in batch]
                    )
                yield found
                batch, size = [], 0
                await asyncio.sleep(0)

    async def erase(self, tenant: str, response_id: str) -> None:
        """The caller has checked that the response is the tenant's. It need have no record yet."""
        if not self.is_erased(response_id):
            marker = Erasure(tenant=tenant, id=response_id, at=now_ms())
            await self.log.append(LEDGER, 0, encode(marker.to_json()))
            await self.catch_up_ledger()

    async def _start(self) -> None:
        await self.log.ensure(LEDGER, 1)
        if (await self.log.bounds(LEDGER, 0))[1] == 0:
            await self.log.append(LEDGER, 0, encode({"type": "origin", "id": secrets.token_hex()}))
        origin = await read_values(self.log, LEDGER, 0, [0])
        cursors = self.index.cursors()
        for topic, partition in await self._partitions():
            _, end = await self.log.bounds(topic, partition)
            if cursors.get((topic.name, partition), 0) > end:
                self.index.database.reset(f"it is ahead of {topic.name}")
                break
        self.index.adopt(origin.get(0, b""))
        self._cursors = self.index.cursors()
        self._started.set()
        self._may_have_leftovers.set()
        self._needs_scrub.set()

    async def _partitions(self) -> list[tuple[Topic, int]]:
        self._models.update((topics.key, topics) for topics in await registered(self.log))
        return [
            (LEDGER, 0),
            *(
                (topics.records, partition)
                for topics in self._models.values()
                for partition in range(topics.partitions)
            ),
        ]

    async def _reach_ends(self, partitions: Iterable[tuple[Topic, int]]) -> None:
        async def reach_end(topic: Topic, partition: int) -> None:
            await self._reach(topic, partition, (await self.log.bounds(topic, partition))[1])

        await asyncio.gather(*(reach_end(*each) for each in partitions))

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
                    await asyncio.sleep(0)

        async def follow() -> None:
            # Compaction can leave a hole at the end, which following alone would never pass.
            for partition in range(partitions):
                _, end = await self.log.bounds(topic, partition)
                start = min(self._cursor(topic, partition), end)
                async with aclosing(self.log.read(topic, partition, start, end)) as batches:
                    await take_all(batches)
                self._advance(topic, partition, max(end, self._cursor(topic, partition)))
            starts = {partition: self._cursor(topic, partition) for partition in range(partitions)}
            async with aclosing(self.log.follow(topic, starts)) as batches:
                await take_all(batches)

        await insisting(follow)

    async def _take_ledger(self, topic: Topic, entries: list[Entry]) -> None:
        erased, end = [], entries[-1].offset + 1
        with self.index.advancing(topic.name, 0, end):
            for entry in entries:
                with set_aside(topic, entry):
                    if (value := decode(entry.value))["type"] != "origin":
                        self.index.add_ledger_entry(LEDGER_ENTRY.validate_python(value))
                    if value["type"] == "erasure":
                        erased.append(value["id"])
        if erased:
            self._may_have_leftovers.set()
            self._needs_scrub.set()
        for response_id in erased:
            for callback in self.on_erased:
                callback(response_id)
        self._advance(topic, 0, end)

    async def _take_records(self, topic: Topic, entries: list[Entry]) -> None:
        index, partition, end = self.index, entries[0].partition, entries[-1].offset + 1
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
                        self._may_have_leftovers.set()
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
                    offsets += self.index.locate(PieceKey.decode(entry.key)[:2]).offsets
        return await read_values(self.log, topic, entries[0].partition, offsets)

    async def _fetch(self, batch: list[tuple[RecordName, Location]]) -> list[bytes | None]:
        places = [place_of(response_id) for (response_id, _), _ in batch]
        offsets: defaultdict[Place | None, list[int]] = defaultdict(list)
        for place, (_, location) in zip(places, batch, strict=True):
            offsets[place] += location.offsets
        values: dict[Place | None, dict[int, bytes]] = {
            place: await read_values(self.log, topic, place.partition, offsets[place])
            for place in offsets
            if place and (topic := self._records_topic(place))
        }
        return [
            joined(values.get(place, {}), location.offsets)
            if location.is_whole and not self.is_erased(response_id)
            else None
            for place, ((response_id, _), location) in zip(places, batch, strict=True)
        ]

    def _records_topic(self, place: Place) -> Topic | None:
        topics = self._models.get(place.model_key)
        return topics.records if topics and place.partition < topics.partitions else None

    async def _delete_leftovers(self) -> None:
        async def delete() -> None:
            # Another edge's deletions may be just ahead, and ours show up the same way.
            await self._reach_ends(await self._partitions())
            sends = [
                await self.log.send(topic, place.partition, None, key.encode())
                for key in self.index.erased_pieces(1000)
                if (place := place_of(key.id)) and (topic := self._records_topic(place))
            ]
            if await asyncio.gather(*sends):
                self._may_have_leftovers.set()

        while await self._may_have_leftovers.wait():
            self._may_have_leftovers.clear()
            if self.index.erased_pieces(1):
                await insisting(delete)

    async def _scrub(self) -> None:
        async def scrub() -> None:
            begin = True
            while self.index.calls.scrub(begin):
                begin = False
                await asyncio.sleep(0.005)
            self.index.database.empty_journal()

        while await self._needs_scrub.wait():
            self._needs_scrub.clear()
            if self.index.has_erasures():
                await insisting(scrub)
                await asyncio.sleep(SCRUB_SECONDS)

    async def _flush(self) -> None:
        """Syncing in a thread keeps the disk's delays off the event loop."""
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            with suppress(sqlite3.OperationalError):  # The next write reports a full disk.
                await asyncio.to_thread(self.index.database.flush_to_disk)
                if self._needs_scrub.is_set():
                    self.index.database.empty_journal()


async def insisting(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await work()
        except (LogUnavailable, Refusal, sqlite3.OperationalError) as error:
            logger.warning("the index waits: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)


@asynccontextmanager
async def _patience() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            yield
    except TimeoutError:
        raise Refusal(
            "This edge's index is still catching up with the log. Try again shortly.",
            status=503,
            code="index_behind",
        ) from None
