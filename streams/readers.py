"""Readers that turn what a topic holds into what counts: no void frames, repeats or gaps.

Each decides from the log's order alone, so all readers of a partition agree.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import cast

from tokentape.schemas.codec import Unreadable, decode
from tokentape.schemas.deltas import DeltaFrame, Mark
from tokentape.schemas.tokens import Checkpoint, Frame
from tokentape.streams.log.base import Entry, Log, Topic
from tokentape.streams.unreadable import MISSHAPEN, report_unreadable, set_aside

_FRAME_SHAPE = {"at": int, "claim": int, "requests": int, "since": list, "entries": list}
_DELTA_FRAME_SHAPE = {"start": int, "end": int, "at": int, "requests": int, "groups": list}


def _check(value: dict[str, object], shape: dict[str, type]) -> None:
    for name, kind in shape.items():
        if type(value[name]) is not kind:
            raise Unreadable(f"{name} is not a {kind.__name__}")


@dataclass(slots=True)
class TapeReader:
    topic: Topic
    at: Checkpoint

    def take(self, entry: Entry) -> Frame | None:
        """The entry's frame, unless it is a claim, or void because a later claim stands."""
        _, claim, requests = self.at
        frame = None
        try:
            value = decode(entry.value)
            if value["type"] == "claim":
                claim = entry.offset
            else:
                _check(value, _FRAME_SHAPE)
                value["since"] = Checkpoint(*map(int, value["since"]))
                # A higher claim than the known one means that the claim itself has expired.
                if claim <= value["claim"] < entry.offset:
                    frame = cast(Frame, value)
                    claim, requests = frame["claim"], frame["requests"]
        except MISSHAPEN as error:
            report_unreadable(self.topic, entry, error)
        self.at = Checkpoint(entry.offset + 1, claim, requests)
        return frame


@dataclass(slots=True)
class DeltaReader:
    topic: Topic
    offset: int = 0
    """The next offset of `deltas`."""
    cursor: int = 0
    """The next tape offset whose deltas have not been taken."""

    @classmethod
    def at_mark(cls, topic: Topic, mark: Mark) -> "DeltaReader":
        return cls(topic, mark.deltas, mark.tape.offset)

    def take(self, entry: Entry) -> DeltaFrame | None:
        """The entry's frame, unless it is a repeat or follows a frame that was not delivered.

        A processor that lost a write starts again from its snapshot, which closes the gap.
        """
        try:
            value = decode(entry.value)
            _check(value, _DELTA_FRAME_SHAPE)
        except MISSHAPEN as error:
            # If it was a frame, nobody will publish it again, so the next may jump the gap.
            report_unreadable(self.topic, entry, error)
            return None
        frame = cast(DeltaFrame, value)
        if entry.offset > self.offset:  # What came before has expired, so nothing will close it.
            self.cursor = max(self.cursor, frame["start"])
        self.offset = entry.offset + 1
        if not frame["start"] <= self.cursor < frame["end"]:
            return None
        self.cursor = frame["end"]
        return frame


async def latest_mark(log: Log, deltas: Topic, partition: int) -> Mark:
    """Where to start reading so as to see every response that has no record yet."""
    async for entry in read_backwards(log, deltas, partition):
        with set_aside(deltas, entry):
            return Mark.of(decode(entry.value)["mark"])
    return Mark()


async def read_backwards(
    log: Log, topic: Topic, partition: int, end: int | None = None
) -> AsyncIterator[Entry]:
    """Entries from the newest to the oldest, for a caller that expects to stop early."""
    first, last = await log.bounds(topic, partition)
    end, window = last if end is None else end, 2
    while end > first:
        start = max(first, end - window)
        entries = [
            entry async for batch in log.read(topic, partition, start, end) for entry in batch
        ]
        for entry in reversed(entries):
            yield entry
        end, window = start, min(2 * window, 256)
