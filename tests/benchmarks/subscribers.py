"""Websocket subscribers on one edge: the memory each takes, and whether any loses an event.

Each role is a process of its own on Kafka. The growth of the edge in resident memory, from before
the first connection to when all are subscribed, and to its peak while the responses run, is divided
by the number of sockets. Each socket must get exactly the bytes of a replay over SSE.
"""

import argparse
import asyncio
import hashlib
import resource
import signal
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import orjson
import psutil
import uvloop
from websockets.asyncio.client import connect

from tests.benchmarks.pipeline.stand import broker
from tests.support.kafka import unique_prefix
from tests.support.scripted import MODEL, say
from tests.support.service import Cluster
from tokentape.schemas.settings import LogSettings

CONNECTING_AT_ONCE = 100


async def subscribe(sockets, url, response_id):
    ws = await sockets.enter_async_context(
        connect(f"ws{url.removeprefix('http')}/v1/responses", ping_interval=None, max_queue=None)
    )
    asked = {"type": "response.subscribe", "response_id": response_id, "caught_up": True}
    await ws.send(orjson.dumps(asked), text=True)
    seen, count = hashlib.sha256(), 0
    while b'"response.caught_up"' not in (event := await ws.recv(decode=False)):
        seen.update(event)
        count += 1
    return ws, seen, count


async def read_to_end(ws, seen, count):
    event, live = b"", 0
    while not event.startswith((b'{"type":"response.completed"', b'{"type":"error"')):
        seen.update(event := await ws.recv(decode=False))
        live += 1
    return seen.digest(), count + live, live


async def digest_over_sse(http, response_id):
    lines = (await http.get(f"/v1/responses/{response_id}?stream=true")).content.split(b"\n")
    events = [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: ")]
    return hashlib.sha256(b"".join(events)).digest(), len(events)


async def measure(edge, worker, responses, each, tokens):
    process = psutil.Process(edge.process.pid)
    async with (
        httpx.AsyncClient(base_url=edge.url, timeout=60) as http,
        AsyncExitStack() as sockets,
    ):
        worker.signal(signal.SIGSTOP)  # So that every subscriber is there for the live events.
        ids = []
        for number in range(responses):
            text = say(f"{number}" + " word" * (tokens - 1))
            body = {"model": MODEL, "input": text, "background": True}
            ids.append((await http.post("/v1/responses", json=body)).json()["id"])
        wanted, subscribers = ids * each, []
        before, began = process.memory_info().rss, time.perf_counter()
        for start in range(0, len(wanted), CONNECTING_AT_ONCE):
            some = wanted[start : start + CONNECTING_AT_ONCE]
            subscribers += await asyncio.gather(*(subscribe(sockets, edge.url, i) for i in some))
        connecting, idle = time.perf_counter() - began, process.memory_info().rss
        worker.signal(signal.SIGCONT)
        cpu, peak = sum(process.cpu_times()[:2]), idle
        reading = asyncio.gather(*(read_to_end(*subscriber) for subscriber in subscribers))
        while not (await asyncio.wait([reading], timeout=0.2))[0]:
            peak = max(peak, process.memory_info().rss)
        cpu = sum(process.cpu_times()[:2]) - cpu
        expected = {response_id: await digest_over_sse(http, response_id) for response_id in ids}
    results = reading.result()
    wrong = sum(got[:2] != expected[i] for got, i in zip(results, wanted, strict=True))
    live = sum(got[2] for got in results)
    idle_kb, peak_kb = ((rss - before) / len(wanted) / 1000 for rss in (idle, peak))
    print(
        f"{len(wanted):>11} {responses:>9} {connecting:>9.1f} "
        f"{idle_kb:>7.1f} {peak_kb:>7.1f} "
        f"{live:>11} {cpu / live * 1e6:>8.1f} {wrong:>5}"
    )
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100, help="in each response")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * resource.getrlimit(resource.RLIMIT_NOFILE)[1:])
    print("subscribers responses connect_s idle_KB peak_KB live_events us/event wrong")
    wrong = 0
    with broker() as kafka, tempfile.TemporaryDirectory() as folder:
        log = LogSettings(kafka=kafka.address, data=Path(folder), topic_prefix=unique_prefix())
        with Cluster(log, folder, env={"SCRIPTED_STEP_SECONDS": "0.05"}) as cluster:
            worker = cluster.start("worker")
            cluster.start("processor")
            for responses, each in ((250, 20), (1, 1000)):
                edge = cluster.start("edge")  # A new one, so that it has no freed memory to reuse.
                cluster.wait_until_serving(edge)
                wrong += uvloop.run(measure(edge, worker, responses, each, options.tokens))
                edge.stop()
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
