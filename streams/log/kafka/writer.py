"""Idempotent, fully acknowledged writes that fail in bounded time.

aiokafka's idempotent producer retries for ever, and once a batch has failed its sequence numbers
have a hole that the broker never accepts. So the first failure or overdue write fails all that is
pending and discards the producer, and the next write starts another.
"""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from aiokafka import AIOKafkaProducer
from aiokafka.structs import RecordMetadata

from tokentape.streams.log.base import LogUnavailable
from tokentape.streams.log.kafka.access import (
    FAULTS,
    PATIENCE_SECONDS,
    RETRY_SECONDS,
    Access,
    unavailable,
)
from tokentape.streams.log.kafka.topics import MAX_BATCH_BYTES

logger = logging.getLogger(__name__)

_BUFFER_BYTES = 1 << 20
"""Per partition. One batch of this size may be in flight and one waiting."""
_FLUSH_SECONDS = 2.0


class Writer:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._loop = asyncio.get_running_loop()
        self._producer: AIOKafkaProducer | None = None
        self._starting: asyncio.Task[LogUnavailable | None] | None = None
        self._deadlines: dict[asyncio.Future[int], float] = {}
        self._watchdog: asyncio.TimerHandle | None = None
        self._discarded: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def send(
        self, topic: str, partition: int, value: bytes | None, key: bytes | None
    ) -> asyncio.Future[int]:
        producer = self._producer or await self._connect()
        try:
            # It may wait for metadata, which a producer that is discarded meanwhile never gets.
            async with asyncio.timeout(PATIENCE_SECONDS):
                delivery = await producer.send(topic, value, key, partition)
        except (*FAULTS, AssertionError) as error:  # It asserts that the partition exists.
            raise unavailable(error) from None
        if producer is not self._producer:
            delivery.cancel()
            raise LogUnavailable("Kafka is unavailable: an earlier write failed")
        result: asyncio.Future[int] = self._loop.create_future()
        self._deadlines[result] = self._loop.time() + PATIENCE_SECONDS
        delivery.add_done_callback(partial(self._settle, result))
        if self._watchdog is None:
            self._watch()
        return result

    async def close(self) -> None:
        self._is_closed = True
        if self._starting:
            self._starting.cancel()
        if self._deadlines:
            await asyncio.wait(self._deadlines, timeout=_FLUSH_SECONDS)
        self._discard(LogUnavailable("the log is closed"))
        if self._discarded:
            await asyncio.wait(self._discarded, timeout=_FLUSH_SECONDS)
        for task in self._discarded:
            task.cancel()

    async def _connect(self) -> AIOKafkaProducer:
        if self._is_closed:
            raise LogUnavailable("the log is closed")
        if self._starting is None or self._starting.done():
            self._starting = asyncio.create_task(self._start())
        error = await asyncio.shield(self._starting)
        if self._producer is None:
            raise LogUnavailable(str(error or "Kafka is unavailable"))
        return self._producer

    async def _start(self) -> LogUnavailable | None:
        producer = AIOKafkaProducer(
            **self._access.options,
            enable_idempotence=True,
            acks="all",
            max_batch_size=_BUFFER_BYTES,
            max_request_size=MAX_BATCH_BYTES,
        )
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await producer.start()
            self._producer = producer
        except FAULTS as error:
            await asyncio.sleep(RETRY_SECONDS)  # Callers share one attempt, so this paces them all.
            return unavailable(error)
        finally:
            if self._producer is not producer:
                self._abort_later(producer)
        return None

    def _settle(
        self, result: asyncio.Future[int], delivery: asyncio.Future[RecordMetadata]
    ) -> None:
        error = delivery.exception()
        if result not in self._deadlines:
            return
        if error is not None:
            self._discard(unavailable(error))
        elif (offset := delivery.result().offset) < 0:
            self._discard(LogUnavailable("Kafka took a write twice and has forgotten its offset"))
        else:
            del self._deadlines[result]
            if not result.done():
                result.set_result(offset)

    def _watch(self) -> None:
        self._watchdog = None
        if (deadline := next(iter(self._deadlines.values()), None)) is None:
            return
        if deadline > self._loop.time():
            self._watchdog = self._loop.call_at(deadline, self._watch)
        else:
            self._discard(LogUnavailable(f"Kafka confirmed no write in {PATIENCE_SECONDS:g} s"))

    def _discard(self, error: LogUnavailable) -> None:
        pending, self._deadlines = self._deadlines, {}
        if pending:
            logger.warning("%d writes failed: %s", len(pending), error)
        for result in pending:
            if not result.done():
                result.set_exception(LogUnavailable(*error.args))
                result.exception()  # A sender that stops at its first failure drops the rest.
        if self._producer is not None:
            self._abort_later(self._producer)
            self._producer = None

    def _abort_later(self, producer: AIOKafkaProducer) -> None:
        task = asyncio.create_task(_abort(producer))
        self._discarded.add(task)
        task.add_done_callback(self._discarded.discard)


async def _abort(producer: AIOKafkaProducer) -> None:
    """Stop without the flush of `stop`, which would deliver failed writes after newer ones."""
    producer._closed = True
    try:
        with suppress(*FAULTS):
            await producer._sender.close()
    finally:
        await producer.client.close()
