"""One damaged log entry must not stop its partition."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tokentape.streams.log.base import Entry, Topic
from tokentape.streams.metrics import UNREADABLE

logger = logging.getLogger(__name__)

MISSHAPEN = (ValueError, TypeError, LookupError)
"""What reading JSON of the wrong shape raises. Pydantic's errors are among them."""


def report_unreadable(topic: Topic, entry: Entry, error: Exception) -> None:
    UNREADABLE.labels(topic.name).inc()
    # The error's text may quote the entry, and content stays out of the logs.
    logger.error(
        "set aside an unreadable entry: %s[%d] offset %d (%s)",
        topic.name,
        entry.partition,
        entry.offset,
        type(error).__name__,
    )


@contextmanager
def set_aside(topic: Topic, entry: Entry) -> Iterator[None]:
    """Count and skip an entry that cannot be read. It stays on the log, to be looked at."""
    try:
        yield
    except MISSHAPEN as error:
        report_unreadable(topic, entry, error)
