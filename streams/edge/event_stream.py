"""A response as server-sent events."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokentape.streams.edge.link import Link, http_chunk
from tokentape.streams.edge.listeners import Follower

# With a blank line after it, the openai SDK would take this for an empty event, and raise.
_HEARTBEAT = http_chunk([b": ping\n"])


class EventStream(Response):
    media_type = "text/event-stream"

    def __init__(self, follower: Follower, link: Link, heartbeat_seconds: float) -> None:
        self._follower, self._link, self._heartbeat_seconds = follower, link, heartbeat_seconds
        self.status_code = 200
        self.init_headers(
            {
                "cache-control": "no-store",
                "x-accel-buffering": "no",
                "x-request-id": follower.transcript.id,
            }
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if scope["method"] != "HEAD":
            await self._follow()
        await send({"type": "http.response.body"})

    async def _follow(self) -> None:
        done = self._follower.done
        self._follower.start()
        try:
            while not done.done():
                await asyncio.wait([done], timeout=self._heartbeat_seconds)
                if not done.done() and self._link.writable:
                    self._link.write(_HEARTBEAT)
        finally:
            self._follower.stop()
