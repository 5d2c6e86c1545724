"""The log inside the process, for `tokentape serve`.

A commit costs less than a hop to a thread and back, so writes stay on the event loop, grouped by
turn of the loop. Only the sync to disk runs in a thread.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import LogSettings
from tokentape.streams.clock import now_ms
from tokentape.streams.log.base import Entry, FoldSpec, Log, LogUnavailable, Topic, check_write
from tokentape.streams.log.database import Database, Partition, Write
from tokentape.streams.log.driver import RETRY_SECONDS, run_plainly

logger = logging.getLogger(__name__)

SYNC_SECONDS = 2.0
SWEEP_SECONDS = 60.0
_BUFFER_BYTES = 1 << 20
_BUFFER_WRITES = 1000


@dataclass(frozen=True, slots=True)
class _Snapshots:
    database: Database
    fold: str

    def load(self, partition: int) -> bytes | None:
        return self.database.load_snapshot(self.fold, partition)

    async def save(self, partition: int, snapshot: bytes) -> None:
        self.database.save_snapshot(self.fold, partition, snapshot)


class EmbeddedLog(Log):
    default_partitions = 1

    def __init__(self, settings: LogSettings) -> None:
        self._settings = settings
        self._database = Database(settings.data.expanduser(), settings.topic_prefix)
        self._loop = asyncio.get_running_loop()
        self._writes: list[Write] = []
        self._results: list[asyncio.Future[int]] = []
        self._buffered_bytes = 0
        self._followers: defaultdict[Partition, set[asyncio.Event]] = defaultdict(set)
        self._groups: defaultdict[str, list[asyncio.Event]] = defaultdict(list)
        self._closed = asyncio.Event()
        self._upkeep = asyncio.create_task(self._keep_up(), name="embedded log upkeep")

    async def ensure(self, topic: Topic, partitions: int) -> int:
        if topic.name not in self._database.topics:
            self._database.create(topic, partitions)
        found = self._database.topics[topic.name]
        if found[0].kept != topic.kept:
            raise OperatorError(
                f"topic {topic.name} is kept as '{found[0].kept}', but needs '{topic.kept}'"
            )
        return len(found)

    async def send(
        self, topic: Topic, partition: int, value: bytes | None, key: bytes | None = None
    ) -> Awaitable[int]:
        check_write(topic, value, key)
        if self._closed.is_set():
            raise LogUnavailable("the log is closed")
        write = (self._partition(topic, partition), key, value)
        if not self._writes:
            self._loop.call_soon(self._commit)
        result: asyncio.Future[int] = self._loop.create_future()
        self._writes.append(write)
        self._results.append(result)
        self._buffered_bytes += len(value or b"")
        if self._buffered_bytes >= _BUFFER_BYTES or len(self._writes) >= _BUFFER_WRITES:
            await asyncio.sleep(0)  # The commit is ahead of us in the loop's queue.
        return result

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        found = self._partition(topic, partition)
        return found.first, found.end

    async def read(
        self, topic: Topic, partition: int, start: int, end: int
    ) -> AsyncGenerator[list[Entry], None]:
        found = self._partition(topic, partition)
        while start < end and (batch := self._database.read(found, start, end)):
            start = batch[-1].offset + 1
            yield batch
            if start < end:
                await asyncio.sleep(0)

    async def follow(
        self, topic: Topic, starts: Mapping[int, int]
    ) -> AsyncGenerator[list[Entry], None]:
        offsets = {self._partition(topic, number): start for number, start in starts.items()}
        written = asyncio.Event()
        for partition in offsets:
            self._followers[partition].add(written)
        try:
            while True:
                written.clear()
                for partition, start in offsets.items():
                    if start >= (end := partition.end):
                        continue
                    try:
                        batch = self._database.read(partition, start, end)
                    except LogUnavailable as error:
                        logger.warning("cannot read %s: %s", topic.name, error)
                        self._loop.call_later(RETRY_SECONDS, written.set)
                        continue
                    offsets[partition] = batch[-1].offset + 1 if batch else end
                    if offsets[partition] < end:
                        self._loop.call_soon(written.set)
                    if batch:
                        yield batch
                await written.wait()
        finally:
            for partition in offsets:
                self._followers[partition].discard(written)

    async def share(self, group: str, topic: Topic) -> AsyncGenerator[frozenset[int], None]:
        count = len(self._partitions(topic))
        members, changed = self._groups[group], asyncio.Event()
        members.append(changed)
        try:
            _wake(members)
            last = None
            while True:
                await changed.wait()
                changed.clear()
                mine = frozenset(range(members.index(changed), count, len(members)))
                if mine != last:
                    last = mine
                    yield mine
        finally:
            members.remove(changed)
            _wake(members)

    async def run(self, spec: FoldSpec) -> None:
        await run_plainly(self, spec, _Snapshots(self._database, spec.name))

    async def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._commit()
            try:
                await self._upkeep
            finally:
                self._database.close()

    def _commit(self) -> None:
        writes, results = self._writes, self._results
        if not writes:
            return
        self._writes, self._results, self._buffered_bytes = [], [], 0
        try:
            offsets = self._database.append(writes, now_ms())
        except Exception as error:
            for result in results:
                if not result.done():
                    result.set_exception(error)
                    result.exception()  # A sender that stops at its first failure drops the rest.
            return
        for (partition, _, _), result, offset in zip(writes, results, offsets, strict=True):
            for follower in self._followers[partition]:
                follower.set()
            if not result.done():
                result.set_result(offset)

    async def _keep_up(self) -> None:
        hours = min(self._settings.retention_hours, self._settings.compaction_hours)
        sweep_seconds = min(SWEEP_SECONDS, hours * 3600 / 3)
        sweep_at = self._loop.time()
        while not self._closed.is_set():
            try:
                is_due = self._loop.time() >= sweep_at
                if is_due:
                    sweep_at = self._loop.time() + sweep_seconds
                    await self._sweep(sweep_seconds)
                await asyncio.to_thread(self._database.flush_to_disk)
                if is_due:
                    self._database.empty_journal()
            except LogUnavailable as error:
                logger.warning("%s", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), min(SYNC_SECONDS, sweep_seconds))

    async def _sweep(self, compaction_lag_seconds: float) -> None:
        expired = now_ms() - int(self._settings.retention_hours * 3_600_000)
        # The lag lets a reader that keeps up see every value of a key, as it does on Kafka.
        settled = now_ms() - int(compaction_lag_seconds * 1000)
        database = self._database
        for partition in [each for topic in database.topics.values() for each in topic]:
            while not self._closed.is_set() and (
                database.sweep(partition, expired)
                if partition.kept == "retention"
                else partition.kept == "compacted"
                and (
                    database.sweep(partition, settled)
                    or database.forget_deletions(partition, expired)
                )
            ):
                await asyncio.sleep(0)

    def _partitions(self, topic: Topic) -> list[Partition]:
        if (partitions := self._database.topics.get(topic.name)) is None:
            raise LogUnavailable(f"topic {topic.name} does not exist")
        return partitions

    def _partition(self, topic: Topic, number: int) -> Partition:
        partitions = self._partitions(topic)
        if not 0 <= number < len(partitions):
            raise LogUnavailable(f"topic {topic.name} has no partition {number}")
        return partitions[number]


def _wake(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
