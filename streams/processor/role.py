"""The processor role: the folds of every model, as models appear."""

from contextlib import aclosing

from tokentape.schemas.base import Json
from tokentape.streams.audit.ledger import sealer_spec
from tokentape.streams.catalog import ModelTopics, discover
from tokentape.streams.log.base import Fold, FoldSpec, Log
from tokentape.streams.processor.partition import PartitionProcessor
from tokentape.streams.tasks import task_group


def tape_fold(log: Log, topics: ModelTopics) -> FoldSpec:
    async def open_partition(partition: int, state: Json | None) -> Fold:
        return PartitionProcessor(log, topics, partition, state)

    return FoldSpec(f"{topics.stem}.processor", topics.tokens, open_partition)


async def run_processor(log: Log) -> None:
    """Run until cancelled."""
    async with task_group() as folds, aclosing(discover(log)) as models:
        async for topics in models:
            folds.create_task(log.run(tape_fold(log, topics)))
            folds.create_task(log.run(sealer_spec(log, topics)))
