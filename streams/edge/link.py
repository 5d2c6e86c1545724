"""A client's connection, written to directly.

Through ASGI each event would wake a task for each subscriber. Here the reader of `deltas` hands
bytes straight to the transports, and a subscriber that falls behind is only a cursor that waits.
"""

import asyncio
import struct
from collections.abc import Iterable
from typing import Any, Protocol

from starlette.requests import HTTPConnection
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from tokentape.schemas.base import Failure

_LAST_CHANCE_SECONDS = 120.0
"""How long a dropped reader has to take the event that says so."""

_SLOW_READER = Failure(
    status=408, code="slow_reader", message="The reader fell behind. Resume from its cursor."
)


class Subscriber(Protocol):
    def advance(self) -> None:
        """There is more to send, or room to send it."""

    def fail(self, failure: Failure) -> None:
        """Tell the client why it gets no more, and stop."""

    def stop(self) -> None: ...


class Link:
    __slots__ = ("_drained", "_patience", "_timer", "_transport", "subscribers", "writable")

    def __init__(self, transport: asyncio.Transport, patience: float) -> None:
        self._transport, self._patience = transport, patience
        self._timer: asyncio.TimerHandle | None = None
        self._drained: asyncio.Event | None = None
        self.subscribers: set[Subscriber] = set()
        self.writable = True
        """False while the transport's buffer is over its limit, and once it is closed."""

    @property
    def is_closed(self) -> bool:
        return self._transport.is_closing()

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def abort(self) -> None:
        self._transport.abort()

    async def drained(self) -> None:
        while self._drained:
            await self._drained.wait()

    def pause(self) -> None:
        self.writable, self._drained = False, asyncio.Event()
        self._timer = asyncio.get_running_loop().call_later(self._patience, self._drop)

    def resume(self) -> None:
        self.writable = True
        self._release()
        asyncio.get_running_loop().call_soon(self._advance)

    def lose(self) -> None:
        self.writable = False
        self._release()
        for subscriber in list(self.subscribers):
            subscriber.stop()

    def _release(self) -> None:
        if self._timer and self._drained:
            self._timer.cancel()
            self._drained.set()
        self._timer = self._drained = None

    def _advance(self) -> None:
        for subscriber in list(self.subscribers):
            subscriber.advance()

    def _drop(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LAST_CHANCE_SECONDS, self.abort)
        for subscriber in list(self.subscribers):
            subscriber.fail(_SLOW_READER)


def link_of(connection: HTTPConnection) -> Link:
    link: Link = connection.scope["state"]["link"]
    return link


def http_chunk(events: Iterable[bytes]) -> bytes:
    body = b"".join(events)
    return body and b"%x\r\n%b\r\n" % (len(body), body)  # An empty chunk would end the body.


def text_frame(payload: bytes) -> bytes:
    size = len(payload)
    if size < 126:
        return struct.pack("!BB", 0x81, size) + payload
    if size < 1 << 16:
        return struct.pack("!BBH", 0x81, 126, size) + payload
    return struct.pack("!BBQ", 0x81, 127, size) + payload


def socket_frames(extra: bytes, events: Iterable[bytes]) -> bytes:
    """Server-sent events as websocket messages, each with `extra` fields after its own."""
    end = extra + b"}"
    return b"".join([text_frame(event[event.index(b"{") : -3] + end) for event in events])


class _Linked(asyncio.Protocol):
    """Passes the transport's signals to the `Link`, which requests find in their scope."""

    app_state: dict[str, Any]

    def pause_writing(self) -> None:
        super().pause_writing()
        self.app_state["link"].pause()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.app_state["link"].resume()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state["link"].lose()


def http_protocol(patience: float) -> type[asyncio.Protocol]:
    class LinkedHttp(_Linked, HttpToolsProtocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self.app_state = {"link": Link(transport, patience)}  # An upgrade hands it on.

    return LinkedHttp


class LinkedWebSocket(_Linked, WebSocketsSansIOProtocol):
    pass
