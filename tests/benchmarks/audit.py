"""The audit at scale: search over a million calls, replay speed, and the memory of an export.

    python -m tests.benchmarks.audit                 both steps, at 100,000 and 1,000,000 calls
    python -m tests.benchmarks.audit fill FOLDER [--calls 1000000]
    python -m tests.benchmarks.audit measure FOLDER [--only search]

`fill` tops an embedded log up to that many calls, and lets the real sealer and index take them in.
`measure` starts an edge process on that folder, and uses HTTP and the real command line.
"""

import argparse
import asyncio
import random
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import orjson
import psutil
import uvloop

from tests.streams.audit.support import START, Audit, call_ids, record
from tests.support.scripted import call, think
from tests.support.service import REAL, free_port, get_json, wait_until
from tokentape.schemas.chat import Message
from tokentape.schemas.ids import place_of, response_id
from tokentape.schemas.settings import EdgeSettings, LogSettings
from tokentape.streams.audit.pieces import read_values
from tokentape.streams.edge.server import bind, run_edge
from tokentape.streams.log.connect import open_log

CALLS_PER_RESPONSE = 4
DISTINCT = 25_000
"""Outputs that are generated. Later responses repeat them, and replay leaves those out."""
PROSE = Path(argparse.__file__).read_text().split()
"""Text with a natural spread of words."""

QUERIES = {
    "newest, no filter": {},
    "one order": {"arg": "order=881"},
    "tool and order": {"tool": "refund", "arg": "order=881"},
    "common tool": {"tool": "refund"},
    "tool in the oldest hour": {"tool": "refund", "until": START + 3_600_000},
    "batch and outcome": {"batch": "batch_1", "outcome": "returned"},
    "conversation": {"conversation": "conversation_77"},
    "any anomaly": {"anomaly": "any"},
    "two common filters, no match": {"tool": "refund", "arg": "region=eu"},
    "four common filters, no match": {
        "tool": "lookup",
        "outcome": "unanswered",
        "arg": ["region=eu", "region=us"],
    },
    "a page of 1,000": {"tool": "lookup", "limit": 1000},
}


def response(rng, number, previous):
    """A turn with reasoning and four calls, which answers a call of the turn before."""
    calls = [
        call("refund", order=rng.randrange(100_000) if rng.random() > 0.01 else "unknown")
        if rng.random() < 0.5
        else call("lookup", query=rng.choice(PROSE), region=rng.choice(["eu", "us"]))
        for _ in range(CALLS_PER_RESPONSE)
    ]
    start = rng.randrange(len(PROSE))
    reasoning = " ".join(PROSE[start : start + 30])
    return record(
        think(reasoning) + "\n".join(calls), tenant="default", **context(number, previous)
    )


def copy(data, number, previous):
    """An earlier output as a new response, which is much quicker than parsing another."""
    made, fields = orjson.loads(data), context(number, previous)
    request = made["deltas"][0][3]["request"]
    request["chat"]["messages"] = [message.to_json() for message in fields.pop("messages")]
    made["id"] = response_id(place_of(made["id"]))
    request.update(fields, id=made["id"])
    for kind, _, _, value in made["deltas"]:
        if kind == "call_start":
            value["id"] = f"call_{secrets.token_hex(12)}"
    return made


def context(number, previous):
    messages = [Message(role="user", content=f"Ticket {number}")]
    if previous:
        messages.append(Message(role="tool", tool_call_id=call_ids(previous)[0], content="done"))
    return {
        "at": START + number * 1000,
        "messages": messages,
        "batch": f"batch_{number // 12_500}",
        "conversation": f"conversation_{number // 5}",
    }


async def fill(folder, calls):
    made, count = None, calls // CALLS_PER_RESPONSE
    async with open_log(LogSettings(data=folder)) as log:
        audit = await Audit.on(log, folder, partitions=1)
        _, before = await log.bounds(audit.topics.records, 0)
        for start in range(before, count, 100):
            rng, numbers = random.Random(start), range(start, start + 100)
            if start < DISTINCT:
                batch = [made := response(rng, number, made) for number in numbers]
            else:
                offsets = [number % DISTINCT for number in numbers]
                originals = await read_values(log, audit.topics.records, 0, offsets)
                batch = [made := copy(originals[n % DISTINCT], n, made) for n in numbers]
            await audit.publish(*batch)
        began = time.process_time()
        async with audit.sealer(), audit.archive(caught_up=False) as archive:
            while archive.index.chain_length("default") < count or not archive.is_final(made["id"]):
                await asyncio.sleep(0.2)
        seconds = time.process_time() - began
    size = sum(path.stat().st_size for path in (folder / "index").iterdir())
    added = calls - before * CALLS_PER_RESPONSE
    print(f"sealed and indexed {added:,} calls in {seconds:.0f} CPU s; index {size >> 20} MB")


