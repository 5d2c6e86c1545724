"""Putting roles together into processes."""

import logging
import socket
from contextlib import aclosing
from typing import Any

from tokentape.models.engine import Engine
from tokentape.models.load import load_engine
from tokentape.schemas.settings import (
    EdgeSettings,
    EngineSettings,
    JobSettings,
    LogSettings,
    MonitorSettings,
    WorkerSettings,
)
from tokentape.streams.catalog import ModelTopics, register
from tokentape.streams.edge.server import bind, run_edge
from tokentape.streams.jobs.role import run_jobs
from tokentape.streams.log.base import Log
from tokentape.streams.process import Process
from tokentape.streams.processor.role import run_processor
from tokentape.streams.tasks import task_group, together
from tokentape.streams.worker.role import run_worker

logger = logging.getLogger(__name__)


def serve(
    log: LogSettings,
    monitor: MonitorSettings,
    engine: EngineSettings,
    worker: WorkerSettings,
    edge: EdgeSettings,
    jobs: JobSettings,
) -> None:
    process, listener = Process(log, monitor), bind(edge)
    process.check_log()
    loaded = load_engine(engine, shares_process=True)
    process.run(lambda opened: run_all(opened, log, loaded, worker, edge, listener, jobs))


def worker(
    log: LogSettings, monitor: MonitorSettings, engine: EngineSettings, worker: WorkerSettings
) -> None:
    process = Process(log, monitor)
    process.check_log()
    loaded = load_engine(engine, shares_process=False)
    process.run(lambda opened: run_worker(opened, loaded, worker, log))


def processor(log: LogSettings, monitor: MonitorSettings, jobs: JobSettings) -> None:
    process = Process(log, monitor)
    process.run(lambda opened: together(run_processor(opened), run_jobs(opened, jobs)))


def edge(log: LogSettings, monitor: MonitorSettings, edge: EdgeSettings) -> None:
    process, listener = Process(log, monitor), bind(edge)
    process.run(lambda opened: run_edge(opened, edge, log.data.expanduser(), listener))


async def run_all(
    log: Log,
    log_settings: LogSettings,
    engine: Engine[Any],
    worker: WorkerSettings,
    edge: EdgeSettings,
    listener: socket.socket,
    jobs: JobSettings | None = None,
) -> None:
    """Every role on one event loop, until cancelled."""
    topics = await register(log, engine.card.name, log_settings.partitions)
    ends = [(await log.bounds(topics.deltas, n))[1] for n in range(topics.partitions)]
    async with task_group() as roles:
        roles.create_task(run_worker(log, engine, worker, log_settings))
        roles.create_task(run_processor(log))
        roles.create_task(run_jobs(log, jobs or JobSettings()))
        # The edge comes last, so that the first request it answers can be served.
        await _first_ticks(log, topics, dict(enumerate(ends)))
        logger.info("serving %s", topics.model)
        await run_edge(log, edge, log_settings.data.expanduser(), listener)


async def _first_ticks(log: Log, topics: ModelTopics, ends: dict[int, int]) -> None:
    silent = set(ends)
    async with aclosing(log.follow(topics.deltas, ends)) as batches:
        async for batch in batches:
            silent.discard(batch[0].partition)
            if not silent:
                return
