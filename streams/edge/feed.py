"""A subscription to many responses: a conversation, a batch, all tool calls, or everything.

Within a partition, events are ordered by their frame's tape offset, their response's id and their
number. Records keep those offsets, so the order is the same live and replayed, on every edge.
A cursor is the last event sent from each partition.
"""

import asyncio
import heapq
import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from tokentape.schemas.api.subscriptions import Subscribe
from tokentape.schemas.base import Failure, Json, Refusal
from tokentape.schemas.ids import Place
from tokentape.streams.edge.context import Edge
from tokentape.streams.edge.errors import error_event
from tokentape.streams.edge.link import Link, socket_frames
from tokentape.streams.edge.partition import Partition
from tokentape.streams.edge.render import Dialect, render
from tokentape.streams.edge.render.responses import sse
from tokentape.streams.edge.transcript import Subject, Transcript
from tokentape.streams.metrics import INTERRUPTED, SUBSCRIBERS

_MOST_FRAMES_QUEUED = 1024
"""A feed that falls further behind goes back to replaying from its cursor."""
_STEPS_AT_ONCE = 64
_POINT = re.compile(r"([0-9a-f]{8})([0-9a-f]{3})\.(\d{1,18})\.([0-9a-f]{24}|z)\.(\d{1,18})")


class Point(NamedTuple):
    offset: int = 0
    response: str = "z"
    """What tells its id from others on the partition. `z` comes after all of them."""
    number: int = 0


def _spell(place: Place, point: Point) -> str:
    return f"{place.model_key}{place.partition:03x}.{point.offset}.{point.response}.{point.number}"


def _read_cursor(cursor: str) -> dict[Place, Point]:
    points = {}
    for text in cursor.split("_") if cursor else ():
        if not (match := _POINT.fullmatch(text)):
            raise Refusal("cursor: this is not a cursor that an event gave.", param="cursor")
        points[Place(match[1], int(match[2], 16))] = Point(int(match[3]), match[4], int(match[5]))
    return points


