"""Writing one partition of the tape under one claim."""

import asyncio
from contextlib import suppress
from typing import Any

import orjson

from tokentape.schemas.codec import encode
from tokentape.schemas.tokens import TICK_SECONDS, Checkpoint, Event, Frame, Run
from tokentape.streams.clock import next_beat, now_ms
from tokentape.streams.log.base import Log, Topic
from tokentape.streams.readers import TapeReader

FULL_FRAME_BYTES = 1 << 20
FRAME_SECONDS, BURST_SECONDS = 0.002, 0.03
"""Past a short burst, steps that come faster than this share frames, which cost far more."""
# Generous estimates, since measuring a run would mean encoding it twice.
RUN_BYTES, TOKEN_BYTES, LOGPROBS_BYTES = 80, 30, 2000


class Deposed(Exception):
    """Another claim stands on the partition, so this writer's frames are void."""


def encode_event(event: Event) -> bytes:
    return event.model_dump_json(exclude_none=True).encode()


class TapeWriter:
    """Gathers entries into frames and keeps one frame in flight.

    With a second frame in flight, a lost write could leave a hole in a response. With one, a
    frame goes out at once at low load, and frames grow by themselves when the log is slow.
    """

    def __init__(
        self, log: Log, topic: Topic, partition: int, at: Checkpoint, pins: dict[str, Checkpoint]
    ) -> None:
        self._log, self._topic, self._partition = log, topic, partition
        self._standing = at
        """The tape up to here is known to stand."""
        self._pins = dict(sorted(pins.items(), key=lambda pin: pin[1]))
        """Where each open response began, oldest first, by the frames that stand."""
        self._pin_changes: list[tuple[str, bool]] = []
        self._entries: list[Any] = []
        self._bytes = 0
        self._is_due, self._has_room = asyncio.Event(), asyncio.Event()
        self._has_room.set()
        self._written = asyncio.Event()
        """Set once the entries now being gathered stand."""
        self.requests = at.requests
        """Move this together with the entries that reflect a request, with no await between."""

    def write(self, event: bytes) -> None:
        self._add(orjson.Fragment(event), len(event))
        self._is_due.set()

    def write_with_step(self, event: bytes) -> None:
        """Spare the event a frame of its own, which costs every later role a round trip."""
        self._add(orjson.Fragment(event), len(event))

    def write_run(self, run: Run) -> None:
        self._add(run, RUN_BYTES + len(run[4]) * (LOGPROBS_BYTES if run[6] else TOKEN_BYTES))

    def end_step(self) -> None:
        if self._entries:
            self._is_due.set()

    def pin(self, name: str) -> None:
        """Make takeovers read the tape from the frame now being gathered."""
        self._pin_changes.append((name, True))

    def unpin(self, name: str) -> None:
        self._pin_changes.append((name, False))

    async def room(self) -> None:
        await self._has_room.wait()

    async def flush(self) -> None:
        """Wait until all that was written stands on the tape."""
        self._is_due.set()
        await self._written.wait()

    async def run(self) -> None:
        """Raises `Deposed`, or the log's error; after either, only a new claim can go on."""
        now, paced = asyncio.get_running_loop().time, 0.0
        try:
            while True:
                await self._send_frame()
                paced = max(paced, now() - BURST_SECONDS) + FRAME_SECONDS
                if paced > now() and self._has_room.is_set():
                    await asyncio.sleep(paced - now())
                if not self._is_due.is_set():
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(next_beat(TICK_SECONDS)):
                            await self._is_due.wait()
        finally:
            self._has_room.set()

    def _add(self, entry: object, size: int) -> None:
        self._entries.append(entry)
        self._bytes += size
        if self._bytes > FULL_FRAME_BYTES:
            self._is_due.set()
            self._has_room.clear()

    async def _send_frame(self) -> None:
        before = self._standing
        frame = Frame(
            type="frame",
            at=now_ms(),
            claim=before.claim,
            requests=self.requests,
            since=next(iter(self._pins.values()), before),
            entries=self._entries,
        )
        pin_changes, written = self._pin_changes, self._written
        self._entries, self._bytes, self._pin_changes, self._written = [], 0, [], asyncio.Event()
        self._is_due.clear()
        self._has_room.set()

        offset = await self._log.append(self._topic, self._partition, encode(frame))
        if offset != before.offset:
            await self._check_strangers(offset)
        for name, is_pinned in pin_changes:
            if is_pinned:
                self._pins.setdefault(name, before)
            else:
                self._pins.pop(name, None)
        self._standing = Checkpoint(offset + 1, before.claim, frame["requests"])
        written.set()

    async def _check_strangers(self, end: int) -> None:
        """Someone else wrote before our frame: a stale owner, which is harmless, or a new one."""
        reader = TapeReader(self._topic, self._standing)
        async for batch in self._log.read(self._topic, self._partition, reader.at.offset, end):
            for entry in batch:
                reader.take(entry)
        if reader.at.claim != self._standing.claim or reader.at.offset != end:
            raise Deposed
