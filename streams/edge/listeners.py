"""Those who wait on one response. Each holds a foreground response's lease while it does."""

import asyncio
from collections.abc import Callable

from tokentape.schemas.base import Failure
from tokentape.streams.edge.errors import refusal
from tokentape.streams.edge.link import Link
from tokentape.streams.edge.render import Dialect
from tokentape.streams.edge.render.responses import sse
from tokentape.streams.edge.transcript import Transcript
from tokentape.streams.metrics import INTERRUPTED, SUBSCRIBERS

_EVENTS_AT_ONCE = 128
"""With the transport's own limit, this bounds what is buffered for one connection."""

_GONE = Failure(status=499, code="client_closed", message="The client closed the connection.")
PAST_THE_END = Failure(
    status=400,
    code="invalid_cursor",
    message="The response ended before this cursor.",
    param="starting_after",
)


class Listener:
    def __init__(self, transcript: Transcript, link: Link) -> None:
        self.transcript, self._link = transcript, link
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._is_listening = False

    def start(self) -> None:
        self._is_listening = True
        self.transcript.listeners[self] = None
        self._link.subscribers.add(self)
        SUBSCRIBERS.inc()
        if self._link.is_closed:
            self.stop()
        elif self.transcript.lost:
            self.fail(self.transcript.lost)
        else:
            self.advance()

    def advance(self) -> None:
        raise NotImplementedError

    def fail(self, failure: Failure) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        if self._is_listening:
            self._is_listening = False
            del self.transcript.listeners[self]
            self._link.subscribers.remove(self)
            SUBSCRIBERS.dec()
        if not self.done.done():
            self.done.set_result(None)


class _Waiter(Listener):
    until_ended = False
    failure: Failure | None = _GONE

    def advance(self) -> None:
        if self.transcript.ending if self.until_ended else self.transcript.deltas:
            self.failure = None
            self.stop()

    def fail(self, failure: Failure) -> None:
        self.failure = failure
        self.stop()


async def wait_for(transcript: Transcript, link: Link, *, until_ended: bool) -> None:
    """Wait for the first delta or the last. Raises `Refusal` if it will not come."""
    waiter = _Waiter(transcript, link)
    waiter.until_ended = until_ended
    waiter.start()
    try:
        await waiter.done
    finally:
        waiter.stop()
    if waiter.failure:
        raise refusal(waiter.failure)


class Follower(Listener):
    """A cursor in a response's events, which it writes out as fast as the client takes them.

    Replay and live are the same list, so there is no seam at which to lose or repeat an event.
    """

    def __init__(
        self,
        transcript: Transcript,
        link: Link,
        dialect: Dialect,
        frame: Callable[[list[bytes]], bytes],
        *,
        after: int = -1,
        snapshot: bool = False,
        caught_up: bool = False,
    ) -> None:
        super().__init__(transcript, link)
        self._dialect, self._renderer, self._frame = dialect, transcript.rendered(dialect), frame
        self._next = after + 1
        self._owes_snapshot, self._owes_marker = snapshot, caught_up

    @property
    def cursor(self) -> int:
        return self._next - 1

    def advance(self) -> None:
        link, events = self._link, self._renderer.events
        if self._next > len(events) and self.transcript.never_had(self._dialect, self.cursor):
            self.fail(PAST_THE_END)
            return
        if self._owes_snapshot and link.writable:
            self._owes_snapshot, self._next = False, max(self._next, len(events))
            self._say("response.snapshot", response=self._renderer.reply())
        while (start := self._next) < len(events):
            if not link.writable:
                return
            batch = events[start : start + _EVENTS_AT_ONCE]
            self._next = start + len(batch)
            link.write(self._frame(batch))
        if self._owes_snapshot:
            return
        if self._owes_marker:
            self._owes_marker = False
            self._say("response.caught_up", response_id=self.transcript.id)
        if self.transcript.ending:
            self.stop()

    def fail(self, failure: Failure) -> None:
        INTERRUPTED.labels(failure.code).inc()
        self._link.write(self._frame([self._renderer.interruption(failure, self.cursor)]))
        self.stop()

    def _say(self, kind: str, **fields: object) -> None:
        event = sse({"type": kind, **fields, "sequence_number": self.cursor})
        cursor = b"id: %d\n" % self.cursor if self.cursor >= 0 else b""
        self._link.write(self._frame([cursor + event]))
