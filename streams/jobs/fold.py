"""The job runner of one partition.

Its state is a fold of the partition's deltas. Beside the fold, a task compares that state with the
board and does whatever is missing. Every such act may be repeated, by this owner or by a stale
one: a note counts only under the next number, the first submit of a turn wins, one row is chosen
for each line, and the board is put right when it falls behind.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from tokentape.schemas.base import Failure, Json
from tokentape.schemas.codec import encode
from tokentape.schemas.facts import Fact
from tokentape.schemas.ids import Place, place_of
from tokentape.schemas.jobs import Batch, CallFact, Halt, OpenCall, Runner
from tokentape.schemas.requests import Close, Note, Outcome, Submit
from tokentape.streams.catalog import ModelTopics
from tokentape.streams.clock import now_ms
from tokentape.streams.edge.errors import failure_of
from tokentape.streams.jobs.board import RETRY_SECONDS, Board, send_all
from tokentape.streams.jobs.dispatcher import Dispatcher
from tokentape.streams.jobs.figures import Figures
from tokentape.streams.jobs.job import SETTLED, Job
from tokentape.streams.jobs.steps import Stepper, close
from tokentape.streams.jobs.tracker import Tracker
from tokentape.streams.jobs.window import Window
from tokentape.streams.log.base import MAX_VALUE_BYTES, Entry, LogUnavailable

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 0.5
RESEND_MS = 60_000
"""In tape time, so that nothing piles up while there is no worker."""

Step = Submit | Note | Close


def _failed(status: int, code: str, message: str) -> Outcome:
    return Outcome(status="failed", error=Failure(status=status, code=code, message=message))


LOST = _failed(500, "job_lost", "The earlier turns of this tool loop are no longer on the log.")
TOO_LARGE = _failed(413, "request_too_large", "The tool loop has grown too large for the log.")


class JobFold:
    def __init__(self, board: Board, topics: ModelTopics, partition: int, window: int) -> None:
        self._board, self._topics = board, topics
        self._place = Place(topics.key, partition)
        self._tracker = Tracker(board.log, topics.deltas, partition)
        self._dispatcher = Dispatcher(board)
        self._figures = Figures(topics.model)
        self._window = Window(
            board, self._tracker, self._dispatcher, self._figures, self._place, window
        )
        self._due: dict[str, None] = {}
        """Jobs to look at, in order."""
        self._pending: dict[str, Step] = {}
        """By job, the step that was sent and is not yet seen in its deltas."""
        self._runner_states: dict[str, str] = {}
        self._resent_at = 0
        self._backlog_end = 0
        self._wake = asyncio.Event()
        self._acting: asyncio.Task[None] | None = None

    @property
    def has_jobs(self) -> bool:
        is_open = self._acting and not self._acting.done()
        return bool(is_open and (self._tracker.jobs or self._window.has_batches))

    async def open(self, state: Json | None) -> "JobFold":
        await self._board.catch_up()
        if state:
            await self._tracker.restore(state["tracker"])
            self._window.restore(state["batches"])
        first, end = await self._board.log.bounds(self._topics.deltas, self._place.partition)
        self._backlog_end = end if first < end else 0
        for batch in self._board.batches.values():
            self._window.admit(batch)
        self._board.listeners.add(self._notice)
        self._acting = asyncio.create_task(self._act())
        return self

    async def apply(self, entry: Entry) -> None:
        if self._acting and self._acting.done():
            self._acting.result()
        self._tracker.take(entry, self._changed)
        if entry.offset + 1 == self._backlog_end:
            self._wake.set()

    async def snapshot(self) -> Json:
        await self._tracker.park()
        state = {"tracker": self._tracker.dump(), "batches": self._window.dump()}
        # The state counts these rows: a crash in between repeats them, and loses none.
        await self._window.write_rows()
        return state

    async def close(self) -> None:
        self._board.listeners.discard(self._notice)
        if self._acting:
            self._acting.cancel()
            await asyncio.wait([self._acting])
        self._figures.show_parked(())

    def _changed(self, job: Job) -> None:
        self._pending.pop(job.id, None)
        self._window.account(job)
        self._dispatcher.account(job)
        if job.id in self._tracker.jobs:
            self._due[job.id] = None
        else:
            self._due.pop(job.id, None)
            self._dispatcher.forget(job)
        self._wake.set()

    def _notice(self, fact: Fact) -> None:
        jobs = self._tracker.jobs
        if isinstance(fact, CallFact) and fact.response in jobs:
            self._due[fact.response] = None
        elif isinstance(fact, Batch):
            self._window.admit(fact)
        elif isinstance(fact, Halt) or (isinstance(fact, Runner) and self._has_changed(fact)):
            self._due.update(dict.fromkeys(jobs))
        else:
            return
        self._wake.set()

    def _has_changed(self, runner: Runner) -> bool:
        """Most of a runner's facts are mere heartbeats."""
        before = self._runner_states.pop(runner.name, None)
        if runner.name not in self._board.runners:
            return True
        self._runner_states[runner.name] = runner.state
        return before != runner.state

    async def _act(self) -> None:
        loop = asyncio.get_running_loop()
        # Acting on a past state would be harmless, but would show the edges old calls.
        while self._tracker.reader.offset < self._backlog_end:
            self._wake.clear()
            await self._wake.wait()
        self._start_over()
        sweep_at = 0.0
        while True:
            self._wake.clear()
            if is_sweep := loop.time() >= sweep_at:
                sweep_at = loop.time() + SWEEP_SECONDS
            try:
                await self._round(is_sweep)
            except LogUnavailable as error:
                logger.warning("jobs of %s wait for the log: %s", self._topics.model, error)
                await asyncio.sleep(RETRY_SECONDS)
                self._start_over()
            if self._window.has_room:
                await asyncio.sleep(0)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout_at(sweep_at):
                    await self._wake.wait()

    def _start_over(self) -> None:
        """Take nothing that was sent for granted."""
        self._resent_at = self._tracker.at
        self._pending.clear()
        self._window.rewind()
        for job in list(self._tracker.jobs.values()):
            self._changed(job)

    async def _round(self, is_sweep: bool) -> None:
        tracker = self._tracker
        if is_sweep:
            if tracker.at - self._resent_at > RESEND_MS:
                self._start_over()
            self._due.update((job.id, None) for job in tracker.jobs.values() if self._is_late(job))
            self._figures.show_parked(tracker.jobs.values())
            await self._window.release()
        lost = [*tracker.lost]
        steps: list[Step] = [Close(id=response_id, outcome=LOST) for response_id in lost]
        facts: list[Fact] = []
        due, self._due = self._due, {}
        for job_id in chain(self._dispatcher.unblocked(), due):
            if job := tracker.jobs.get(job_id):
                facts += self._unshown_calls(job)
                steps += self._step(job)
        steps += await self._window.fill()
        requests = map(_request_entry, steps)
        await send_all(self._board.log, self._topics.requests, requests, self._place.partition)
        tracker.lost.difference_update(lost)
        facts += self._window.news(with_counts=is_sweep)
        await self._window.write_rows()
        await self._board.write(facts, self._settled_facts() if is_sweep else ())

    def _is_late(self, job: Job) -> bool:
        return self._tracker.at > job.deadline

    def _halt_reason(self, job: Job) -> str | None:
        return self._window.halt_reason(job.request.batch) if job.request.batch else None

    def _step(self, job: Job) -> list[Step]:
        pending = self._pending.get(job.id)
        # A next turn may wait in the window for long, so it does not hold back a close.
        is_over = self._halt_reason(job) or self._is_late(job)
        if pending and not (is_over and isinstance(pending, Submit)):
            return []
        if (step := self._choose(job)) is None:
            return []
        self._pending[job.id] = step
        self._dispatcher.account(job, step)
        if isinstance(step, Note) and step.state == "dispatched":
            self._figures.dispatched.inc()
        if not isinstance(step, Submit):
            return [step]
        if job.request.batch:
            self._window.queue_turn(job.request.batch, step)
            return []
        return [step.model_copy(update={"absent_before": self._tracker.requests})]

    def _choose(self, job: Job) -> Step | None:
        rules, reason = job.request.rules, self._halt_reason(job)
        if self._is_late(job):
            return close(job, "incomplete", "max_seconds")
        if rules is None or not job.is_paused:
            return close(job, "cancelled", f"batch_{reason}") if reason else None
        stepper = Stepper(self._board, job, rules, self._dispatcher.find_runner)
        try:
            return stepper.wind_down(f"batch_{reason}") if reason else stepper.step()
        except Exception as error:  # One response must not stop its partition.
            return Close(id=job.id, outcome=Outcome(status="failed", error=failure_of(error)))

    def _unshown_calls(self, job: Job) -> Iterator[OpenCall]:
        request = job.request
        for call in job.calls if job.is_paused and not self._halt_reason(job) else ():
            shown, note = self._board.calls.get(call.key), call.note
            if note and note.state not in SETTLED and not (shown and shown.note >= note.number):
                state: Any = note.state
                yield OpenCall(
                    call=call.key,
                    response=job.id,
                    cursor=self._tracker.reader.cursor,
                    tenant=request.tenant,
                    batch=request.batch,
                    custom_id=request.line and request.line.custom_id,
                    label=request.hosted[call.tool],
                    tool=call.tool,
                    arguments=call.arguments,
                    state=state,
                    note=note.number,
                    attempt=call.attempt,
                    runner=call.runner,
                    reason=note.text,
                    at=now_ms(),
                )

    def _settled_facts(self) -> list[CallFact]:
        board, cursor = self._board, self._tracker.reader.cursor
        # Calls go first: one that is shown without its result or decision would be asked again.
        facts: Iterator[CallFact] = chain(
            board.calls.values(), board.results.values(), board.decisions.values()
        )
        return [
            fact
            for fact in facts
            if fact.cursor <= cursor
            and not self._is_open(fact)
            and place_of(fact.response) == self._place
        ]

    def _is_open(self, fact: CallFact) -> bool:
        job = self._tracker.jobs.get(fact.response)
        return job is not None and any(
            call.key == fact.call and call.state not in SETTLED for call in job.calls
        )


def _request_entry(step: Step) -> tuple[bytes | None, bytes]:
    value = encode(step.to_json())
    if len(value) > MAX_VALUE_BYTES:
        return None, encode(Close(id=step.id, outcome=TOO_LARGE).to_json())
    return step.key if isinstance(step, Submit) else None, value
