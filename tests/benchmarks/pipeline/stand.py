"""The processes under measurement."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import uvloop

from tests.benchmarks.pipeline.load import drive
from tests.benchmarks.pipeline.paced import agent_tokens
from tests.support.kafka import unique_prefix
from tests.support.service import ROOT, Cluster, free_port, wait_until
from tokentape.infra.kafka.broker import Broker
from tokentape.schemas.settings import LogSettings

PACED = (sys.executable, "-m", "tests.benchmarks.pipeline.paced")


@contextmanager
def broker():
    """Apache Kafka, as `tokentape kafka` runs it."""
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder), free_port()) as running:
        yield running
        running.kill()


@contextmanager
def module(name, *arguments, python=sys.executable):
    command = [python, "-m", f"tests.benchmarks.pipeline.{name}", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_port(port):
    def is_open():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_open, 180, f"port {port}")


def peers_python():
    """The interpreter of the venv that setup_peers.sh made, if there is one."""
    folder = os.getenv("TOKENTAPE_BENCH_PEERS")
    return folder and str(Path(folder) / "bin" / "python")


def disk_bytes(folder, pattern):
    return sum(file.stat().st_size for file in folder.glob(f"data/{pattern}/*.log"))


@dataclass
class Cost:
    tokens: float
    window: object

    @property
    def tokens_per_second(self):
        return self.tokens / self.window.seconds

    def us_per_token(self, *names):
        return sum(self.window.cpu[name] for name in names) * 1e6 / self.tokens


def measure(url, pids, count_tokens, **load):
    """CPU per token that the engine made meanwhile. Clients check that every answer is whole."""
    counts = []

    def count():
        counts.append((count_tokens(), time.monotonic()))

    window = uvloop.run(drive(url, pids, at_edges=count, **load))
    (first, began), (last, ended) = counts
    return Cost((last - first) * window.seconds / (ended - began), window)


class Pipeline:
    """A worker, a processor and an edge with default settings, each a process."""

    def __init__(self, kafka, cluster, prefix, *, rate, length):
        self.kafka, self.prefix = kafka, prefix
        self._seconds_per_answer = len(agent_tokens(length)) / rate
        self._metrics_port = free_port()
        self.roles = {
            "worker": cluster.start("worker", "--metrics-port", str(self._metrics_port)),
            "processor": cluster.start("processor"),
            "edge": cluster.start("edge"),
        }
        cluster.wait_until_serving(self.roles["edge"])
        self.url = self.roles["edge"].url
        self.pids = {name: role.process.pid for name, role in self.roles.items()}

    def generated(self):
        text = httpx.get(f"http://127.0.0.1:{self._metrics_port}/metrics").text
        return float(re.search(r'tokens_total\{kind="generated".*\} (\S+)', text)[1])

    def measure(self, *, streams, seconds):
        pids = self.pids | {"broker": self.kafka.process.pid}
        ramp = self._seconds_per_answer
        return measure(self.url, pids, self.generated, streams=streams, ramp=ramp, seconds=seconds)

    def bytes_per_token(self):
        return disk_bytes(self.kafka.folder, f"{self.prefix}.*") / self.generated()

    def memory_mb(self):
        """Without the pages of files, whose eviction could hide a leak."""
        usage = {name: psutil.Process(pid).memory_info() for name, pid in self.pids.items()}
        return {name: (each.rss - each.shared) / 1e6 for name, each in usage.items()}


@contextmanager
def pipeline(kafka, *, rate=50, length=1, stamps=False, env=None):
    env = {"BENCH_RATE": str(rate), "BENCH_LENGTH": str(length), **(env or {})}
    if stamps:
        env["BENCH_STAMPS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        settings = LogSettings(kafka=kafka.address, data=Path(folder), topic_prefix=unique_prefix())
        with Cluster(settings, folder, command=PACED, env=env) as cluster:
            yield Pipeline(kafka, cluster, settings.topic_prefix, rate=rate, length=length)