async def serve(folder, port):
    settings = EdgeSettings(port=port)
    async with open_log(LogSettings(data=folder)) as log:
        await run_edge(log, settings, folder, bind(settings))


def run(*arguments, output, edge):
    """Runs `tokentape audit`. Gives its seconds and CPU seconds, and its and the edge's peak MB."""
    began = time.monotonic()
    with output.open("wb") as file:
        process = psutil.Popen([*REAL, "audit", *map(str, arguments)], stdout=file)
        cpu = own_peak = edge_peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                cpu, own_peak = (
                    sum(process.cpu_times()[:2]),
                    max(own_peak, process.memory_info().rss),
                )
            edge_peak = max(edge_peak, edge.memory_info().rss)
            time.sleep(0.02)
    assert process.returncode == 0, output.read_text()[-1000:]
    return time.monotonic() - began, cpu, own_peak >> 20, edge_peak >> 20


def search(url, _, edge):
    with httpx.Client(base_url=url, timeout=60) as client:
        for name, query in QUERIES.items():
            times, cpu = [], sum(edge.cpu_times()[:2])
            for _ in range(21):
                began = time.perf_counter()
                reply = client.get("/v1/audit/calls", params=query).raise_for_status()
                times.append(1000 * (time.perf_counter() - began))
            cpu = 1000 * (sum(edge.cpu_times()[:2]) - cpu) / len(times)
            print(
                f"{name:32} {len(reply.json()['data']):5} rows  first {times[0]:6.1f} ms  "
                f"median {statistics.median(times):6.1f} ms  worst {max(times):6.1f} ms  "
                f"edge CPU {cpu:5.1f} ms"
            )


def replay(url, scratch, edge):
    until, tokens = START + DISTINCT * 1000, 0
    with httpx.stream("GET", f"{url}/v1/audit/records", params={"until": until}) as reply:
        for line in reply.iter_lines():
            tokens += len(orjson.loads(line)["generations"][0]["ids"])
    moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(until / 1000))
    seconds, cpu, _, _ = run(
        "replay", "--until", moment, "--url", url, output=scratch / "out", edge=edge
    )
    print((scratch / "out").read_text().strip())
    print(
        f"replay: {tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:,.0f} tokens/s; "
        f"{tokens / cpu:,.0f} per CPU second of the command"
    )


def export(url, scratch, edge):
    exported, key = scratch / "export.jsonl", scratch / "key.pem"
    run("key", "--url", url, output=key, edge=edge)
    seconds, _, own, served = run("export", "--url", url, output=exported, edge=edge)
    size = exported.stat().st_size >> 20
    print(f"export: {size} MB in {seconds:.1f} s; peak memory {own} MB, the edge's {served} MB")
    seconds, _, own, _ = run("verify", exported, "--key", key, output=scratch / "out", edge=edge)
    print(f"verify: {seconds:.1f} s; peak memory {own} MB. {(scratch / 'out').read_text().strip()}")


def measure(folder, only=None):
    port, scratch = free_port(), folder / "scratch"
    url = f"http://127.0.0.1:{port}"
    scratch.mkdir(exist_ok=True)
    command = [sys.executable, "-m", __spec__.name, "serve", folder, "--port", str(port)]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: get_json(f"{url}/v1/audit/responses"))
            edge = psutil.Process(process.pid)
            for part in (search, replay, export):
                if only in (None, part.__name__):
                    part(url, scratch, edge)
        finally:
            process.kill()
            shutil.rmtree(scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["fill", "measure", "serve"], nargs="?")
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["search", "replay", "export"])
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    match options.step:
        case "fill":
            uvloop.run(fill(options.folder, options.calls))
        case "serve":
            uvloop.run(serve(options.folder, options.port))
        case "measure":
            measure(options.folder, options.only)
        case None:
            for calls in (options.calls // 10, options.calls):
                with tempfile.TemporaryDirectory() as folder:
                    uvloop.run(fill(Path(folder), calls))
                    measure(Path(folder))
