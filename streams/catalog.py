"""The served models and their topics. Workers register a model; other roles discover it."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property

from tokentape.schemas.base import OperatorError, Value
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.ids import model_key
from tokentape.streams.log.base import FILLER_KEY, Entry, Log, LogUnavailable, Topic
from tokentape.streams.unreadable import set_aside

CATALOG = Topic("catalog", "compacted")


class ModelTopics(Value):
    """One model's topics. A response has the same partition number in all of them."""

    model: str
    partitions: int

    @cached_property
    def key(self) -> str:
        return model_key(self.model)

    @cached_property
    def stem(self) -> str:
        """Readable in Kafka's tools; the key keeps similar names apart."""
        readable = re.sub(r"[^a-z0-9]+", "-", self.model.lower())[-40:].strip("-")
        return f"{readable}-{self.key}"

    @cached_property
    def requests(self) -> Topic:
        return Topic(f"{self.stem}.requests", "retention")

    @cached_property
    def tokens(self) -> Topic:
        return Topic(f"{self.stem}.tokens", "retention")

    @cached_property
    def deltas(self) -> Topic:
        return Topic(f"{self.stem}.deltas", "retention")

    @cached_property
    def records(self) -> Topic:
        return Topic(f"{self.stem}.records", "compacted")


async def register(log: Log, model: str, partitions: int | None = None) -> ModelTopics:
    """Create or check a model's topics, and announce it."""
    wanted = ModelTopics(model=model, partitions=partitions or log.default_partitions)
    topics = ModelTopics(
        model=model, partitions=await log.ensure(wanted.requests, wanted.partitions)
    )
    if partitions not in (None, topics.partitions):
        raise OperatorError(
            f"{model} already has {topics.partitions} partitions, and response ids depend on that: "
            "drop --partitions, or use another --topic-prefix"
        )
    for topic in (topics.tokens, topics.deltas, topics.records):
        if (found := await log.ensure(topic, topics.partitions)) != topics.partitions:
            raise OperatorError(
                f"topic {topic.name} has {found} partitions, but needs {topics.partitions}"
            )
    await log.ensure(CATALOG, 1)
    await log.append(CATALOG, 0, encode(topics.to_json()), topics.key.encode())
    return topics


async def registered(log: Log) -> list[ModelTopics]:
    """The models registered so far."""
    await log.ensure(CATALOG, 1)
    models: dict[str, ModelTopics] = {}
    async for batch in log.read(CATALOG, 0, *await log.bounds(CATALOG, 0)):
        models.update((topics.key, topics) for topics in _decoded(batch))
    return list(models.values())


async def discover(log: Log) -> AsyncGenerator[ModelTopics, None]:
    """Each model once: those registered so far, then new ones as they come."""
    await log.ensure(CATALOG, 1)
    seen: set[str] = set()
    async with aclosing(log.follow(CATALOG, {0: 0})) as batches:
        async for batch in batches:
            for topics in _decoded(batch):
                if topics.key not in seen:
                    seen.add(topics.key)
                    yield topics


async def is_reachable(log: Log) -> bool:
    """Whether the log answers promptly, which is what makes a role ready."""
    try:
        async with asyncio.timeout(2):
            await log.bounds(CATALOG, 0)
    except (LogUnavailable, TimeoutError):
        return False
    return True


def _decoded(batch: list[Entry]) -> list[ModelTopics]:
    models = []
    for entry in batch:
        if entry.key == FILLER_KEY:
            continue
        with set_aside(CATALOG, entry):
            models.append(ModelTopics.model_validate(decode(entry.value)))
    return models
