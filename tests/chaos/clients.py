"""Clients that retry and resume as an application would, and write down all that they get."""

import asyncio
import secrets
import time
from collections import Counter
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import aiohttp
import orjson

from tests.chaos.checker import Anomaly, History
from tests.chaos.scripts import TOOLS
from tests.support.scripted import MODEL
from tokentape.streams.edge.render import render

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 3.0
_ENDINGS = {"response.completed", "response.incomplete", "response.failed", "response.cancelled"}
_RETRIED = (429, 500, 503)


def request_for(message, **fields):
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    return {"model": MODEL, "input": message, "tools": tools, **fields}


def tell(deltas):
    """The events that a client of the Responses API should get, as the bytes of their JSON."""
    return [event.rpartition(b"\ndata: ")[2].strip() for event in render(deltas).events]


@dataclass(eq=False)
class Stream:
    history: History
    times: list[float] = field(default_factory=list)
    """When each event came."""
    last_type: str = ""
    edge: str = ""

    @property
    def cursor(self):
        return self.history.events[-1][0] if self.history.events else self.history.start - 1

    @property
    def is_in_call(self):
        return self.last_type == "response.function_call_arguments.delta"

    @property
    def has_ended(self):
        return self.last_type in _ENDINGS


class Clients:
    def __init__(self, edges, rng):
        """`edges()` gives the addresses to try. Some of them may be dead."""
        self._edges, self._rng = edges, rng
        self.histories, self.anomalies = [], []
        self.open = set()
        self.retries = Counter()

    async def __aenter__(self):
        # A frozen edge says nothing at all, while a live one at least pings.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=5, sock_read=20)
        connector = aiohttp.TCPConnector(limit=0)
        self.http = aiohttp.ClientSession(timeout=timeout, connector=connector)
        return self

    async def __aexit__(self, *_):
        await self.http.close()

    async def create(self, body, *, drop_chance=0.0, stream=None):
        """Stream a new response to its end, through whichever edges are up."""
        headers = {"Idempotency-Key": secrets.token_hex(8)}

        def connect(stream):
            if stream.history.events:
                return self._resume(stream)
            url = f"{stream.edge}/v1/responses"
            return self._sse(self.http.post(url, json=body | {"stream": True}, headers=headers))

        return await self._follow(stream or Stream(History("", "creator")), connect, drop_chance)

    async def watch(self, response, *, start=0, socket=False):
        history = History(response, "websocket" if socket else "replay", start)
        return await self._follow(Stream(history), self._socket if socket else self._resume, 0)

    async def _follow(self, stream, connect, drop_chance):
        self.open.add(stream)
        self.histories.append(stream.history)
        wait = FIRST_RETRY_SECONDS
        try:
            while not stream.has_ended:
                stream.edge, cursor = self._rng.choice(self._edges()), stream.cursor
                try:
                    await self._read(stream, connect(stream), drop_chance)
                except _Refused as refused:
                    if refused.status not in _RETRIED:
                        detail = f"{stream.history.client} got {refused.status}: {refused.text}"
                        self.anomalies.append(Anomaly("lost", stream.history.response, detail))
                        break
                    self.retries[refused.status] += 1
                except (aiohttp.ClientError, OSError):
                    self.retries["connection"] += 1
                else:
                    continue
                wait = FIRST_RETRY_SECONDS if stream.cursor > cursor else 1.5 * wait
                await asyncio.sleep(min(wait, LONGEST_RETRY_SECONDS))
        finally:
            self.open.discard(stream)
        return stream

    async def _read(self, stream, payloads, drop_chance):
        async with aclosing(payloads):
            async for payload in payloads:
                event = orjson.loads(payload)
                if event["type"] == "error":
                    raise _Refused(event["status"], payload)
                if event["type"] == "response.created":
                    stream.history.response = event["response"]["id"]
                stream.history.events.append((event["sequence_number"], payload))
                stream.times.append(time.monotonic())
                stream.last_type = event["type"]
                if stream.has_ended and stream.history.client == "websocket":
                    return
                if not stream.has_ended and self._rng.random() < drop_chance:
                    self.retries["dropped on purpose"] += 1
                    return

    def _resume(self, stream):
        url = f"{stream.edge}/v1/responses/{stream.history.response}"
        query = {"stream": "true", "starting_after": stream.cursor}
        return self._sse(self.http.get(url, params=query))

    async def _sse(self, request):
        async with request as reply:
            if reply.status != 200:
                raise _Refused(reply.status, await reply.text())
            async for line in reply.content:
                if line.startswith(b"data: {") and line.endswith(b"\n"):
                    yield line[6:].strip()

    async def _socket(self, stream):
        async with self.http.ws_connect(f"{stream.edge}/v1/responses", heartbeat=10) as socket:
            subject = {"response_id": stream.history.response, "starting_after": stream.cursor}
            await socket.send_json({"type": "response.subscribe", **subject})
            async for message in socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    yield message.data.encode()

    async def status(self, method, url, **options):
        """The status of one request, or None if nothing answers."""
        with suppress(aiohttp.ClientError, OSError):
            async with self.http.request(method, url, **options) as reply:
                return reply.status
        return None


class _Refused(Exception):
    def __init__(self, status, text):
        self.status, self.text = status, text
