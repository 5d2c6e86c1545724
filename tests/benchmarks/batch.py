"""What a batch costs.

    python -m tests.benchmarks.batch engine   tokens/s of a batch, beside the bare engine's
    python -m tests.benchmarks.batch scale    time and memory of 5,000 and of 50,000 lines
    python -m tests.benchmarks.batch loops    tool loops and calls a second

The last two use the scripted engine, so that they measure everything but the model.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import openai
import psutil
import uvloop

from tests.benchmarks.generation_load import request
from tests.streams.jobs.support import (
    FINISHED,
    agent_lines,
    check_agent_batch,
    jsonl,
    line,
    open_shop,
    start_batch,
)
from tests.support.kafka import unique_prefix
from tests.support.service import Cluster, serves
from tokentape.models.load import load_engine
from tokentape.schemas.settings import EdgeSettings, EngineSettings, LogSettings, WorkerSettings
from tokentape.streams.edge.server import bind
from tokentape.streams.edge.translate import translate
from tokentape.streams.launch import run_all
from tokentape.streams.log.connect import open_log

CHAT = "/v1/chat/completions"
POLL_SECONDS = 0.25


def clocks():
    return time.perf_counter(), time.process_time()


def rates(tokens, started):
    """A second of wall time, and a second of this process's CPU time."""
    return [tokens / (now - then) for now, then in zip(clocks(), started, strict=True)]


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none")


def run_batch(client, content, endpoint="/v1/responses"):
    """From the upload to the last byte of the output. Returns the batch and the seconds."""
    started = time.perf_counter()
    batch = start_batch(client, content, endpoint)
    while batch.status not in FINISHED:
        time.sleep(POLL_SECONDS)
        batch = client.batches.retrieve(batch.id)
    assert batch.request_counts.completed == batch.request_counts.total, batch
    with client.files.with_streaming_response.content(batch.output_file_id) as output:
        for _ in output.iter_bytes():
            pass
    return batch, time.perf_counter() - started


async def straight(engine, bodies):
    """Tokens a second with no log, parser or server: render, add everything, step."""
    started, tokens, unfinished = clocks(), 0, len(bodies)
    for key, body in enumerate(bodies):
        chat = translate("chat", body).chat
        plan = engine.plan(chat, engine.render(chat))
        engine.add(key, plan, choice=0, logged=[], tenant="straight", live=False)
    while unfinished:
        for progress in await engine.step():
            tokens += len(progress.ids)
            if progress.end:
                tokens += progress.end.stop_token is not None
                unfinished -= 1
    return rates(tokens, started)


class Lent:
    """An engine that outlives the worker."""

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    async def close(self):
        pass


async def batched(engine, bodies, kafka):
    lines = [{"custom_id": str(n), "url": CHAT, "body": body} for n, body in enumerate(bodies)]
    edge = EdgeSettings(port=0)
    with tempfile.TemporaryDirectory() as folder, bind(edge) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        settings = LogSettings(data=Path(folder), kafka=kafka, topic_prefix=unique_prefix())
        async with open_log(settings) as log, asyncio.TaskGroup() as tasks:
            roles = run_all(log, settings, Lent(engine), WorkerSettings(), edge, listener)
            serving = tasks.create_task(roles)
            while not await asyncio.to_thread(serves, url, engine.card.name):
                await asyncio.sleep(0.1)
            client = client_of(url)
            started = clocks()
            batch, _ = await asyncio.to_thread(run_batch, client, jsonl(lines), CHAT)
            measured = rates(batch.usage.output_tokens, started)
            serving.cancel()
    return measured


def beside_the_engine(options):
    settings = EngineSettings(model=options.model, threads=options.threads)
    engine, rng = load_engine(settings, shares_process=True), random.Random(0)

    def bodies(count):
        return [request("chat", options.model, rng) for _ in range(count)]

    async def measure():
        # The cache is kept by tenant, so each side warms its own with the shared system prompt.
        warm_up = [body | {"max_tokens": 1} for body in bodies(1)]
        await straight(engine, warm_up)
        await batched(engine, warm_up, options.kafka)
        ratios = []
        for turn in range(options.rounds):
            same = bodies(options.lines or 128)
            sides = {
                "engine": straight(engine, same),
                "batch": batched(engine, same, options.kafka),
            }
            got = {name: await sides[name] for name in sorted(sides, reverse=turn % 2 == 1)}
            ratios.append([a / b for a, b in zip(got["batch"], got["engine"], strict=True)])
            for name, (wall, cpu) in got.items():
                print(f"{name}: {wall:.1f} tokens/s, {cpu:.1f} per CPU second", flush=True)
        wall, cpu = map(statistics.median, zip(*ratios, strict=True))
        print(f"batch / engine: {wall:.1%}, and {cpu:.1%} by CPU time (medians of {len(ratios)})")
        await engine.close()

    uvloop.run(measure())


def serving(cluster):
    edge = cluster.start("serve")
    cluster.wait_until_serving(edge)
    return edge


def peak_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def at_scale(options):
    rules = " ".join(f"Rule {n}: check the order number twice." for n in range(20))
    for count in (options.lines or 5000, 10 * (options.lines or 5000)):
        content = jsonl(
            line(
                f"t-{n}", f"Ticket {n} is closed, with our thanks.", instructions=f"{n % 8} {rules}"
            )
            for n in range(count)
        )
        with tempfile.TemporaryDirectory() as folder, new_cluster(folder, options) as cluster:
            edge = serving(cluster)
            process = psutil.Process(edge.process.pid)
            before = sum(process.cpu_times()[:2])
            _, seconds = run_batch(client_of(edge.url), content)
            print(
                f"{count:,} lines ({len(content) / 1e6:.0f} MB): {seconds:.1f} s, "
                f"{sum(process.cpu_times()[:2]) - before:.1f} s of CPU, "
                f"peak memory {peak_megabytes(process.pid):.0f} MB",
                flush=True,
            )


def tool_loops(options):
    count = options.lines or 2000
    with tempfile.TemporaryDirectory() as folder, new_cluster(folder, options) as cluster:
        edge = serving(cluster)
        with open_shop(edge.url, folder) as shop:
            shop.start("--concurrency", "64")
            client = client_of(edge.url)
            batch, seconds = run_batch(client, jsonl(agent_lines(count)))
            check_agent_batch(client, batch, shop, count)
    print(f"{count:,} loops of 3 turns and 3 calls: {seconds:.1f} s, {count / seconds:.0f} loops/s")


def new_cluster(folder, options):
    data = Path(folder) / "data"
    return Cluster(
        LogSettings(data=data, kafka=options.kafka, topic_prefix=unique_prefix()), folder
    )


PARTS = {"engine": beside_the_engine, "scale": at_scale, "loops": tool_loops}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=PARTS, help="default: all")
    parser.add_argument("--kafka", help="a broker; default: the embedded log")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--lines", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for part in [options.part] if options.part else PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
