"""Opens the log that the settings name."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.base import Log
from tokentape.streams.log.embedded import EmbeddedLog


@asynccontextmanager
async def open_log(settings: LogSettings) -> AsyncIterator[Log]:
    """Kafka if `settings.kafka` is set, else the embedded log. May raise `OperatorError`."""
    log: Log
    if settings.kafka:
        # The embedded server starts sooner without aiokafka.
        from tokentape.streams.log.kafka.log import KafkaLog

        log = await KafkaLog.connect(settings)
    else:
        log = EmbeddedLog(settings)
    try:
        yield log
    finally:
        await log.close()
