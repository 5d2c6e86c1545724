import asyncio
import inspect
from contextlib import asynccontextmanager

from tokentape.streams.log.base import FoldSpec, Topic

EVENTS = Topic("events", "retention")
STATES = Topic("states", "compacted")


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (await met if inspect.isawaitable(met := condition()) else met):
            await asyncio.sleep(0.02)


async def held(log, topic, partition=0, start=0):
    _, end = await log.bounds(topic, partition)
    return [entry async for batch in log.read(topic, partition, start, end) for entry in batch]


@asynccontextmanager
async def running(coroutine):
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(coroutine)
        yield task
        task.cancel()


class Collector:
    """A fold whose state is every value that it was given."""

    def __init__(self, state):
        self.restored = list(state["values"]) if state else None
        self.values = list(self.restored or [])
        self.is_closed = False

    async def apply(self, entry):
        self.values.append(entry.value and entry.value.decode())

    async def snapshot(self):
        return {"values": self.values}

    async def close(self):
        self.is_closed = True


class Collectors:
    """The folds that one member opened."""

    def __init__(self, topic=EVENTS, kind=Collector, name="collect"):
        self.opened = []
        self._latest = {}
        self._kind = kind
        self.spec = FoldSpec(name, topic, self._open)

    async def _open(self, partition, state):
        self._latest[partition] = fold = self._kind(state)
        self.opened.append(fold)
        return fold

    def values(self):
        return {key: fold.values for key, fold in self._latest.items() if not fold.is_closed}
