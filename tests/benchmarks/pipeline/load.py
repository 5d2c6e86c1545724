"""Many SSE clients, as cheap as they can be, since they share the cores with what is measured."""

import asyncio
import itertools
import re
import statistics
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import orjson
import psutil

from tests.benchmarks.workloads import TOOLS

BODY = orjson.dumps(
    {
        "model": "scripted",
        "messages": [{"role": "user", "content": "Please help with ticket %09d."}],
        "tools": TOOLS,
        "stream": True,
    }
)
TICKETS = itertools.count()
LAST_CHUNK = b"0\r\n\r\n"
STAMPS = re.compile(rb"@(\d+);")


def request():
    """Each is a conversation of its own, so they spread over the partitions."""
    body = BODY % next(TICKETS)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n"
    return head % len(body) + b"Content-Type: application/json\r\n\r\n" + body


def stamp():
    """A token that says when it was made."""
    return f"@{time.monotonic_ns() // 1000};"


@dataclass
class Tally:
    broken: int = 0
    delays: list[int] = field(default_factory=list)


class Client(asyncio.Protocol):
    """Asks again as soon as its answer is whole."""

    def __init__(self, tally):
        self.tally, self.tail, self.has_calls = tally, b"", False

    def connection_made(self, transport):
        self.transport = transport
        transport.write(request())

    def data_received(self, data):
        tally = self.tally
        if b"@" in data:
            now = time.monotonic_ns() // 1000
            tally.delays += [now - int(made) for made in STAMPS.findall(data)]
        seen = self.tail + data
        self.tail = seen[-40:]
        self.has_calls |= b'"name":"read_file"' in seen  # The last of the three.
        if seen.endswith(b"\r\n" + LAST_CHUNK):
            tally.broken += not (self.has_calls and b"[DONE]" in seen)
            self.has_calls = False
            self.transport.write(request())
        elif data.startswith((b"HTTP/1.1 4", b"HTTP/1.1 5")):
            tally.broken += 1


@dataclass
class Window:
    """What happened during the measured seconds."""

    seconds: float
    tally: Tally
    cpu: dict[str, float]

    def delay_ms(self, percentile):
        return statistics.quantiles(self.tally.delays, n=100)[percentile - 1] / 1000


def cpu_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


async def drive(url, pids, *, streams, ramp, seconds, at_edges=lambda: None):
    """Start the streams evenly over `ramp` seconds, so they are at all stages, then measure."""
    loop, address, tally = asyncio.get_running_loop(), urlsplit(url), Tally()
    transports, start = [], loop.time()
    for number in range(streams):
        await asyncio.sleep(start + ramp * number / streams - loop.time())
        connection = loop.create_connection(lambda: Client(tally), address.hostname, address.port)
        transports.append((await connection)[0])
    await asyncio.to_thread(at_edges)
    tally.delays = []
    before, start = {name: cpu_seconds(pid) for name, pid in pids.items()}, loop.time()
    await asyncio.sleep(seconds)
    cpu = {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()}
    window = Window(loop.time() - start, Tally(tally.broken, tally.delays[:]), cpu)
    await asyncio.to_thread(at_edges)
    for transport in transports:
        transport.abort()
    assert not window.tally.broken, f"{window.tally.broken} answers were wrong"
    return window
