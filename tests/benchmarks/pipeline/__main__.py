"""Usage: python -m tests.benchmarks.pipeline [cost] [backlog] [delay] [scale] [idle]"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import httpx
import uvloop

from tests.benchmarks.pipeline import backlog, stand
from tests.benchmarks.pipeline.load import cpu_seconds, drive
from tests.benchmarks.pipeline.paced import agent_tokens
from tests.benchmarks.pipeline.plot import Comparison, draw
from tests.support.kafka import unique_prefix
from tests.support.service import REAL, ROOT, Cluster, free_port
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.kafka.log import KafkaLog

STREAMS, SECONDS = 256, 15
ROUNDS = 3
"""The two sides take turns, since a shared machine's speed drifts from minute to minute."""
RAMP = len(agent_tokens()) / 50
OURS = ("processor", "edge")


def cost(kafka):
    if not (python := stand.peers_python()):
        print("No baseline: run tests/benchmarks/setup_peers.sh DIR, set TOKENTAPE_BENCH_PEERS=DIR")
    ours, theirs = [], []
    with stand.pipeline(kafka) as pipeline, ExitStack() as stack:
        baseline = python and stack.enter_context(direct_server(python))
        for _ in range(ROUNDS):
            ours.append(pipeline.measure(streams=STREAMS, seconds=SECONDS))
            theirs += [baseline()] if baseline else []
        print(f"Kafka holds {pipeline.bytes_per_token():.0f} bytes per token")
    each = (f"{n} {median(one.us_per_token(n) for one in ours):.1f}" for n in ours[0].window.cpu)
    print(f"At {ours[0].tokens_per_second:.0f} tokens/s, us of CPU per token: {', '.join(each)}")
    if theirs:
        both = [one.us_per_token(*OURS) for one in ours]
        yield medians("CPU per token, us", both, "vLLM's front end", theirs)


@contextmanager
def direct_server(python):
    """Gives a function that measures its CPU per token."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def generated():
        return httpx.get(f"{url}/generated").json()["tokens"]

    with stand.module("direct_server", port, python=python) as server:
        stand.wait_for_port(port)
        load = {"streams": STREAMS, "ramp": RAMP, "seconds": SECONDS}
        yield lambda: stand.measure(url, {"it": server.pid}, generated, **load).us_per_token("it")


def medians(measure, ours, baseline, theirs):
    ratios = ", ".join(f"{one / other:.2f}" for one, other in zip(ours, theirs, strict=True))
    print(f"{measure}, ratio in each round: {ratios}")
    return Comparison(measure, median(ours), baseline, median(theirs))


def drain(kafka):
    ours = uvloop.run(backlog.tokentape(kafka.address))
    theirs = uvloop.run(backlog.textbook(kafka.address))
    yield Comparison("Backlog, tokens/s a core", ours, "Textbook Faust", theirs)


def delay(kafka):
    ours, theirs = [], []
    with stand.pipeline(kafka, stamps=True) as pipeline:
        for _ in range(ROUNDS):
            ours.append(pipeline.measure(streams=STREAMS, seconds=SECONDS).window)
            theirs.append(bare_relay(kafka))
    for p in (50, 99):
        mine, bare = ([window.delay_ms(p) for window in side] for side in (ours, theirs))
        yield medians(f"Delay p{p}, ms", mine, "Bare relay", bare)


def bare_relay(kafka):
    topic, port = unique_prefix(), free_port()
    names = [f"{topic}.in", f"{topic}.out"]
    uvloop.run(backlog.create_topics(kafka.address, names, KafkaLog.default_partitions))
    arguments = (kafka.address, topic, STREAMS, port)
    with (
        stand.module("bare_relay", "source", *arguments),
        stand.module("bare_relay", "relay", *arguments),
        stand.module("bare_relay", "sink", *arguments),
    ):
        stand.wait_for_port(port)
        url = f"http://127.0.0.1:{port}"
        return uvloop.run(drive(url, {}, streams=STREAMS, ramp=RAMP, seconds=SECONDS))


def scale(kafka):
    """The same tokens per second each time, so that only the one thing grows."""
    with stand.pipeline(kafka) as pipeline:
        base = pipeline.measure(streams=STREAMS, seconds=SECONDS).us_per_token(*OURS)
        stored = pipeline.generated()
        while pipeline.generated() < 10 * stored:
            pipeline.measure(streams=4 * STREAMS, seconds=10)
        old = pipeline.measure(streams=STREAMS, seconds=SECONDS).us_per_token(*OURS)
    yield Comparison("us per token, 10x the history", old, "1x", base)
    with stand.pipeline(kafka, length=10) as pipeline:
        long = pipeline.measure(streams=STREAMS, seconds=2 * SECONDS).us_per_token(*OURS)
    yield Comparison("us per token, 10x the length", long, "1x", base)
    limits = {"TOKENTAPE_MAX_OPEN": "4096", "TOKENTAPE_MAX_IN_FLIGHT": "4096"}
    with stand.pipeline(kafka, rate=5, env=limits) as pipeline:
        many = pipeline.measure(streams=10 * STREAMS, seconds=2 * SECONDS).us_per_token(*OURS)
    yield Comparison("us per token, 10x the streams", many, "1x", base)


def idle(kafka):
    def percent(pids):
        time.sleep(5)
        before = [*map(cpu_seconds, pids.values())]
        time.sleep(20)
        spent = (cpu_seconds(pid) - was for pid, was in zip(pids.values(), before, strict=True))
        return ", ".join(f"{name} {5 * s:.1f}%" for name, s in zip(pids, spent, strict=True))

    with (
        stand.pipeline(kafka) as pipeline,
        tempfile.TemporaryDirectory() as folder,
        Cluster(LogSettings(data=Path(folder)), folder) as cluster,
    ):
        cluster.wait_until_serving(server := cluster.start("serve"))
        print("Idle, of one core:", percent(pipeline.pids | {"serve": server.process.pid}))
    start = time.perf_counter()
    subprocess.run([*REAL, "--help"], check=True, capture_output=True)
    print(f"tokentape --help: {time.perf_counter() - start:.2f} s")
    yield from ()


MEASURES = {"cost": cost, "backlog": drain, "delay": delay, "scale": scale, "idle": idle}

if __name__ == "__main__":
    comparisons = []
    with stand.broker() as kafka:
        with stand.pipeline(kafka) as warm_up:  # The JVM compiles the broker's hot paths first.
            warm_up.measure(streams=STREAMS, seconds=int(os.getenv("BENCH_WARM_UP", 30)))
        for name in sys.argv[1:] or MEASURES:
            for comparison in MEASURES[name](kafka):
                print(comparison, flush=True)
                comparisons.append(comparison)
    if not sys.argv[1:]:
        draw(comparisons, ROOT / "docs" / "images" / "pipeline.svg")
