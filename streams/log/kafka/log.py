"""The log interface on Kafka."""

import asyncio
import importlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Mapping
from contextlib import aclosing, suppress
from typing import Self

from aiokafka.admin import AIOKafkaAdminClient

from tokentape.schemas.settings import LogSettings
from tokentape.streams.clock import now_ms
from tokentape.streams.log.base import (
    FILLER_KEY,
    Entry,
    FoldSpec,
    Log,
    LogUnavailable,
    Topic,
    check_write,
)
from tokentape.streams.log.kafka.access import PATIENCE_SECONDS, Access, unavailable_on_fault
from tokentape.streams.log.kafka.group import share_partitions
from tokentape.streams.log.kafka.reader import Reader
from tokentape.streams.log.kafka.topics import ensure_topic, segment_ms, topic_config
from tokentape.streams.log.kafka.writer import Writer

logger = logging.getLogger(__name__)

_SNAPSHOT_CONFIG = {
    # A new owner replays the whole changelog, which grows by a snapshot a second.
    "segment.bytes": 32 << 20,
    "min.compaction.lag.ms": 0,
    "min.cleanable.dirty.ratio": "0.01",
}
_SNAPSHOT_SEGMENT_MS = 60_000


class KafkaLog(Log):
    default_partitions = 4

    def __init__(self, settings: LogSettings, access: Access) -> None:
        self._settings = settings
        self._access = access
        self._reader = Reader(access)
        self._writer = Writer(access)
        self._ensured: dict[Topic, int] = {}
        self._upkeep = asyncio.create_task(self._close_idle_segments(), name="kafka log upkeep")

    @classmethod
    async def connect(cls, settings: LogSettings) -> Self:
        # These log each retry as an error, many times a second. Failures are reported from here.
        for library in map(logging.getLogger, ("aiokafka", "faust", "mode")):
            library.setLevel(library.level or logging.CRITICAL)
        access = Access(settings)
        await access.check()
        return cls(settings, access)

    async def ensure(self, topic: Topic, partitions: int) -> int:
        return await self._ensure(topic, partitions, {})

    async def send(
        self, topic: Topic, partition: int, value: bytes | None, key: bytes | None = None
    ) -> Awaitable[int]:
        check_write(topic, value, key)
        return await self._writer.send(self._access.name(topic.name), partition, value, key)

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        return await self._reader.bounds(self._access.name(topic.name), partition)

    def read(
        self, topic: Topic, partition: int, start: int, end: int
    ) -> AsyncGenerator[list[Entry], None]:
        return self._reader.read(self._access.name(topic.name), partition, start, end)

    async def follow(
        self, topic: Topic, starts: Mapping[int, int]
    ) -> AsyncGenerator[list[Entry], None]:
        async with (
            aclosing(Reader(self._access)) as reader,
            aclosing(reader.follow(self._access.name(topic.name), starts)) as fetches,
        ):
            async for batches in fetches:
                for batch in batches:
                    yield batch

    def share(self, group: str, topic: Topic) -> AsyncGenerator[frozenset[int], None]:
        access = self._access
        return share_partitions(access, access.name(group), access.name(topic.name))

    async def run(self, spec: FoldSpec) -> None:
        # Importing Faust takes long enough to stall streams, and only processors need it.
        await asyncio.to_thread(importlib.import_module, "faust.transport.drivers.aiokafka")
        from tokentape.streams.log.kafka.faust_host import run_in_faust

        changelog = Topic(f"{spec.name}.snapshots", "compacted")
        segment = min(_SNAPSHOT_SEGMENT_MS, segment_ms(self._settings))
        while changelog not in self._ensured:
            try:
                partitions = await self.ensure(spec.topic, self.default_partitions)
                await self._ensure(
                    changelog, partitions, {**_SNAPSHOT_CONFIG, "segment.ms": segment}
                )
            except LogUnavailable as error:
                logger.warning("%s waits for its topics: %s", spec.name, error)
                await asyncio.sleep(1)
        await run_in_faust(self, self._access, spec, changelog)

    async def close(self) -> None:
        self._upkeep.cancel()
        try:
            await self._writer.close()
        finally:
            await self._reader.aclose()

    async def _ensure(self, topic: Topic, partitions: int, tuning: Mapping[str, object]) -> int:
        if topic not in self._ensured:
            config = {**topic_config(topic, self._settings), **tuning}
            admin = AIOKafkaAdminClient(**self._access.options)
            try:
                with unavailable_on_fault():
                    async with asyncio.timeout(3 * PATIENCE_SECONDS):
                        await admin.start()
                        self._ensured[topic] = await ensure_topic(
                            admin, self._access.name(topic.name), partitions, config, self._settings
                        )
            finally:
                await admin.close()
        return self._ensured[topic]

    async def _close_idle_segments(self) -> None:
        """Kafka compacts only closed segments, and closes one only when something is written."""
        age = segment_ms(self._settings)
        while True:
            await asyncio.sleep(age / 2000)
            for topic, partitions in list(self._ensured.items()):
                for partition in range(partitions if topic.kept == "compacted" else 0):
                    with suppress(LogUnavailable):
                        await self._fill_if_idle(topic, partition, now_ms() - age)

    async def _fill_if_idle(self, topic: Topic, partition: int, since: int) -> None:
        first, end = await self.bounds(topic, partition)
        if first < end:
            last = await self._reader.fetch(self._access.name(topic.name), partition, end - 1, 1)
            if last.entries and last.entries[-1].key != FILLER_KEY and last.last_at < since:
                await self.append(topic, partition, None, FILLER_KEY)
