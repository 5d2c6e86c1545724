"""Runs folds on either log. The snapshot owns the offset.

A snapshot holds a fold's state together with the offset that the state reflects, and is written
only after the fold's output is confirmed. So any snapshot is a correct start, however old it is
and whoever wrote it. What a host delivers is only a shortcut: a repeat is skipped, and whatever
is missing is read from the log.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import aclosing, suppress
from typing import NamedTuple, Protocol

from tokentape.schemas.base import Json, OperatorError
from tokentape.schemas.codec import decode, encode
from tokentape.streams.clock import CHORE_GRACE_SECONDS, next_beat
from tokentape.streams.log.base import (
    FILLER_KEY,
    MAX_VALUE_BYTES,
    Entry,
    Fold,
    FoldSpec,
    Log,
    LogUnavailable,
)
from tokentape.streams.metrics import SKIPPED_SNAPSHOTS, UNREADABLE
from tokentape.streams.unreadable import MISSHAPEN

logger = logging.getLogger(__name__)

SNAPSHOT_SECONDS = 1.0
RETRY_SECONDS = 0.5
QUIET_SECONDS = 5.0
"""After this long with no delivery, ask the log: the last entry may be the one that was dropped."""
STOP_SECONDS = 1.0
"""How long a last snapshot may hold up a handover."""
INBOX_BYTES = 4 << 20
_ENTRY_OVERHEAD = 200


class SnapshotTable(Protocol):
    """One value per partition. The last write wins, even if it is the older one."""

    def load(self, partition: int) -> bytes | None: ...

    async def save(self, partition: int, snapshot: bytes) -> None: ...


class Snapshot(NamedTuple):
    offset: int
    state: Json | None


class PartitionDriver:
    """Keeps one partition's fold up to date, until `stop`."""

    def __init__(self, log: Log, spec: FoldSpec, partition: int, table: SnapshotTable) -> None:
        self._log = log
        self._spec = spec
        self._partition = partition
        self._table = table
        self._name = f"{spec.name}[{partition}]"
        self._inbox: deque[Entry] = deque()
        self._inbox_bytes = 0
        self._wake = asyncio.Event()
        self._stopping = False
        self._offset = 0
        self.saved_offset = 0
        self._save_at = 0.0
        self._was_oversized = False
        self._is_waiting = False

    def deliver(self, entry: Entry) -> None:
        """Never waits: a slow fold loses its oldest deliveries, and reads them when it is ready."""
        self._inbox.append(entry)
        self._inbox_bytes += _weight(entry)
        while self._inbox_bytes > INBOX_BYTES and len(self._inbox) > 1:
            self._take()
        self._wake.set()

    def stop(self) -> None:
        """Make `run` return after the entry in hand and a last snapshot."""
        self._stopping = True
        self._wake.set()

    async def run(self) -> None:
        while not self._stopping:
            try:
                await self._run_from_snapshot()
            except* LogUnavailable as errors:
                if not self._is_waiting:
                    logger.warning("%s waits for the log: %s", self._name, errors.exceptions[0])
                self._is_waiting = True
                if not self._stopping:
                    await asyncio.sleep(RETRY_SECONDS)

    async def _run_from_snapshot(self) -> None:
        self._offset, state = self._load()
        self.saved_offset = self._offset
        end = await self._end()
        if self._offset > end:
            raise OperatorError(
                f"the snapshot of {self._name} is at offset {self._offset}, but its input ends at "
                f"{end}: topic {self._spec.topic.name} has lost data or was made anew"
            )
        fold = await self._spec.open(self._partition, state)
        try:
            self._save_at = next_beat(SNAPSHOT_SECONDS)
            await self._read_up_to(fold, end)
            while not self._stopping:
                if self._inbox:
                    end = self._inbox[0].offset
                elif await self._wait(fold):
                    continue
                else:
                    end = await self._end()
                if end > self._offset:
                    if self._load().offset > self._offset:
                        return  # Another owner got further meanwhile: adopt its snapshot.
                    await self._read_up_to(fold, end)
                elif self._inbox and (entry := self._take()).offset == self._offset:
                    await self._apply(fold, entry)
            await self._save(fold)
        finally:
            await fold.close()

    async def _wait(self, fold: Fold) -> bool:
        """Wait for a delivery or for the next snapshot. False if all stayed quiet."""
        is_unsaved = self._offset != self.saved_offset
        deadline = self._save_at + CHORE_GRACE_SECONDS if is_unsaved else _now() + QUIET_SECONDS
        self._wake.clear()
        timer = asyncio.get_running_loop().call_at(deadline, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            timer.cancel()
        if self._inbox or self._stopping:
            return True
        if is_unsaved:
            await self._save(fold)
        return is_unsaved

    async def _read_up_to(self, fold: Fold, end: int) -> None:
        if end <= self._offset:
            return
        missing = self._log.read(self._spec.topic, self._partition, self._offset, end)
        async with aclosing(missing) as batches:
            async for batch in batches:
                for entry in batch:
                    if self._stopping:
                        return
                    await self._apply(fold, entry)
        self._offset = end  # The rest has expired or was compacted away.

    async def _apply(self, fold: Fold, entry: Entry) -> None:
        if entry.key != FILLER_KEY:
            await fold.apply(entry)
        self._offset = entry.offset + 1
        if _now() >= self._save_at:
            await self._save(fold)

    async def _save(self, fold: Fold) -> None:
        snapshot = encode({"offset": self._offset, "state": await fold.snapshot()})
        is_oversized = len(snapshot) > MAX_VALUE_BYTES
        if not is_oversized:
            await self._table.save(self._partition, snapshot)
        else:
            SKIPPED_SNAPSHOTS.labels(self._spec.name).inc()
            if not self._was_oversized:
                logger.warning(
                    "%s holds %d bytes of state, too much to save: a restart will replay more",
                    self._name,
                    len(snapshot),
                )
        self._was_oversized, self._is_waiting = is_oversized, False
        self.saved_offset = self._offset
        self._save_at = next_beat(SNAPSHOT_SECONDS)

    def _load(self) -> Snapshot:
        if (data := self._table.load(self._partition)) is not None:
            try:
                value = decode(data)
                return Snapshot(int(value["offset"]), value["state"])
            except MISSHAPEN:
                UNREADABLE.labels(f"{self._spec.name}.snapshots").inc()
                logger.error("set aside an unreadable snapshot of %s", self._name)
        return Snapshot(0, None)

    async def _end(self) -> int:
        return (await self._log.bounds(self._spec.topic, self._partition))[1]

    def _take(self) -> Entry:
        entry = self._inbox.popleft()
        self._inbox_bytes -= _weight(entry)
        return entry


class FoldDriver:
    """A driver for each partition that this process owns. A host tells it which those are."""

    def __init__(self, log: Log, spec: FoldSpec, table: SnapshotTable) -> None:
        self._log = log
        self._spec = spec
        self._table = table
        self._drivers: dict[int, PartitionDriver] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._is_closed = False
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Raises the first error of a fold, and never completes otherwise."""

    def deliver(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if driver := self._drivers.get(entry.partition):
                driver.deliver(entry)

    def saved_offsets(self) -> dict[int, int]:
        return {partition: driver.saved_offset for partition, driver in self._drivers.items()}

    async def take_on(self, partitions: Collection[int]) -> dict[int, int]:
        """Own these, and say where deliveries should start. The drivers read what came before."""
        ends: dict[int, int] = {}
        for partition in partitions:
            while partition not in ends:
                try:
                    _, ends[partition] = await self._log.bounds(self._spec.topic, partition)
                except LogUnavailable:
                    await asyncio.sleep(RETRY_SECONDS)
        await self.own(partitions)
        return ends

    async def own(self, partitions: Collection[int]) -> None:
        """Start the new partitions, and stop the others after a last snapshot."""
        for partition in partitions:
            if partition not in self._drivers and not self._is_closed:
                driver = PartitionDriver(self._log, self._spec, partition, self._table)
                self._drivers[partition] = driver
                task = asyncio.create_task(driver.run(), name=f"{self._spec.name}[{partition}]")
                task.add_done_callback(self._report)
                self._tasks[partition] = task
        leaving = []
        for partition in self._drivers.keys() - set(partitions):
            self._drivers.pop(partition).stop()
            leaving.append(self._tasks.pop(partition))
        with suppress(TimeoutError):  # The next owner replays a little more.
            async with asyncio.timeout(STOP_SECONDS):
                await asyncio.gather(*leaving, return_exceptions=True)

    async def close(self) -> None:
        self._is_closed = True
        await self.own(())

    def _report(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)


async def run_plainly(log: Log, spec: FoldSpec, table: SnapshotTable) -> None:
    """Host a fold on nothing but the log's own `share` and `follow`."""
    driver = FoldDriver(log, spec, table)

    async def feed(partitions: frozenset[int]) -> None:
        async with aclosing(log.follow(spec.topic, await driver.take_on(partitions))) as batches:
            async for batch in batches:
                driver.deliver(batch)

    async def follow_share() -> None:
        async with aclosing(log.share(spec.name, spec.topic)) as shares:
            partitions = await anext(shares)
            while True:
                async with asyncio.TaskGroup() as tasks:
                    feeding = tasks.create_task(feed(partitions))
                    partitions = await anext(shares)
                    feeding.cancel()

    host = asyncio.create_task(follow_share())
    try:
        done, _ = await asyncio.wait([host, driver.failure], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        # Snapshots come first, so that the next owner finds them.
        try:
            await driver.close()
        finally:
            host.cancel()
            await asyncio.wait([host])


def _now() -> float:
    return asyncio.get_running_loop().time()


def _weight(entry: Entry) -> int:
    return _ENTRY_OVERHEAD + len(entry.value or b"")
