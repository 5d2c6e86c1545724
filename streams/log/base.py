"""The log interface. Every role is written against this and nothing else."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from tokentape.schemas.base import Json

MAX_VALUE_BYTES = 16 << 20

FILLER_KEY = b"-"
"""Kafka compacts a quiet topic only after one more write, so the log deletes this key now and
then. Readers of a compacted topic pass over it."""


class LogUnavailable(Exception):
    """The broker is away or the disk is full. A write that raises this may still have landed."""


class ValueTooLarge(ValueError):
    """A value over `MAX_VALUE_BYTES`. Nothing was written."""


@dataclass(frozen=True, slots=True)
class Topic:
    name: str
    """Without the deployment's prefix, which the log adds."""
    kept: Literal["retention", "compacted", "forever"]
    """For the configured time, until its key is written again or deleted, or for ever."""


def check_write(topic: Topic, value: bytes | None, key: bytes | None) -> None:
    if value is not None and len(value) > MAX_VALUE_BYTES:
        raise ValueTooLarge(f"a value of {len(value)} bytes is over the limit of {MAX_VALUE_BYTES}")
    if key is None and (value is None or topic.kept == "compacted"):
        raise ValueError(f"this write to {topic.name} needs a key")


class Entry(NamedTuple):
    partition: int
    offset: int
    """Counts from 0 with no holes, except where entries expired or were compacted away."""
    key: bytes | None
    value: bytes | None
    """None deletes the key from a compacted topic."""


class Fold(Protocol):
    """A consumer of one partition whose state survives its process.

    It gets each entry that the log still holds once, in order, from where its state left off.
    The state may be old, so what it publishes must be safe to publish again.
    """

    async def apply(self, entry: Entry) -> None: ...

    async def snapshot(self) -> Json:
        """Wait until all that it published is on the log, then return its state."""

    async def close(self) -> None:
        """Called when the partition moves away, or after a failure. The fold is not used again."""


@dataclass(frozen=True, slots=True)
class FoldSpec:
    name: str
    """Names the group that shares the partitions, and the table of their snapshots."""
    topic: Topic
    open: Callable[[int, Json | None], Awaitable[Fold]]
    """Makes the fold of a partition from its last snapshot, if there is one."""
    is_urgent: Callable[[], bool] = lambda: True
    """While false, entries may gather for a fraction of a second, which costs far less."""


class Log(Protocol):
    default_partitions: int

    async def ensure(self, topic: Topic, partitions: int) -> int:
        """Create the topic if need be, check its settings, and return its real partition count."""

    async def send(
        self, topic: Topic, partition: int, value: bytes | None, key: bytes | None = None
    ) -> Awaitable[int]:
        """Queue a value behind those sent before. The result gives its offset once it is durable.

        Waits while the send buffer is full. Either step may raise `LogUnavailable`.
        """

    async def append(
        self, topic: Topic, partition: int, value: bytes | None, key: bytes | None = None
    ) -> int:
        return await (await self.send(topic, partition, value, key))

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        """The first offset still held, and the one after the last acknowledged value."""

    def read(
        self, topic: Topic, partition: int, start: int, end: int
    ) -> AsyncGenerator[list[Entry], None]:
        """What is still held from `start` up to `end`, which is within bounds, in batches.

        Cheap enough to call several times a second. May raise `LogUnavailable`.
        """

    def follow(self, topic: Topic, starts: Mapping[int, int]) -> AsyncGenerator[list[Entry], None]:
        """Batches from these partitions and offsets on, for ever, waiting out any outage.

        A batch is from one partition. An expired start moves to the first offset still held.
        """

    def share(self, group: str, topic: Topic) -> AsyncGenerator[frozenset[int], None]:
        """This member's partitions, at first and whenever they change. Closing leaves the group.

        A paused member can be wrong for a while, so ownership needs its own fencing.
        """

    async def run(self, spec: FoldSpec) -> None:
        """Run a fold on this process's share of the partitions until cancelled.

        After `LogUnavailable` a fold is reopened from its snapshot; other errors are raised.
        """

    async def close(self) -> None: ...
