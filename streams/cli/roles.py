"""The commands that run the service."""

from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import (
    EdgeSettings,
    EngineSettings,
    JobSettings,
    LogSettings,
    MonitorSettings,
    WorkerSettings,
)
from tokentape.streams.cli.options import with_settings


@with_settings
def serve(
    engine: EngineSettings,
    log: LogSettings,
    edge: EdgeSettings,
    worker: WorkerSettings,
    jobs: JobSettings,
    monitor: MonitorSettings,
) -> None:
    """Run every role in one process, on the embedded log unless --kafka is given."""
    from tokentape.streams import launch

    launch.serve(log, monitor, engine, worker, edge, jobs)


@with_settings
def worker(
    engine: EngineSettings, log: LogSettings, worker: WorkerSettings, monitor: MonitorSettings
) -> None:
    """Run a worker on Kafka: it loads the model and writes raw tokens."""
    from tokentape.streams import launch

    launch.worker(_on_kafka(log), monitor, engine, worker)


@with_settings
def processor(log: LogSettings, jobs: JobSettings, monitor: MonitorSettings) -> None:
    """Run a processor on Kafka: it parses tokens, archives responses and runs batch jobs."""
    from tokentape.streams import launch

    launch.processor(_on_kafka(log), monitor, jobs)


@with_settings
def edge(log: LogSettings, edge: EdgeSettings, monitor: MonitorSettings) -> None:
    """Run an edge on Kafka: it serves HTTP, SSE and websockets."""
    from tokentape.streams import launch

    launch.edge(_on_kafka(log), monitor, edge)


def _on_kafka(log: LogSettings) -> LogSettings:
    if not log.kafka:
        raise OperatorError(
            "a single role needs --kafka HOST:PORT; `tokentape serve` runs them all without Kafka"
        )
    return log
