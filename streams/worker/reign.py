"""One worker's time on one partition, from its claim until it is deposed or lets go."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from tokentape.models.engine import Engine
from tokentape.schemas.base import Failure
from tokentape.schemas.codec import decode
from tokentape.schemas.requests import REQUEST, Close, Note, Outcome, Request, Submit, Watch
from tokentape.schemas.settings import WorkerSettings
from tokentape.schemas.tokens import Resumed
from tokentape.streams.catalog import ModelTopics
from tokentape.streams.clock import seconds_since
from tokentape.streams.log.base import Entry, Log
from tokentape.streams.metrics import LAG, TAKEOVERS, TOKENS
from tokentape.streams.tasks import together
from tokentape.streams.unreadable import set_aside
from tokentape.streams.worker.admission import LOOK_AHEAD, Admission, Admitter, failure_of, refuse
from tokentape.streams.worker.first_submit import SubmitKeys
from tokentape.streams.worker.generation import Generations, Turn
from tokentape.streams.worker.leases import Leases
from tokentape.streams.worker.recovery import Inheritance, LoggedTokens, Unfinished
from tokentape.streams.worker.tape_writer import TapeWriter, encode_event

logger = logging.getLogger(__name__)

SUSPECT_ATTEMPTS = 2
"""After so many fruitless takeovers a response is resumed by itself, to tell guilt from chance."""
MAX_ATTEMPTS = 4
STALL_PIN = "the next request"
FULL_WAIT_SECONDS = 0.05

KILLS_WORKERS = Failure(
    status=500,
    code="worker_crashed",
    message=f"{MAX_ATTEMPTS} workers in a row stopped while they worked on this request.",
)
TOKENS_LOST = Failure(
    status=500, code="tokens_lost", message="Some of this response's tokens are not on the log."
)


@dataclass(slots=True)
class Worker:
    """What the reigns of one process share."""

    log: Log
    topics: ModelTopics
    engine: Engine[Any]
    settings: WorkerSettings
    reigns: set["Reign"] = field(default_factory=set)
    one_suspect: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def open_responses(self) -> int:
        # A copy, since Prometheus may ask from another thread.
        return sum(len(reign.generations.turns) for reign in tuple(self.reigns))


class Reign:
    def __init__(self, worker: Worker, partition: int, inheritance: Inheritance) -> None:
        self._worker, self._partition, self._model = worker, partition, worker.topics.model
        self._log, self._requests = worker.log, worker.topics.requests
        pins = {response_id: turn.since for response_id, turn in inheritance.turns.items()}
        if inheritance.stalls:
            pins[STALL_PIN] = inheritance.stalls[0]
        self.tape = TapeWriter(self._log, worker.topics.tokens, partition, inheritance.at, pins)
        self.generations = Generations(worker.engine, self.tape)
        self._admitter = Admitter(worker.engine)
        self._leases = Leases(worker.settings.abandon_seconds)
        self._keys = SubmitKeys(self._log, self._requests, partition, self.tape.requests)
        self._stalls: int | None = len(inheritance.stalls)
        """Owners that went away on the next submit. None once one has been opened here."""
        self._inherited = [(self._hold(turn.request), turn) for turn in inheritance.turns.values()]

    async def run(self) -> None:
        self._worker.reigns.add(self)
        try:
            await together(self.tape.run(), self._resume(), self._serve(), self._cancel_abandoned())
        finally:
            self._worker.reigns.discard(self)
            for response_id in list(self.generations.turns):
                self.generations.release(response_id)

    def _hold(self, request: Submit) -> Turn:
        self._leases.grant(request)
        return self.generations.hold(request)

    async def _resume(self) -> None:
        inherited, self._inherited = self._inherited, []
        plain, suspects = [], []
        for turn, left in inherited:
            if left.has_gap:
                self.generations.fail(left.request.id, TOKENS_LOST)
            elif left.attempts >= MAX_ATTEMPTS:
                logger.error("%s keeps killing its worker, and is failed", left.request.id)
                self.generations.fail(left.request.id, KILLS_WORKERS)
            elif left.attempts >= SUSPECT_ATTEMPTS:
                suspects.append((turn, left))
            else:
                plain.append((turn, left))
                self.tape.write(encode_event(Resumed(id=left.request.id)))
        await self.tape.flush()
        for turn, left in sorted(plain, key=lambda pair: pair[1].request.batch is not None):
            await self._continue(turn, left, live=left.request.batch is None)
        for turn, left in suspects:
            async with self._worker.one_suspect:
                self.tape.write(encode_event(Resumed(id=left.request.id)))
                await self.tape.flush()
                await self._continue(turn, left, live=True)
                await turn.moved.wait()
                await self.tape.flush()

    async def _continue(self, turn: Turn, left: Unfinished, *, live: bool) -> None:
        request = left.request
        TAKEOVERS.labels(self._model).inc()
        logger.info("%s goes on from the tape", request.id)
        try:
            plan = await asyncio.to_thread(self._worker.engine.plan, request.chat, left.prompting)
            if self.generations.turns.get(request.id) is turn:  # It may have been closed meanwhile.
                self.generations.start(turn, left.prompting, plan, left.choices, live=live)
        except Exception as error:
            self.generations.fail(request.id, failure_of(error, request.id))

    async def _serve(self) -> None:
        _, backlog_end = await self._log.bounds(self._requests, self._partition)
        starts = {self._partition: self.tape.requests}
        async with aclosing(self._log.follow(self._requests, starts)) as batches:
            async for batch in batches:
                for entry, request in self._decode_ahead(batch, backlog_end):
                    await self.tape.room()
                    match request:
                        case Submit() as submit:
                            await self._open(submit, entry, entry.offset < backlog_end)
                        case Close() as close:
                            self._close(close)
                        case Note() as note:
                            self.tape.write(encode_event(note))
                        case Watch(ids=ids):
                            self._leases.renew(ids)
                    self.tape.requests = entry.offset + 1

    def _decode_ahead(
        self, batch: list[Entry], backlog_end: int
    ) -> Iterator[tuple[Entry, Request | None]]:
        for start in range(0, len(batch), LOOK_AHEAD):
            some = [(entry, self._decode(entry)) for entry in batch[start : start + LOOK_AHEAD]]
            # A backlog is prepared one by one, to tell which request it is that kills workers.
            self._admitter.expect(request for entry, request in some if entry.offset >= backlog_end)
            yield from some
        self._admitter.expect(())

    def _decode(self, entry: Entry) -> Request | None:
        with set_aside(self._requests, entry):
            return REQUEST.validate_python(decode(entry.value))
        return None

    async def _open(self, request: Submit, entry: Entry, is_backlog: bool) -> None:
        if request.absent_before is not None and await self._keys.is_repeat(
            entry, request.absent_before
        ):
            return
        held = self.generations.turns.get(request.id)
        if held and held.request.turn >= request.turn:
            return
        while self._worker.open_responses >= self._worker.settings.max_open:
            await asyncio.sleep(FULL_WAIT_SECONDS)
        LAG.labels(self._model, "worker").observe(seconds_since(request.at))
        if not self._stalls:
            await self._begin(request, entry, is_backlog)
            return
        async with self._worker.one_suspect:  # Or its crash would count against another suspect.
            await self._begin(request, entry, is_backlog)
            await self.tape.flush()

    async def _begin(self, request: Submit, entry: Entry, is_backlog: bool) -> None:
        opened, prompting, plan = await self._admit(request, is_backlog)
        await self.tape.room()
        if prompting and self._worker.open_responses and not is_backlog:
            self.tape.write_with_step(opened)
        else:
            self.tape.write(opened)
        self.tape.requests = entry.offset + 1
        self.tape.unpin(STALL_PIN)
        if prompting is None:
            self.generations.release(request.id)
            return
        TOKENS.labels(self._model, "prompt").inc(len(prompting.prompt_ids))
        turn = self._hold(request)
        self.tape.pin(request.id)
        choices = {index: LoggedTokens() for index in range(request.chat.choices)}
        try:
            self.generations.start(turn, prompting, plan, choices, live=request.batch is None)
        except Exception as error:
            self.generations.fail(request.id, failure_of(error, request.id))

    async def _admit(self, request: Submit, is_backlog: bool) -> Admission:
        stalls, self._stalls = self._stalls, None
        if stalls and stalls >= MAX_ATTEMPTS:
            logger.error("%s keeps killing its worker, and is refused", request.id)
            return refuse(request, KILLS_WORKERS)
        if is_backlog:
            # Preparing this may be what killed the last owner. If it kills us too, the tape must
            # show that it was this request and not one before it.
            if stalls is not None:
                self.tape.pin(STALL_PIN)
                self.tape.write(encode_event(Resumed(id=request.id, opened=False)))
            await self.tape.flush()
        return await self._admitter.admit(request)

    def _close(self, close: Close) -> None:
        self._leases.end(close.id)
        self.generations.close(close)

    async def _cancel_abandoned(self) -> None:
        abandoned = Outcome(status="cancelled", reason="abandoned")
        while True:
            await asyncio.sleep(1)
            if not self._leases.lapsed(self.generations.turns):
                continue
            _, end = await self._log.bounds(self._requests, self._partition)
            if self.tape.requests >= end:  # Otherwise a renewal may be waiting to be read.
                for response_id in self._leases.lapsed(self.generations.turns):
                    self._close(Close(id=response_id, outcome=abandoned))
