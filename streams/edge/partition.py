"""Following one partition, and finding a response in it.

A response is in one of three places, and moves only forward: in `requests` until a worker opens
it, in memory until its last record is indexed, and in `records` from then on.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from tokentape.schemas.base import Failure, Json, Refusal
from tokentape.schemas.codec import encode
from tokentape.schemas.deltas import DeltaFrame, Group, Mark
from tokentape.schemas.ids import Place
from tokentape.schemas.requests import Request, Submit
from tokentape.streams.audit.archive import Archive
from tokentape.streams.catalog import ModelTopics
from tokentape.streams.edge.errors import failure_of, not_found
from tokentape.streams.edge.memory import Memory
from tokentape.streams.edge.transcript import AT_REST, Transcript
from tokentape.streams.edge.unopened import Unopened
from tokentape.streams.log.base import Entry, Log, LogUnavailable
from tokentape.streams.metrics import LAG
from tokentape.streams.readers import DeltaReader, latest_mark
from tokentape.streams.unreadable import MISSHAPEN

PATIENCE_SECONDS = 10.0
"""How long a request waits for the log, or for this edge to catch up with it."""
_FRESHNESS_SECONDS = 2.0

_DELTAS_LOST = Failure(
    status=500, code="deltas_lost", message="Some of this response is no longer on the log."
)
_KEY_SPENT = Failure(
    status=409,
    code="idempotency_key_spent",
    message="A response with this Idempotency-Key was made before, and was not stored.",
)
_OVERTAKEN = Failure(status=503, code="not_opened", message="No worker took this up. Try again.")


@asynccontextmanager
async def patience() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            yield
    except TimeoutError:
        message = "This edge is waiting for the log. Try again shortly."
        raise Refusal(message, status=503, code="log_unavailable") from None


class Partition:
    def __init__(
        self,
        log: Log,
        archive: Archive,
        topics: ModelTopics,
        number: int,
        announce: Callable[["Partition", list[Transcript]], None],
    ) -> None:
        self._log, self._archive, self._announce = log, archive, announce
        self.topics, self.place = topics, Place(topics.key, number)
        self.position = 0
        """The `end` of the last frame taken."""
        self.requests = 0
        """The frames taken reflect every request before this offset."""
        self.heard = 0.0
        """When the last frame came, which took a live worker and a live processor."""
        self.memory = Memory()
        self.caught_up = asyncio.Event()
        """What `deltas` held at the start has been taken."""
        self.ready = asyncio.Event()
        """Whatever is older than that is in the index."""
        self._reader = DeltaReader(topics.deltas)
        self._offset = self._backlog_end = self._backlog_position = self._records_needed = 0
        self._mark = Mark()
        self._indexed = 0
        """What happened up to this tape offset is in the index, or never will be."""
        self._gap = 0
        """The tape offset at which the deltas last went on after some had expired unread."""
        self._progress = asyncio.Event()
        self._unopened = Unopened(log, topics.requests, number)
        self._strays: dict[str, list[tuple[Group, int]]] = {}
        """Groups of tool loops that began before this edge did."""
        self._lag = LAG.labels(topics.model, "edge")

    async def begin(self) -> int:
        """Find the offset of `deltas` to read from."""
        mark = await latest_mark(self._log, self.topics.deltas, self.place.partition)
        first, end = await self._log.bounds(self.topics.deltas, self.place.partition)
        # Not the mark's own figure: once every frame has expired, there is no mark to give one.
        _, self._records_needed = await self._log.bounds(self.topics.records, self.place.partition)
        self._reader = DeltaReader.at_mark(self.topics.deltas, mark)
        self.position, self.requests = mark.tape.offset, mark.tape.requests
        self._offset, self._backlog_end = max(mark.deltas, first), end
        self._note_progress()
        return self._offset

    async def follow_index(self) -> None:
        await self.caught_up.wait()
        while True:
            with suppress(Refusal, LogUnavailable):
                if not self.ready.is_set():
                    await self._archive.catch_up_ledger()
                    await self._archive.reach(*self.place, self._records_needed)
                    await self._adopt_strays()
                    self.ready.set()
                with suppress(*MISSHAPEN):
                    mark = Mark.of(self._mark)
                    await self._archive.reach(*self.place, mark.records)
                    self._indexed = int(mark.tape.offset)
            await asyncio.sleep(0.5)

    async def take(self, batch: list[Entry]) -> None:
        for entry in batch:
            if (frame := self._reader.take(entry)) is not None:
                touched = self._apply(frame)
                while self._strays and self.ready.is_set():
                    try:
                        await self._adopt_strays(touched)
                    except (Refusal, LogUnavailable):
                        await asyncio.sleep(0.5)
                self._pass(frame, is_backlog=entry.offset < self._backlog_end)
                self._announce(self, touched)
            self._offset = entry.offset + 1
        self._note_progress()

    async def append(self, request: Request) -> int:
        key = request.key if isinstance(request, Submit) else None
        async with patience():
            value = encode(request.to_json())
            return await self._log.append(self.topics.requests, self.place.partition, value, key)

    async def submit(self, request: Submit) -> Transcript:
        # Held first, since its deltas may come before the log's acknowledgement.
        transcript = self.memory.known.get(request.id) or self.memory.queue(request.to_json())
        try:
            offset = await self.append(request)
            if request.absent_before is not None and not transcript.deltas:
                await self._yield_to_first(transcript, request.absent_before)
            transcript.request_offset = offset
        except BaseException:
            if not transcript.deltas and transcript.request_offset is None:
                self.memory.lose(transcript, _OVERTAKEN)
            raise
        return transcript

    async def find(self, response_id: str) -> Transcript | None:
        """The response as it stood on the log when this was called, or later. None is certain."""
        found = self.memory.known.get(response_id)
        if found is None and self.ready.is_set():
            found = await self.load(response_id)
        if found is None:
            async with patience():
                await self.sync()
                found = self.memory.known.get(response_id) or await self._find_unopened(response_id)
                if found is None:
                    await self.ready.wait()
                    found = await self.load(response_id)
        elif not found.ending:
            with suppress(TimeoutError, LogUnavailable):  # Old news is better than none.
                async with asyncio.timeout(_FRESHNESS_SECONDS):
                    await self.sync()
        if found and found.ending and found.offsets[-1] <= self._backlog_position:
            async with patience():  # Only the index knows whether it has been erased since.
                await self.ready.wait()
        return None if found is None or found.lost else found

    async def sync(self) -> None:
        _, end = await self._log.bounds(self.topics.deltas, self.place.partition)
        await self.caught_up.wait()
        while self._offset < end:
            await self._progress.wait()

    async def load(self, response_id: str) -> Transcript | None:
        """From memory, or else from its records."""
        if found := self.memory.known.get(response_id):
            return found
        async with patience():
            records = await self._archive.records(response_id)
        if response_id in self.memory.known or not records or records[0]["first"] != 0:
            return self.memory.known.get(response_id)
        transcript = Transcript(records[0]["deltas"][0][3]["request"])
        for record in records:
            if record["first"] == len(transcript.deltas):
                transcript.deltas += record["deltas"]
                transcript.offsets += record["offsets"]
                transcript.ending = record["deltas"][-1][3] if record["final"] else None
        self.memory.known[response_id] = transcript
        return transcript

    def forget(self, response_id: str) -> None:
        if transcript := self.memory.known.get(response_id):
            self.memory.lose(transcript, not_found(response_id).failure)

    def release(self) -> None:
        self.memory.release(
            self._archive if self.ready.is_set() else None, self.position, self._indexed
        )
        if 0 < self._gap <= self._indexed:
            # What the archiver no longer holds open, and we have not seen end, ended in the gap.
            for transcript in list(self.memory.known.values()):
                is_open = transcript.deltas and not transcript.ending
                if is_open and transcript.offsets[-1] <= self._gap:
                    self.memory.lose(transcript, _DELTAS_LOST)
            self._gap = 0

    async def _yield_to_first(self, transcript: Transcript, absent_before: int) -> None:
        """Of the submits with one id the first on the log counts, whichever edge sent it."""
        async with patience():
            first = await self._unopened.find(transcript.id, absent_before)
        if first and not transcript.deltas:
            transcript.adopt(first[1])

    def _apply(self, frame: DeltaFrame) -> list[Transcript]:
        touched, held, end = [], self.memory.held, frame["end"]
        for group in frame["groups"]:
            transcript = None
            try:
                response_id, first, deltas = group
                transcript = held.get(response_id) if first else None
                if transcript := transcript or self._meet(group, end):
                    transcript.extend(first, deltas, end)
                    touched.append(transcript)
                    if deltas[-1][0] in AT_REST or transcript.ending:
                        self.memory.settle(transcript)
            except Exception as error:
                failure_of(error)
                if transcript:
                    self.memory.lose(transcript, _DELTAS_LOST)
        return touched

    def _meet(self, group: Group, end: int) -> Transcript | None:
        """The transcript for a group that is a response's first, or the first that we see."""
        response_id, first, deltas = group
        kind, _, _, value = deltas[0]
        if first == 0:
            return self._open(value["request"])
        if response_id not in self._strays and (transcript := self.memory.known.get(response_id)):
            self.memory.hold(transcript)
            return transcript
        resumes = kind in ("opened", "note") or (kind == "ended" and value["while_paused"])
        if resumes or response_id in self._strays:
            self._strays.setdefault(response_id, []).append((group, end))
        return None

    def _open(self, request: Json) -> Transcript | None:
        response_id = request["id"]
        if self._archive.is_erased(response_id):
            self.forget(response_id)
            return None
        transcript = self.memory.known.get(response_id)
        if transcript is None or (transcript.ending and not transcript.request["archive"]):
            transcript = Transcript(request)
        self.memory.queued.pop(response_id, None)
        self.memory.hold(transcript)
        return transcript

    def _pass(self, frame: DeltaFrame, *, is_backlog: bool) -> None:
        now, then = time.time(), frame["at"] / 1000
        if frame["start"] > self.position and not is_backlog:
            self._gap = frame["start"]
        self._mark = frame.get("mark", self._mark)
        self.position, self.heard = frame["end"], min(now, then) if is_backlog else now
        if is_backlog:
            self._backlog_position = self.position
        else:
            self._lag.observe(max(0.0, now - then))
        if self.memory.queued and (frame["requests"] > self.requests or not frame["groups"]):
            for transcript in list(self.memory.queued.values()):
                offset = transcript.request_offset
                if offset is not None and offset < frame["requests"]:
                    # The worker passed it over: it is a repeat of one that is no longer in memory.
                    stored = transcript.request["archive"]
                    self.memory.lose(transcript, _OVERTAKEN if stored else _KEY_SPENT)
        self.requests = frame["requests"]

    def _note_progress(self) -> None:
        if self._offset >= self._backlog_end:
            self.caught_up.set()
        self._progress.set()
        self._progress.clear()

    async def _find_unopened(self, response_id: str) -> Transcript | None:
        found = await self._unopened.find(response_id, self.requests)
        # It may have been opened meanwhile, and is then in memory or in the index.
        if found is None or found[0] < self.requests or response_id in self.memory.known:
            return self.memory.known.get(response_id)
        if self._archive.is_erased(response_id):
            return None
        transcript = self.memory.queue(found[1])
        transcript.request_offset = found[0]
        return transcript

    async def _adopt_strays(self, touched: list[Transcript] | None = None) -> None:
        while self._strays:
            response_id = next(iter(self._strays))
            transcript = await self.load(response_id)
            groups = self._strays.pop(response_id)
            if transcript is None:
                continue
            self.memory.hold(transcript)
            try:
                for (_, first, deltas), end in groups:
                    transcript.extend(first, deltas, end)
            except LookupError:
                self.memory.lose(transcript, _DELTAS_LOST)
                continue
            if transcript.is_at_rest:
                self.memory.settle(transcript)
            if touched is not None:
                touched.append(transcript)
