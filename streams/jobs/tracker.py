"""The open jobs of one partition of `deltas`, and how they outlive the process.

A snapshot holds no deltas. It says where each job's begin, and a new owner reads them again. A job
that stays paused is copied to `parked`, so that it does not make that stretch ever longer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tokentape.schemas.base import Json
from tokentape.schemas.codec import decode, encode
from tokentape.schemas.deltas import Delta, DeltaFrame
from tokentape.schemas.files import CHUNK_BYTES
from tokentape.streams.jobs.board import PARKED, send_all
from tokentape.streams.jobs.files import FileGone, read_at
from tokentape.streams.jobs.job import Job
from tokentape.streams.log.base import Entry, Log, Topic
from tokentape.streams.readers import DeltaReader
from tokentape.streams.unreadable import MISSHAPEN, report_unreadable

PARK_MS = 10_000


@dataclass(slots=True)
class Trail:
    """Where a job's deltas can be found again."""

    parked: list[int] = field(default_factory=list)
    """The chunks of its last copy."""
    since: tuple[int, int] | None = None
    """The reader's offset and cursor before the first delta that the copy lacks."""
    since_at: int = 0


class Tracker:
    def __init__(self, log: Log, deltas: Topic, partition: int) -> None:
        self._log, self._partition = log, partition
        self.reader = DeltaReader(deltas)
        self.jobs: dict[str, Job] = {}
        self._trails: dict[str, Trail] = {}
        self.at = 0
        """The tape's time."""
        self.requests = 0
        """The deltas so far reflect every request before this offset."""
        self.lost: set[str] = set()
        """Responses that wait for us, but whose deltas are gone."""
        self.blind_until = 0
        """Deltas from before this time were missed, so no older batch can be vouched for."""

    def take(self, entry: Entry, changed: Callable[[Job], None]) -> None:
        before = (self.reader.offset, self.reader.cursor)
        if entry.offset > self.reader.offset:
            self.blind_until = -1
        if (frame := self.reader.take(entry)) is None:
            return
        self.at, self.requests = frame["at"], frame["requests"]
        if self.blind_until < 0:
            self.blind_until = self.at
        try:
            self._take_frame(frame, before, changed)
        except MISSHAPEN as error:
            report_unreadable(self.reader.topic, entry, error)

    def _take_frame(
        self, frame: DeltaFrame, before: tuple[int, int], changed: Callable[[Job], None]
    ) -> None:
        for response_id, first, deltas in frame["groups"]:
            if (job := self.jobs.get(response_id)) is None:
                if first != 0 or not _is_ours(deltas[0]):
                    if deltas[-1][0] == "paused":
                        self.lost.add(response_id)
                    continue
                job = self.jobs[response_id] = Job(response_id)
                self._trails[response_id] = Trail()
            if first not in (None, len(job.deltas)):
                self._lose(job)
                changed(job)
                continue
            trail = self._trails[response_id]
            if trail.since is None:
                trail.since, trail.since_at = before, self.at
            job.extend(deltas)
            if job.ending:
                del self.jobs[response_id], self._trails[response_id]
            if job.ending or job.is_paused or any(delta[0] == "opened" for delta in deltas):
                changed(job)

    def _lose(self, job: Job) -> None:
        del self.jobs[job.id], self._trails[job.id]
        job.is_paused = False
        self.lost.add(job.id)
        self.blind_until = self.at

    async def park(self) -> None:
        """Copy the jobs that have been paused for long. No entry may be taken meanwhile."""
        due = []
        chunks: list[bytes] = []
        for job in self.jobs.values():
            trail = self._trails[job.id]
            if job.is_paused and trail.since and self.at - trail.since_at >= PARK_MS:
                data = encode({"id": job.id, "deltas": job.deltas})
                start = len(chunks)
                chunks += [data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)]
                due.append((trail, slice(start, len(chunks))))
        offsets = await send_all(self._log, PARKED, [(None, chunk) for chunk in chunks])
        for trail, part in due:
            trail.parked, trail.since = offsets[part], None

    def dump(self) -> Json:
        starts = [trail.since for trail in self._trails.values() if trail.since]
        here = (self.reader.offset, self.reader.cursor)
        return {
            "reader": here,
            "since": min(starts, default=here),
            "at": self.at,
            "requests": self.requests,
            "lost": list(self.lost),
            "blind_until": self.blind_until,
            "jobs": {
                job.id: [len(job.deltas), self._trails[job.id].parked] for job in self.jobs.values()
            },
        }

    async def restore(self, state: Json) -> None:
        self.at, self.requests = state["at"], state["requests"]
        self.lost, self.blind_until = set(state["lost"]), state["blind_until"]
        for response_id, (_, parked) in state["jobs"].items():
            self.jobs[response_id], self._trails[response_id] = Job(response_id), Trail(parked)
        await self._unpark()
        topic = self.reader.topic
        await self._reread(DeltaReader(topic, *state["since"]), state["reader"][0])
        self.reader = DeltaReader(topic, *state["reader"])
        for response_id, (count, _) in state["jobs"].items():
            if len(self.jobs[response_id].deltas) != count:
                self._lose(self.jobs[response_id])

    async def _unpark(self) -> None:
        for job in self.jobs.values():
            if offsets := self._trails[job.id].parked:
                try:
                    chunks = [chunk async for chunk in read_at(self._log, PARKED, offsets)]
                except FileGone:
                    continue
                job.extend(decode(b"".join(chunks))["deltas"])

    async def _reread(self, reader: DeltaReader, end: int) -> None:
        async for entries in self._log.read(reader.topic, self._partition, reader.offset, end):
            for entry in entries:
                before = (reader.offset, reader.cursor)
                if (frame := reader.take(entry)) is None:
                    continue
                for response_id, first, deltas in frame["groups"]:
                    if (job := self.jobs.get(response_id)) and first == len(job.deltas):
                        job.extend(deltas)
                        if (trail := self._trails[response_id]).since is None:
                            trail.since, trail.since_at = before, frame["at"]


def _is_ours(opened: Delta) -> bool:
    request = opened[3]["request"] if opened[0] == "opened" else {}
    return bool(request.get("hosted") or request.get("line"))
