"""The worker role: a reign on each assigned partition, and one step loop for them all."""

import asyncio
import logging
from contextlib import aclosing
from typing import Any, cast

from tokentape.models.engine import Engine
from tokentape.schemas.settings import LogSettings, WorkerSettings
from tokentape.streams.catalog import register
from tokentape.streams.log.base import Log, LogUnavailable, ValueTooLarge
from tokentape.streams.metrics import CACHE_USE, OPEN_RESPONSES, OWNED_PARTITIONS, TAKEOVERS, TOKENS
from tokentape.streams.tasks import task_group, together
from tokentape.streams.worker.generation import Choice
from tokentape.streams.worker.recovery import take_over
from tokentape.streams.worker.reign import Reign, Worker
from tokentape.streams.worker.tape_writer import Deposed

logger = logging.getLogger(__name__)

RECLAIM_SECONDS = 1.0
"""Long enough for a worker that was paused to learn that the partition is no longer its own."""


async def run_worker(
    log: Log, engine: Engine[Any], settings: WorkerSettings, log_settings: LogSettings
) -> None:
    """Serve the engine's model until cancelled.

    There is nothing to drain: the next owner goes on from whatever reached the tape.
    """
    topics = await register(log, engine.card.name, log_settings.partitions)
    worker = Worker(log, topics, engine, settings)
    OPEN_RESPONSES.labels(topics.model).set_function(lambda: worker.open_responses)
    OWNED_PARTITIONS.labels(topics.model).set_function(lambda: len(worker.reigns))
    CACHE_USE.labels(topics.model).set_function(engine.cache_use)
    TAKEOVERS.labels(topics.model)  # Starts at 0: Prometheus misses a counter's first value.
    retention_ms = int(log_settings.retention_hours * 3_600_000)
    try:
        await together(_step(worker), _follow_assignments(worker, retention_ms))
    finally:
        await engine.close()


async def _step(worker: Worker) -> None:
    generated = TOKENS.labels(worker.topics.model, "generated")
    while True:
        tokens = 0
        for progress in await worker.engine.step():
            tokens += len(progress.ids)
            choice = cast(Choice, progress.key)
            choice.generations.advance(choice, progress)
        generated.inc(tokens)
        for reign in worker.reigns:
            reign.tape.end_step()
        for reign in list(worker.reigns):
            await reign.tape.room()
        await asyncio.sleep(0)  # Lets the frames leave before the next step is set up.


async def _follow_assignments(worker: Worker, retention_ms: int) -> None:
    owned: dict[int, asyncio.Task[None]] = {}
    assignments = worker.log.share(f"{worker.topics.stem}.workers", worker.topics.requests)
    # The reigns end before the group is left, so that the next owner's claim meets no stale frame.
    async with aclosing(assignments), task_group() as group:
        async for partitions in assignments:
            logger.info("worker partitions: %s", sorted(partitions))
            for partition in owned.keys() - partitions:
                owned.pop(partition).cancel()
            for partition in partitions - owned.keys():
                owned[partition] = group.create_task(_own(worker, partition, retention_ms))


async def _own(worker: Worker, partition: int, retention_ms: int) -> None:
    while True:
        try:
            await Reign(
                worker,
                partition,
                await take_over(worker.log, worker.topics, partition, retention_ms),
            ).run()
        except Deposed:
            logger.info("partition %d was claimed by another worker", partition)
        except (LogUnavailable, ValueTooLarge) as error:
            # The last frame may or may not have landed. Only the tape can say, after a new claim.
            logger.warning("partition %d waits for the log: %s", partition, error)
        await asyncio.sleep(RECLAIM_SECONDS)
