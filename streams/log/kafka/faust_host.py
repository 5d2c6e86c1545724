"""Hosts a fold in Faust: an agent feeds the driver, and a table holds the snapshots.

Faust shares out the partitions, restores the table and runs the agent. The agent's stream carries
whole fetches from the log's own reader. Faust's way, a hop between threads and four tasks for each
record, costs more than the fold and splits one step's output over several requests.
"""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from typing import Any

import faust
import mode
from faust.app.base import BootStrategy
from faust.transport.drivers.aiokafka import Consumer
from faust.types import TP, StreamT
from faust.types.auth import CredentialsT
from mode.threads import ServiceThread, WorkerThread

from tokentape.streams.log.base import Entry, FoldSpec, Log, Topic
from tokentape.streams.log.driver import FoldDriver
from tokentape.streams.log.kafka.access import (
    FAULTS,
    HEARTBEAT_SECONDS,
    PATIENCE_SECONDS,
    SESSION_SECONDS,
    Access,
)
from tokentape.streams.log.kafka.reader import Reader

logger = logging.getLogger(__name__)

RECOVERY_POLL_MS, IDLE_POLL_MS = 100, 1500
COMMIT_SECONDS = 10.0
GATHER_SECONDS = 0.25
"""Between the fetches of a fold that is not urgent."""
_BACKLOG_BYTES = 512 << 10
_NEVER_SECONDS = 1e9
_RESTART_SECONDS = 1.0
_STOP_SECONDS = 3.0


# A rebalance can overtake Faust's seek. It then seeks again, but never looks at the first one.
logging.getLogger("asyncio").addFilter(lambda record: "perform_seek" not in record.getMessage())


class _ConsumerOnly(BootStrategy):
    """Faust's producer is not idempotent and hides failed writes, so the log writes instead."""

    enable_kafka_producer = False

    def sensors(self) -> list[mode.ServiceT]:
        """Faust's monitor does work for every event, and nobody reads it."""
        self.app.sensors.remove(self.app.monitor)
        return []


class _ConsumerThread(WorkerThread):
    """Faust's own blocks the event loop until it ends, and in a rebalance waits for that loop."""

    def __init__(self, service: ServiceThread) -> None:
        super().__init__(service)
        self.daemon = True

    def run(self) -> None:
        with suppress(RuntimeError):  # Its loop was stopped under it.
            super().run()

    def stop(self) -> None:
        pass


class _Member(Consumer):
    """Holds the input's partitions in the group, but streams only the table's changelog."""

    saved_offsets: Callable[[], dict[TP, int]]

    def resume_partitions(self, tps: Iterable[TP]) -> None:
        changelogs = self.app.tables.changelog_topics
        super().resume_partitions({tp for tp in tps if tp.topic in changelogs})

    async def commit(self, *_: Any, **__: Any) -> bool:
        """Only so that Kafka's tools show lag: nothing reads these offsets back."""
        offsets = self.saved_offsets()
        return bool(offsets) and not self.app.rebalancing and await self._commit(offsets)


