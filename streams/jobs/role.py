"""The job runner, which is part of the processor role."""

from contextlib import aclosing

from tokentape.schemas.base import Json
from tokentape.schemas.settings import JobSettings
from tokentape.streams.catalog import ModelTopics, discover
from tokentape.streams.jobs.board import Board
from tokentape.streams.jobs.fold import JobFold
from tokentape.streams.jobs.janitor import Janitor
from tokentape.streams.log.base import Fold, FoldSpec, Log
from tokentape.streams.tasks import task_group

WINDOW = 256
ALL_WINDOWS = 1024
"""Half of what a worker holds by default, so that one with every partition has room for live
requests."""


def job_fold(board: Board, topics: ModelTopics, settings: JobSettings) -> FoldSpec:
    window = settings.batch_window or max(1, min(WINDOW, ALL_WINDOWS // topics.partitions))

    folds: dict[int, JobFold] = {}

    async def open_partition(partition: int, state: Json | None) -> Fold:
        folds[partition] = JobFold(board, topics, partition, window)
        return await folds[partition].open(state)

    def has_jobs() -> bool:
        return any(fold.has_jobs for fold in folds.values())

    return FoldSpec(f"{topics.stem}.jobs", topics.deltas, open_partition, is_urgent=has_jobs)


async def run_jobs(log: Log, settings: JobSettings) -> None:
    """Run until cancelled."""
    board = Board(log)
    async with task_group() as tasks, aclosing(discover(log)) as models:
        tasks.create_task(board.run())
        tasks.create_task(Janitor(board).run())
        async for topics in models:
            tasks.create_task(log.run(job_fold(board, topics, settings)))
