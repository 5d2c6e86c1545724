"""A log in memory that does every wrong thing that the log interface allows."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass

from tokentape.streams.log.base import Entry, Log, LogUnavailable, check_write
from tokentape.streams.log.driver import run_plainly


@dataclass
class Risks:
    """The chance of each fault, each time that it could happen."""

    crash: float = 0
    """Just before or just after a durable effect."""
    pause: float = 0
    failed_write: float = 0
    failed_read: float = 0
    stale_snapshot: float = 0
    bad_delivery: float = 0
    """A fold's host drops a batch or repeats it, as Faust does."""


class Cluster:
    """What outlives a process: topics, snapshots and groups."""

    def __init__(self, rng, risks, partitions):
        self.rng, self.risks, self.partitions = rng, risks, partitions
        self.entries = defaultdict(list)
        self.snapshots = defaultdict(list)
        """Every one ever written, by fold and partition."""
        self.groups = defaultdict(list)
        self.faults = Counter()
        self._changes = defaultdict(asyncio.Event)

    def strikes(self, fault):
        if is_struck := self.rng.random() < getattr(self.risks, fault):
            self.faults[fault] += 1
        return is_struck

    def delay(self):
        return self.rng.choice((0, 0.001, 0.003, 0.02))

    def write(self, topic, partition, value, key=None):
        entries = self.entries[topic.name, partition]
        entries.append(Entry(partition, len(entries), key, value))
        self.announce(topic.name)
        return len(entries) - 1

    def announce(self, name):
        self._changes[name].set()
        self._changes[name].clear()

    async def change(self, name):
        await self._changes[name].wait()

    def set_member(self, group, member, is_in):
        members = self.groups[group]
        if (member in members) != is_in:
            (members.append if is_in else members.remove)(member)
            self.announce(group)


class Connection(Log):
    """One process's view of the cluster. Once it is dead or paused, nothing passes either way."""

    def __init__(self, cluster, on_crash=None):
        self.cluster, self.default_partitions = cluster, cluster.partitions
        self.is_dead = False
        self._on_crash = on_crash
        self._awake = asyncio.Event()
        self._awake.set()
        self._groups = set()
        self._writes = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._wire = self._loop.create_task(self._land_writes())

    def crash(self):
        if not self.is_dead:
            self.is_dead = True
            self._awake.clear()
            self._loop.call_later(self._session(), self._show_presence)
            self._on_crash()

    def pause(self):
        """For long enough, at times, to lose its partitions and wake as a stale owner."""
        if self._awake.is_set():
            self._awake.clear()
            self._loop.call_later(self._session(), self._show_presence)
            self._loop.call_later(self.cluster.rng.uniform(0, 2), self._wake)

    async def ensure(self, topic, partitions):
        return self.cluster.partitions

    async def send(self, topic, partition, value, key=None):
        check_write(topic, value, key)
        return await self._queue(lambda: self.cluster.write(topic, partition, value, key))

    async def bounds(self, topic, partition):
        end = len(self.cluster.entries[topic.name, partition])
        await self._travel(may_fail=True)
        return 0, end

    async def read(self, topic, partition, start, end):
        entries = self.cluster.entries[topic.name, partition]
        assert end <= len(entries), "a read beyond the end of the log"
        while start < end:
            await self._travel(may_fail=True)
            batch = entries[start : min(end, start + self.cluster.rng.choice((1, 5, 100)))]
            start += len(batch)
            yield batch

    async def follow(self, topic, starts):
        offsets, entries = dict(starts), self.cluster.entries
        while True:
            if behind := [n for n, at in offsets.items() if at < len(entries[topic.name, n])]:
                await self._travel()
                partition = self.cluster.rng.choice(behind)
                batch = entries[topic.name, partition][offsets[partition] :]
                offsets[partition] += len(batch)
                yield batch
            else:
                await self.cluster.change(topic.name)

    async def share(self, group, topic):
        self._groups.add(group)
        self._show_presence()
        members, last = self.cluster.groups[group], None
        try:
            while True:
                mine = last
                if self in members:
                    share = range(members.index(self), self.cluster.partitions, len(members))
                    mine = frozenset(share)
                if mine == last:
                    await self.cluster.change(group)
                    continue
                # Members hear of a change at different times, so two may own one partition.
                await asyncio.sleep(self.cluster.rng.uniform(0, 0.3))
                await self._awake.wait()
                yield (last := mine)
        finally:
            if not self.is_dead:
                self._groups.discard(group)
                self.cluster.set_member(group, self, False)

    async def run(self, spec):
        await run_plainly(_Host(self), spec, _Snapshots(self, spec.name))

    async def close(self):
        self._wire.cancel()

    async def _queue(self, effect):
        await self._awake.wait()
        result = self._loop.create_future()
        self._writes.put_nowait((effect, result))
        return result

    async def _land_writes(self):
        """In order. What a dead or paused process had sent may still land, late."""
        cluster = self.cluster
        while True:
            effect, result = await self._writes.get()
            await asyncio.sleep(cluster.delay())
            self._take_risks()
            if not self._awake.is_set() and cluster.rng.random() < 0.7:
                await self._awake.wait()
            has_failed = cluster.strikes("failed_write")
            offset = None if has_failed and cluster.rng.random() < 0.5 else effect()
            self._take_risks()
            if not self.is_dead:
                await self._awake.wait()
                if result.done():
                    continue
                if has_failed:
                    result.set_exception(LogUnavailable("a simulated write failure"))
                    result.exception()
                else:
                    result.set_result(offset)

    def _take_risks(self):
        if self._on_crash and not self.is_dead:
            if self.cluster.strikes("crash"):
                self.crash()
            elif self.cluster.strikes("pause"):
                self.pause()

    async def _travel(self, may_fail=False):
        await asyncio.sleep(self.cluster.delay())
        await self._awake.wait()
        if may_fail and self.cluster.strikes("failed_read"):
            raise LogUnavailable("a simulated read failure")

    def _session(self):
        return self.cluster.rng.uniform(0.05, 1)

    def _wake(self):
        if not self.is_dead:
            self._awake.set()
            self._show_presence()

    def _show_presence(self):
        for group in sorted(self._groups):
            self.cluster.set_member(group, self, self._awake.is_set())


class _Host:
    """The connection, with deliveries that a fold's driver must not trust."""

    def __init__(self, connection):
        self._connection = connection

    def __getattr__(self, name):
        return getattr(self._connection, name)

    async def follow(self, topic, starts):
        cluster = self._connection.cluster
        async for batch in self._connection.follow(topic, starts):
            for _ in range(cluster.rng.choice((0, 2)) if cluster.strikes("bad_delivery") else 1):
                yield batch


class _Snapshots:
    def __init__(self, connection, fold):
        self._connection, self._cluster, self._fold = connection, connection.cluster, fold

    def load(self, partition):
        saved = [None, *self._cluster.snapshots[self._fold, partition]]
        is_stale = len(saved) > 1 and self._cluster.strikes("stale_snapshot")
        return self._cluster.rng.choice(saved) if is_stale else saved[-1]

    async def save(self, partition, snapshot):
        saved = self._cluster.snapshots[self._fold, partition]
        await (await self._connection._queue(lambda: saved.append(snapshot)))