class FaustHost:
    """One life of a Faust app. It cannot be started twice."""

    def __init__(
        self, log: Log, access: Access, spec: FoldSpec, changelog: Topic, folder: str
    ) -> None:
        self._log, self._access = log, access
        self._changelog = changelog
        self._input = access.name(spec.topic.name)
        self._driver = FoldDriver(log, spec, self)
        self._is_urgent = spec.is_urgent
        self._fetching: asyncio.Future[None] | None = None
        self.app = app = faust.App(
            access.name(spec.name),
            broker=[f"kafka://{server}" for server in access.servers],
            broker_client_id=access.prefix,
            broker_credentials=_credentials(access),
            broker_session_timeout=SESSION_SECONDS,
            broker_heartbeat_interval=HEARTBEAT_SECONDS,
            broker_rebalance_timeout=SESSION_SECONDS,
            broker_request_timeout=2 * PATIENCE_SECONDS,
            broker_commit_interval=COMMIT_SECONDS,
            broker_max_poll_interval=_NEVER_SECONDS,  # It polls only while it restores the table.
            agent_supervisor=mode.CrashingSupervisor,
            datadir=folder,
            store="memory://",
            table_standby_replicas=0,
            stream_wait_empty=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            key_serializer="raw",
            value_serializer="raw",
            web_enabled=False,
            loop=asyncio.get_running_loop(),
        )
        app.boot_strategy = _ConsumerOnly(app)
        transport: Any = app.transport
        transport.Consumer = _Member
        consumer: Any = app.consumer
        consumer.saved_offsets = self._saved_offsets
        self._thread = consumer._thread
        self._thread.Worker = _ConsumerThread
        self._table = app.Table(
            "snapshots",
            key_type=bytes,
            value_type=bytes,
            changelog_topic=app.topic(access.name(changelog.name), acks=False, allow_empty=True),
            recovery_buffer_size=16,
            on_recover=self._on_recovered,
        )
        app.topics.add(app.topic(self._input))
        self._fetches: Any = app.channel(maxsize=1)
        app.agent(self._fetches, name="fold")(self._agent)
        app.on_partitions_assigned.connect(self._on_assigned)

    def load(self, partition: int) -> bytes | None:
        snapshot: bytes | None = self._table.data.get(b"%d" % partition)
        return snapshot

    async def save(self, partition: int, snapshot: bytes) -> None:
        # `table[key] = ...` works only while an event is in hand, and does not report failure.
        key = b"%d" % partition
        await self._log.append(self._changelog, partition, snapshot, key)
        self._table.data[key] = snapshot

    async def run(self) -> BaseException | None:
        """Returns why Faust gave up. The errors of the fold itself are raised."""
        living = asyncio.create_task(self._live())
        try:
            ends: list[asyncio.Future[Any]] = [living, self._driver.failure]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if self._driver.failure.done():
                self._driver.failure.result()
            return living.result()
        finally:
            try:
                await self._driver.close()  # First, so that the next owner finds the snapshots.
            finally:
                await self._stop(living)

    async def _live(self) -> BaseException | None:
        try:
            await self.app.start()
            await self.app.wait_until_stopped()
        except FAULTS as error:
            return error
        return self.app.crash_reason

    async def _stop(self, living: asyncio.Task[Any]) -> None:
        stopping = asyncio.create_task(self.app.stop())
        try:
            await asyncio.wait([stopping], timeout=_STOP_SECONDS)
        finally:
            stopping.cancel()
            living.cancel()
            # If Faust could not leave its group, it must at least stop sending heartbeats.
            loop = self._thread.thread_loop
            loop.set_exception_handler(lambda *_: None)
            with suppress(RuntimeError):  # It is closed already.
                loop.call_soon_threadsafe(loop.stop)

    async def _agent(self, fetches: StreamT[list[list[Entry]]]) -> None:
        async for batches in fetches:
            for batch in batches:
                self._driver.deliver(batch)

    async def _fetch(self, partitions: set[int]) -> None:
        starts = await self._driver.take_on(partitions)
        async with (
            aclosing(Reader(self._access)) as reader,
            aclosing(reader.follow(self._input, starts)) as fetches,
        ):
            async for batches in fetches:
                await self._fetches.put(batches)
                if not self._is_urgent() and _size(batches) < _BACKLOG_BYTES:
                    await asyncio.sleep(GATHER_SECONDS)

    async def _on_assigned(self, *_: Any, **__: Any) -> None:
        self._set_poll(RECOVERY_POLL_MS)

    async def _on_recovered(self) -> None:
        self._set_poll(IDLE_POLL_MS)
        if self._fetching:
            self._fetching.cancel()
        owned = {tp.partition for tp in self.app.consumer.assignment() if tp.topic == self._input}
        self._fetching = self.app.add_future(self._fetch(owned))

    def _set_poll(self, ms: int) -> None:
        """A long poll holds up each step of a recovery, and Faust has no setting for it."""
        self._thread._consumer._fetcher._fetch_max_wait_ms = ms

    def _saved_offsets(self) -> dict[TP, int]:
        return {TP(self._input, n): offset for n, offset in self._driver.saved_offsets().items()}


async def run_in_faust(log: Log, access: Access, spec: FoldSpec, changelog: Topic) -> None:
    with tempfile.TemporaryDirectory(prefix="tokentape-faust-") as folder:
        while True:
            reason = await FaustHost(log, access, spec, changelog, folder).run()
            logger.warning("restarting Faust for %s: %r", spec.name, reason)
            await asyncio.sleep(_RESTART_SECONDS)


def _size(batches: list[list[Entry]]) -> int:
    return sum(len(entry.value or b"") for batch in batches for entry in batch)


def _credentials(access: Access) -> CredentialsT | None:
    if access.username:
        return faust.SASLCredentials(
            username=access.username,
            password=access.password,
            mechanism=access.mechanism,
            ssl_context=access.tls,
        )
    return faust.SSLCredentials(access.tls) if access.tls else None
