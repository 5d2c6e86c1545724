"""How long streams pause when a role dies or stops, with a standby running.

Two workers, processors and edges run on a real broker, and long streams flow on every partition.
Each trial hits one process and takes every stream's longest wait for its next event.
"""

import argparse
import asyncio
import random
import signal
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import uvloop
from aiokafka.admin import AIOKafkaAdminClient

from tests.chaos.clients import Clients, request_for
from tests.chaos.deployment import deploy
from tests.chaos.nemesis import KINDS
from tests.streams.log.helpers import until
from tests.support.kafka import cluster
from tests.support.scripted import call, say

STEP_SECONDS = 0.05
STREAMS = 16
TARGETS = {signal.SIGKILL: 10, signal.SIGTERM: 3}


async def settle(deployment):
    """Wait until both of each role are in service, so that the next victim holds partitions."""
    stem = f"{deployment.settings.topic_prefix}.{deployment.topics.stem}"
    admin = AIOKafkaAdminClient(bootstrap_servers=deployment.settings.kafka)

    async def is_shared(group):
        [reply] = await admin.describe_consumer_groups([group])
        [(_, _, state, _, _, members, *_)] = reply.groups
        return state == "Stable" and len(members) == 2

    await admin.start()
    try:
        for group in ("workers", "processor"):
            await until(partial(is_shared, f"{stem}.{group}"))
    finally:
        await admin.close()
    for edge in deployment.roles["edge"]:
        await asyncio.to_thread(deployment.cluster.wait_until_serving, edge)


async def trial(deployment, clients, role, number):
    """The longest pause of each stream that was open at the signal, or during the restart."""
    body = request_for(say(call("search", query="word " * 80, limit=1)))
    streams, is_over = [], False

    async def user():
        while not is_over:
            streams.append(await clients.create(body))

    await settle(deployment)
    async with asyncio.TaskGroup() as tasks:
        for _ in range(STREAMS):
            tasks.create_task(user())
        await until(lambda: sum(stream.is_in_call for stream in clients.open) == STREAMS)
        await asyncio.sleep(random.random())  # Out of step with heartbeats and snapshots.
        struck_at = time.monotonic()
        role.signal(number)
        if number == signal.SIGTERM:  # A rolling restart moves partitions again as it rejoins.
            await until(lambda: not role.is_alive)
            role.start()
            await settle(deployment)
        is_over = True
    if not role.is_alive:
        role.start()
    hit = [stream.times for stream in streams if stream.times[-1] > struck_at]
    return [max(b - a for a, b in pairwise(times) if b > struck_at) for times in hit]


async def measure(kafka, folder, kinds, trials):
    with deploy(kafka, folder, step_seconds=STEP_SECONDS) as deployment:
        await deployment.start(worker=2, processor=2, edge=2)
        print(f"{'role':10} {'signal':8} {'streams':>7} {'median':>7} {'p99':>7} {'target':>7}")
        async with Clients(deployment.edges, random.Random()) as clients:
            for kind in kinds:
                for number, target in TARGETS.items():
                    pauses = []
                    for index in range(trials):
                        role = deployment.roles[kind][index % 2]
                        pauses += await trial(deployment, clients, role, number)
                    pauses.sort()
                    median, p99 = (pauses[int(len(pauses) * share)] for share in (0.5, 0.99))
                    print(
                        f"{kind:10} {number.name:8} {len(pauses):7} {median:6.2f}s {p99:6.2f}s "
                        f"{target:6}s",
                        flush=True,
                    )
            _, anomalies = await deployment.judge(clients)
    assert not anomalies, anomalies


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.pauses", description=__doc__)
    parser.add_argument("--role", choices=KINDS, action="append", help="default: all")
    parser.add_argument("--trials", type=int, default=4, help="for each role and signal")
    parser.add_argument("--kafka", help="default: start a broker")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kafka = options.kafka or stack.enter_context(cluster(folder, 1))[0].address
        uvloop.run(measure(kafka, folder, options.role or KINDS, options.trials))


if __name__ == "__main__":
    main()
