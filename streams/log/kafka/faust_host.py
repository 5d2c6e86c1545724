"""Hosts a fold in Faust: an agent feeds the driver, and a table holds the snapshots.

Faust shares out the partitions, restores the table and streams the input. Nothing depends on its
acks or commits, which may repeat or skip events: the driver goes by the snapshot's offset.
"""

import asyncio
import logging
import tempfile
from contextlib import suppress
from typing import Any

import faust
import mode
from faust.app.base import BootStrategy
from faust.types import StreamT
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

logger = logging.getLogger(__name__)

BUSY_POLL_MS, IDLE_POLL_MS = 250, 3000
_GATHERED_BYTES = 1 << 20
_CALM_SECONDS = 2.0
COMMIT_SECONDS = 10.0
"""Commits only show lag in Kafka's tools, and spare a new owner some skipping."""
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


class FaustHost:
    """One life of a Faust app. It cannot be started twice."""

    def __init__(
        self, log: Log, access: Access, spec: FoldSpec, changelog: Topic, folder: str
    ) -> None:
        self._log = log
        self._changelog = changelog
        self._input = access.name(spec.topic.name)
        self._driver = FoldDriver(log, spec, self)
        self._is_urgent = spec.is_urgent
        self._is_busy = False
        self._calming: asyncio.TimerHandle | None = None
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
            agent_supervisor=mode.CrashingSupervisor,
            datadir=folder,
            store="memory://",
            table_standby_replicas=0,
            stream_buffer_maxsize=64,
            stream_wait_empty=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            key_serializer="raw",
            value_serializer="raw",
            web_enabled=False,
            loop=asyncio.get_running_loop(),
        )
        app.boot_strategy = _ConsumerOnly(app)
        consumer: Any = app.consumer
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
        app.agent(app.topic(self._input, allow_empty=True), name="fold")(self._agent)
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

    async def _agent(self, stream: StreamT[bytes]) -> None:
        async for event in stream.events():
            message = event.message
            entry = Entry(message.partition, message.offset, message.key, message.value)
            self._driver.deliver((entry,))
            self._poll_briskly(gathers=not self._is_urgent())

    async def _on_assigned(self, *_: Any, **__: Any) -> None:
        self._poll_briskly(gathers=False)

    def _poll_briskly(self, *, gathers: bool) -> None:
        """A long poll delays each step of a recovery, and any partition whose last records waited
        0.1 s for the event loop. A short one costs CPU, so it lasts only while there is work."""
        self._is_busy = True
        self._set_poll(BUSY_POLL_MS, _GATHERED_BYTES if gathers else 1)
        if self._calming is None:
            self._calm_down()

    def _calm_down(self) -> None:
        self._calming = None
        if self._is_busy:
            self._is_busy = False
            self._calming = asyncio.get_running_loop().call_later(_CALM_SECONDS, self._calm_down)
        else:
            self._set_poll(IDLE_POLL_MS, 1)

    def _set_poll(self, ms: int, least_bytes: int) -> None:
        # Faust has no setting for these. The last only wakes the fetcher to look around.
        fetcher = self._thread._consumer._fetcher
        fetcher._fetch_max_wait_ms, fetcher._fetch_min_bytes = ms, least_bytes
        fetcher._fetcher_timeout = IDLE_POLL_MS / 1000

    async def _on_recovered(self) -> None:
        assigned = self.app.consumer.assignment()
        await self._driver.own({tp.partition for tp in assigned if tp.topic == self._input})


async def run_in_faust(log: Log, access: Access, spec: FoldSpec, changelog: Topic) -> None:
    with tempfile.TemporaryDirectory(prefix="tokentape-faust-") as folder:
        while True:
            reason = await FaustHost(log, access, spec, changelog, folder).run()
            logger.warning("restarting Faust for %s: %r", spec.name, reason)
            await asyncio.sleep(_RESTART_SECONDS)


def _credentials(access: Access) -> CredentialsT | None:
    if access.username:
        return faust.SASLCredentials(
            username=access.username,
            password=access.password,
            mechanism=access.mechanism,
            ssl_context=access.tls,
        )
    return faust.SSLCredentials(access.tls) if access.tls else None
