"""Reading records back from the `records` topic, by the offsets of their pieces."""

from collections.abc import Iterable
from typing import cast

from tokentape.schemas.base import Json
from tokentape.schemas.codec import decode
from tokentape.schemas.records import Record
from tokentape.streams.log.base import Log, Topic

_GAP = 64
"""Reading through this many unwanted entries costs less than a second request to the log."""


async def read_values(
    log: Log, topic: Topic, partition: int, offsets: Iterable[int]
) -> dict[int, bytes]:
    """The values at these offsets. One that was compacted away is left out."""
    wanted = set(offsets)
    spans: list[list[int]] = []
    for offset in sorted(wanted):
        if spans and offset - spans[-1][1] < _GAP:
            spans[-1][1] = offset + 1
        else:
            spans.append([offset, offset + 1])
    return {
        entry.offset: entry.value
        for start, end in spans
        async for batch in log.read(topic, partition, start, end)
        for entry in batch
        if entry.offset in wanted and entry.value is not None
    }


def joined(values: dict[int, bytes], offsets: list[int]) -> bytes | None:
    """A record's bytes, if all its pieces were read."""
    if all(offset in values for offset in offsets):
        return b"".join(values[offset] for offset in offsets)
    return None


def decode_record(data: bytes) -> Record:
    return cast(Record, decode(data))


def request_of(record: Record) -> Json | None:
    """The `Submit` of a turn's record. The record of a note or a late ending has none."""
    kind, _, _, opening = record["deltas"][0]
    return cast(Json, opening["request"]) if kind == "opened" else None
