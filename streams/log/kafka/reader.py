"""Reads by offset, with no group and no consumer.

An aiokafka consumer fetches ahead in the background, so after each seek a stale long poll blocks
its connection, and it stalls a partition whose reader paused for 0.1 s. A fetch made on demand
has neither fault, and any number of short reads can share one connection.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from aiokafka import AIOKafkaClient, TopicPartition, errors
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.record import MemoryRecords

from tokentape.streams.log.base import Entry
from tokentape.streams.log.kafka.access import (
    FAULTS,
    PATIENCE_SECONDS,
    RETRY_SECONDS,
    Access,
    unavailable,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_MS = 2000
_FETCH_BYTES = 1 << 20
_FIRST_FETCH_BYTES = 64 << 10
"""Most reads want a few entries, and the broker sends whatever fits."""
_EARLIEST, _LATEST = -2, -1
_NO_LEADER = -1


@dataclass(slots=True)
class Fetched:
    """What one fetch brought for one partition."""

    next_offset: int
    entries: list[Entry] = field(default_factory=list)
    last_at: int = 0
    """When the last of them was written."""


class Reader:
    def __init__(self, access: Access) -> None:
        self._client = AIOKafkaClient(**access.options)
        self._connecting = asyncio.Lock()
        self._is_connected = False

    async def bounds(self, topic: str, partition: int) -> tuple[int, int]:
        return await self._patiently(topic, partial(self._bounds, topic, partition))

    async def fetch(self, topic: str, partition: int, start: int, size: int) -> Fetched:
        async def attempt() -> Fetched:
            leader = self._leader(topic, partition)
            fetched = (await self._fetch(leader, topic, {partition: start}, size, 0))[partition]
            if fetched.next_offset == start:  # A new leader may not show all that it has, yet.
                raise errors.LeaderNotAvailableError(f"{topic}[{partition}] ends at {start}")
            return fetched

        return await self._patiently(topic, attempt)

    async def read(
        self, topic: str, partition: int, start: int, end: int
    ) -> AsyncGenerator[list[Entry], None]:
        size = _FIRST_FETCH_BYTES
        while start < end:
            fetched = await self.fetch(topic, partition, start, size)
            start, size = fetched.next_offset, _FETCH_BYTES
            if batch := [entry for entry in fetched.entries if entry.offset < end]:
                yield batch

    async def follow(
        self, topic: str, starts: Mapping[int, int]
    ) -> AsyncGenerator[list[list[Entry]], None]:
        """The batches of each long poll. Polls hold up a reader's connections, so use it alone."""
        offsets = dict(starts)
        polls: dict[int, asyncio.Task[dict[int, Fetched]]] = {}
        polled: dict[int, int] = {}
        try:
            while offsets:
                idle: defaultdict[int, dict[int, int]] = defaultdict(dict)
                for partition in offsets.keys() - polled.keys():
                    if (leader := self._leader(topic, partition)) not in polls:
                        idle[leader][partition] = offsets[partition]
                        polled[partition] = leader
                for leader, wanted in idle.items():
                    polls[leader] = asyncio.create_task(self._poll(leader, topic, wanted))
                await asyncio.wait(polls.values(), return_when=asyncio.FIRST_COMPLETED)
                for leader in [leader for leader, poll in polls.items() if poll.done()]:
                    polled = {each: other for each, other in polled.items() if other != leader}
                    results = polls.pop(leader).result()
                    offsets.update((each, got.next_offset) for each, got in results.items())
                    if batches := [got.entries for got in results.values() if got.entries]:
                        yield batches
            await asyncio.Future()
        finally:
            for poll in polls.values():
                poll.cancel()

    async def aclose(self) -> None:
        await self._client.close()

    async def _poll(self, leader: int, topic: str, starts: dict[int, int]) -> dict[int, Fetched]:
        try:
            if leader != _NO_LEADER:
                return await self._fetch(leader, topic, starts, _FETCH_BYTES, _POLL_MS)
        except FAULTS as error:
            logger.debug("cannot follow %s: %r", topic, error)
        try:
            await self._refresh(topic)
        except FAULTS as error:
            logger.debug("cannot find the leaders of %s: %r", topic, error)
        if leader == self._leader(topic, next(iter(starts))):
            await asyncio.sleep(RETRY_SECONDS)
        return {}

    async def _patiently(self, topic: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Ride out a change of leader, but not an outage."""
        fault: Exception = TimeoutError()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                if self._client.cluster.partitions_for_topic(topic) is None:
                    await self._refresh(topic)
                while True:
                    try:
                        return await attempt()
                    except errors.KafkaError as error:
                        if not error.retriable:
                            raise
                        fault = error
                    await asyncio.sleep(RETRY_SECONDS / 4)
                    await self._refresh(topic)
        except TimeoutError:
            raise unavailable(fault) from None
        except FAULTS as error:
            raise unavailable(error) from None

    async def _refresh(self, topic: str) -> None:
        async with self._connecting:
            if not self._is_connected:
                await self._client.bootstrap()
                self._is_connected = True
        self._client.add_topic(topic)
        if not await self._client.force_metadata_update():
            self._is_connected = False  # The brokers may come back at other addresses.
            raise errors.KafkaConnectionError

    def _leader(self, topic: str, partition: int) -> int:
        leader = self._client.cluster.leader_for_partition(TopicPartition(topic, partition))
        return _NO_LEADER if leader is None else int(leader)

    async def _ask(self, leader: int, request: object) -> list[Any]:
        if leader == _NO_LEADER:
            raise errors.LeaderNotAvailableError("the partition is unknown or has no leader")
        response = await self._client.send(leader, request)
        return [answer for _, answers in response.topics for answer in answers]

    async def _bounds(self, topic: str, partition: int) -> tuple[int, int]:
        leader, offsets = self._leader(topic, partition), []
        for which in (_EARLIEST, _LATEST):
            request = OffsetRequest(-1, 0, [(topic, [(partition, which)])])
            [(_, code, _, offset, *_)] = await self._ask(leader, request)
            if code:
                raise errors.for_code(code)(f"{topic}[{partition}]")
            offsets.append(offset)
        return offsets[0], offsets[1]

    async def _fetch(
        self, leader: int, topic: str, starts: Mapping[int, int], size: int, wait_ms: int
    ) -> dict[int, Fetched]:
        wanted = [(partition, start, size) for partition, start in starts.items()]
        request = FetchRequest(wait_ms, 1, size * len(wanted), 0, [(topic, wanted)])
        results, fault = {}, None
        for partition, code, *_, data in await self._ask(leader, request):
            start = starts[partition]
            if code == errors.OffsetOutOfRangeError.errno:
                first, _ = await self._bounds(topic, partition)
                if start < first:
                    results[partition] = Fetched(first)
                    continue
                code = errors.LeaderNotAvailableError.errno
            if code:
                fault = errors.for_code(code)(f"{topic}[{partition}] at offset {start}")
            else:
                results[partition] = _unpack(data, partition, start)
        if fault:
            if all(fetched.next_offset == starts[each] for each, fetched in results.items()):
                raise fault
            self._client.force_metadata_update()
        return results


def _unpack(data: bytes | None, partition: int, start: int) -> Fetched:
    fetched = Fetched(start)
    batches = MemoryRecords(data or b"")
    while batches.has_next():
        batch = batches.next_batch()
        if not batch.validate_crc():
            raise errors.CorruptRecordException(f"partition {partition} after offset {start}")
        if not batch.is_control_batch:
            for record in batch:
                if record.offset >= start:
                    fetched.entries.append(
                        Entry(partition, record.offset, record.key, record.value)
                    )
                    fetched.last_at = record.timestamp
        # Compaction may have emptied the batch's end.
        fetched.next_offset = max(start, batch.next_offset)
    return fetched