class Feed:
    def __init__(
        self, edge: Edge, subject: Subject, asked: Subscribe, link: Link, extra: bytes
    ) -> None:
        self._edge, self._subject, self._asked = edge, subject, asked
        self._link, self._extra = link, extra
        self._dialect: Dialect = "deltas" if asked.deltas else "responses"
        self._seeks_now = asked.cursor == "now"
        self._points = {} if self._seeks_now else _read_cursor(asked.cursor or "")
        self._frames: deque[tuple[Place, int, list[Transcript]]] = deque()
        self._has_overflowed = False
        self._news = asyncio.Event()
        self._task = asyncio.current_task()
        self._steps = 0

    @property
    def cursor(self) -> str:
        if self._seeks_now:  # An empty cursor would resume from the beginning.
            return "now"
        return "_".join(_spell(place, point) for place, point in self._points.items())

    async def run(self) -> None:
        """Until cancelled."""
        feeds = self._edge.hub.feeds
        feeds.setdefault(self._subject, set()).add(self._announce)
        self._link.subscribers.add(self)
        SUBSCRIBERS.inc()
        try:
            await self._catch_up(is_first=True)
            if self._asked.caught_up or self._asked.snapshot:
                self._say({"type": "response.caught_up", "cursor": self.cursor})
            while True:
                await self._follow()
                await self._catch_up(is_first=False)
        finally:
            SUBSCRIBERS.dec()
            self._link.subscribers.discard(self)
            feeds[self._subject].remove(self._announce)
            if not feeds[self._subject]:
                del feeds[self._subject]

    def advance(self) -> None:
        """Its task waits on the link by itself."""

    def fail(self, failure: Failure) -> None:
        INTERRUPTED.labels(failure.code).inc()
        self._say({**error_event(failure), "cursor": self.cursor})
        self.stop()

    def stop(self) -> None:
        self._link.subscribers.discard(self)
        if self._task:
            self._task.cancel()

    def _announce(self, partition: Partition, transcripts: list[Transcript]) -> None:
        if len(self._frames) >= _MOST_FRAMES_QUEUED:
            self._frames.clear()
            self._has_overflowed = True
        if not self._has_overflowed:
            self._frames.append((partition.place, partition.position, transcripts))
        self._news.set()

    async def _follow(self) -> None:
        while not self._has_overflowed:
            if self._frames:
                place, offset, transcripts = self._frames.popleft()
                for transcript in transcripts:
                    await self._send(place, offset, transcript)
            else:
                self._news.clear()
                await self._news.wait()

    async def _catch_up(self, *, is_first: bool) -> None:
        partitions = await self._edge.hub.ready_partitions()
        # From here to the first wait is one instant: the queue goes on where these heads end.
        self._frames.clear()
        self._has_overflowed = False
        heads = {partition.place: Point(partition.position) for partition in partitions}
        if self._seeks_now:
            self._points, self._seeks_now = heads, False
            return
        sources = [self._responses(each, each.position, self._held(each)) for each in partitions]
        if is_first and self._asked.snapshot:
            for source, head in zip(sources, heads.values(), strict=True):
                async for transcript in source:
                    await self._send_snapshot(transcript, head.offset)
            self._points |= {p: max(head, self._point(p)) for p, head in heads.items()}
        else:
            await self._replay(
                {
                    place: _in_order(source, self._point(place).offset, head.offset)
                    for source, (place, head) in zip(sources, heads.items(), strict=True)
                }
            )

    def _point(self, place: Place) -> Point:
        return self._points.get(place, Point())

    def _held(self, partition: Partition) -> dict[str, Transcript]:
        return {
            held.id: held
            for held in partition.memory.held.values()
            if held.deltas and held.is_retrievable and self._subject in held.subjects
        }

    async def _responses(
        self, partition: Partition, head: int, held: dict[str, Transcript]
    ) -> AsyncIterator[Transcript]:
        """Those that began by `head` and did not end before the cursor, as they began."""
        tenant, kind, name = self._subject
        since = self._point(partition.place).offset
        stored = self._edge.archive.stored(
            tenant,
            partition.place,
            conversation=name if kind == "conversation" else None,
            batch=name if kind == "batch" else None,
            with_calls=kind == "tool_calls",
            since=since,
        )
        starts = heapq.merge(
            sorted((each.offsets[0], each.id) for each in held.values()),
            ((each.start, each.id) for each in stored if each.id not in held),
        )
        for start, response_id in starts:
            if start > head:
                return
            transcript = held.get(response_id) or await partition.load(response_id)
            if transcript and transcript.offsets[-1] >= since:
                yield transcript

    async def _replay(self, sources: dict[Place, AsyncIterator[tuple[int, Transcript]]]) -> None:
        """Partitions have no common order, so the one with the oldest response goes next."""
        upcoming = {place: await anext(source, None) for place, source in sources.items()}
        steps = {place: step for place, step in upcoming.items() if step}
        while steps:
            place = min(steps, key=lambda place: steps[place][1].request["at"])
            await self._send(place, *steps.pop(place))
            if step := await anext(sources[place], None):
                steps[place] = step

    async def _send(self, place: Place, offset: int, transcript: Transcript) -> None:
        await self._room()
        if transcript.lost:
            return
        renderer, last = transcript.rendered(self._dialect), self._point(place)
        for number in transcript.events_at(self._dialect, offset):
            point = Point(offset, transcript.id[-24:], number)
            wanted = self._subject.kind != "tool_calls" or number in renderer.call_events
            if wanted and point > last:
                self._points[place] = point
                fields = f',"response_id":"{transcript.id}","cursor":"{self.cursor}"'.encode()
                self._link.write(socket_frames(fields + self._extra, [renderer.events[number]]))

    async def _send_snapshot(self, transcript: Transcript, head: int) -> None:
        await self._room()
        if not transcript.lost:
            past = render(transcript.deltas[: bisect_right(transcript.offsets, head)], "responses")
            fields = {"response_id": transcript.id, "sequence_number": len(past.events) - 1}
            self._say({"type": "response.snapshot", "response": past.reply(), **fields})

    async def _room(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_AT_ONCE == 0:
            await asyncio.sleep(0)
        await self._link.drained()

    def _say(self, event: Json) -> None:
        self._link.write(socket_frames(self._extra, [sse(event)]))


async def _in_order(
    responses: AsyncIterator[Transcript], since: int, head: int
) -> AsyncIterator[tuple[int, Transcript]]:
    """Each frame of each response, in the partition's order. Only overlapping ones are held."""
    heap: list[tuple[int, str, Transcript]] = []

    def push(transcript: Transcript, offset: int) -> None:
        index = bisect_left(transcript.offsets, offset)
        if index < len(transcript.offsets) and transcript.offsets[index] <= head:
            heapq.heappush(heap, (transcript.offsets[index], transcript.id, transcript))

    def before(limit: int) -> Iterator[tuple[int, Transcript]]:
        while heap and heap[0][0] < limit:
            offset, _, transcript = heapq.heappop(heap)
            push(transcript, offset + 1)
            yield offset, transcript

    async for transcript in responses:
        for step in before(transcript.offsets[0]):
            yield step
        push(transcript, since)
    for step in before(head + 1):
        yield step
