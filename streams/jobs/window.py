"""The batches of one partition: a bounded window of lines in flight, and a row for each."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator

from tokentape.schemas.base import Failure, Json
from tokentape.schemas.facts import Fact
from tokentape.schemas.files import Row
from tokentape.schemas.ids import Place
from tokentape.schemas.jobs import Batch, Halt, Progress, Share
from tokentape.schemas.requests import Submit
from tokentape.streams.clock import now_ms
from tokentape.streams.edge.errors import failure_of
from tokentape.streams.jobs.batch_lines import failed_row, row_of, submit_of
from tokentape.streams.jobs.board import RESULTS, Board, send_all
from tokentape.streams.jobs.dispatcher import Dispatcher
from tokentape.streams.jobs.figures import Figures
from tokentape.streams.jobs.files import FileGone
from tokentape.streams.jobs.job import Job
from tokentape.streams.jobs.plan import read_plan
from tokentape.streams.jobs.results import row_entry
from tokentape.streams.jobs.rows import failure_row, halted, tally_of
from tokentape.streams.jobs.shares import ShareRun
from tokentape.streams.jobs.tracker import Tracker
from tokentape.streams.log.base import MAX_VALUE_BYTES

OPEN_LINES = 1024
"""A batch starts no line in a partition where this many wait for tools or for people."""

TOO_LARGE = Failure(status=413, code="result_too_large", message="Its result is over 16 MiB.")


class Window:
    def __init__(
        self,
        board: Board,
        tracker: Tracker,
        dispatcher: Dispatcher,
        figures: Figures,
        place: Place,
        size: int,
    ) -> None:
        self._board, self._tracker, self._dispatcher = board, tracker, dispatcher
        self._figures, self._place, self._size = figures, place, size
        self._runs: defaultdict[str, ShareRun] = defaultdict(ShareRun)
        self._active: dict[str, tuple[Batch, Share]] = {}
        self._unwritten: list[tuple[bytes, bytes]] = []
        self._writing = asyncio.Lock()

    @property
    def has_batches(self) -> bool:
        return bool(self._active)

    def restore(self, state: Json) -> None:
        self._runs.update((batch, ShareRun.load(run)) for batch, run in state.items())
        for job in self._tracker.jobs.values():
            self.account(job)

    def dump(self) -> Json:
        """Only valid once `write_rows` has returned."""
        return {batch: run.dump() for batch, run in self._runs.items()}

    def admit(self, batch: Batch) -> None:
        for share in batch.shares:
            if share.place == self._place and batch.id not in self._board.finishes:
                self._active[batch.id] = batch, share

    def account(self, job: Job) -> None:
        """Call whenever a job opens a turn, pauses, gets a note or ends."""
        batch, line = job.request.batch, job.request.line
        if batch is None or line is None:
            return
        run = self._runs[batch]
        run.take(line.position)
        run.returning.pop(job.id, None)
        run.generating.discard(job.id)
        if job.id in self._tracker.jobs:
            run.open.add(job.id)
            if not job.is_paused:
                run.generating.add(job.id)
            return
        run.open.discard(job.id)
        if job.ending and not run.is_cut_off and batch not in self._board.finishes:
            # A line that ends cancelled in a halted batch was closed by an earlier owner.
            if job.ending["status"] == "cancelled" and (halt := self._board.halts.get(batch)):
                self._add(batch, failed_row(batch, line, job, halted(halt.reason)))
            elif not self._add(batch, row_of(batch, line, job)):
                self._add(batch, failed_row(batch, line, job, TOO_LARGE))

    def queue_turn(self, batch: str, submit: Submit) -> None:
        self._runs[batch].returning[submit.id] = submit

    def halt_reason(self, batch: str) -> str | None:
        halt = self._board.halts.get(batch)
        return halt.reason if halt else None

    async def fill(self) -> list[Submit]:
        """The turns that now have room. Batches take turns, and lines under way go first."""
        submits: list[Submit] = []
        able, room = self._room()
        # Lines that are refused take no room, so only this bounds their rows.
        for _ in range(self._size):
            able = [batch for batch in able if self._has_more(batch)]
            if not able or len(submits) >= room:
                break
            batch = min(able, key=lambda batch: self._runs[batch.id].in_window)
            if submit := await self._next(batch):
                # What the deltas have not shown to be opened is absent up to where they reach.
                submits.append(submit.model_copy(update={"absent_before": self._tracker.requests}))
        return submits

    @property
    def has_room(self) -> bool:
        able, room = self._room()
        return room > 0 and any(map(self._has_more, able))

    def rewind(self) -> None:
        for run in self._runs.values():
            run.rewind()

    def news(self, *, with_counts: bool) -> Iterator[Fact]:
        """What the board should be told, once `write_rows` has returned."""
        for batch, share in self._active.values():
            shown, run = self._board.progress.get(share.plan), self._runs[batch.id]
            if shown and shown.is_final:
                continue
            reason = self.halt_reason(batch.id)
            if self._is_blind_to(batch):
                if not reason:
                    yield Halt(batch=batch.id, reason="expired", at=now_ms())
                continue
            if reason and not run.is_cut_off:
                self._cut_off(batch.id, reason)
            is_final = run.is_cut_off or (run.taken == share.lines and not run.open)
            if is_final or (with_counts and run.tally.lines > (shown.tally.lines if shown else 0)):
                yield Progress(batch=batch.id, plan=share.plan, tally=run.tally, is_final=is_final)

    async def write_rows(self) -> None:
        async with self._writing:
            rows = self._unwritten[:]
            await send_all(self._board.log, RESULTS, rows)
            del self._unwritten[: len(rows)]

    async def release(self) -> None:
        """Forget the batches that are over."""
        board, batches = self._board, [*self._runs]
        if any(batch not in board.batches for batch in batches):
            await board.catch_up()  # The deltas may show a batch before the board does.
        for batch in batches:
            if batch in board.finishes or batch not in board.batches:
                self._active.pop(batch, None)
                del self._runs[batch]

    def _is_blind_to(self, batch: Batch) -> bool:
        """If so, a line that looks new may have run already."""
        return batch.created_at <= self._tracker.blind_until

    def _may_go_on(self, batch: Batch) -> bool:
        is_over = batch.id in self._board.halts or batch.id in self._board.finishes
        return not is_over and not self._is_blind_to(batch)

    def _room(self) -> tuple[list[Batch], int]:
        able = [batch for batch, _ in self._active.values() if self._may_go_on(batch)]
        return able, self._size - sum(self._runs[batch.id].in_window for batch in able)

    def _has_more(self, batch: Batch) -> bool:
        run = self._runs[batch.id]
        # If the runners are behind, more lines would only lengthen their queue and cool the cache.
        is_backed_up = (
            self._dispatcher.queued[batch.id] >= self._size
            or len(run.open) - len(run.generating) >= OPEN_LINES
        )
        return bool(run.returning) or not (run.is_read or is_backed_up)

    async def _next(self, batch: Batch) -> Submit | None:
        run = self._runs[batch.id]
        if run.returning:
            submit = run.returning.pop(next(iter(run.returning)))
            run.generating.add(submit.id)
            return submit
        run.plan = run.plan or read_plan(self._board, self._active[batch.id][1].plan, run.taken)
        try:
            planned = await anext(run.plan)
        except (StopAsyncIteration, FileGone):
            run.is_read = True
            return None
        line = planned.line
        if run.has_taken(line.position):
            return None
        try:
            submit = submit_of(batch, self._place, planned)
        except Exception as error:  # Whatever a line does to the translation, it fails alone.
            run.take(line.position)
            self._add(
                batch.id, failure_row(batch.id, line.number, line.custom_id, failure_of(error))
            )
            return None
        run.submitted.add(line.position)
        return submit

    def _cut_off(self, batch: str, reason: str) -> None:
        """Its open lines get their rows now, since there may be no worker to end them."""
        run = self._runs[batch]
        run.is_cut_off = True
        for job in map(self._tracker.jobs.__getitem__, run.open):
            assert job.request.line
            self._add(batch, failed_row(batch, job.request.line, job, halted(reason)))

    def _add(self, batch: str, row: Row) -> bool:
        key, value = row_entry(batch, row)
        if len(value) > MAX_VALUE_BYTES:
            return False
        self._unwritten.append((key, value))
        tally = tally_of(row)
        self._runs[batch].tally += tally
        self._figures.count_line(tally)
        return True
