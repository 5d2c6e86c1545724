"""Workers, processors and edges as processes on Kafka, and what they leave on the log."""

import asyncio
import sys
from collections import defaultdict
from contextlib import contextmanager

import orjson

from tests.chaos.checker import Anomaly, Evidence, Truth, check, values
from tests.chaos.clients import tell
from tests.chaos.scripts import Script
from tests.streams.log.helpers import held
from tests.support.kafka import unique_prefix
from tests.support.scripted import MODEL
from tests.support.service import Cluster
from tokentape.schemas.settings import LogSettings
from tokentape.streams.catalog import register
from tokentape.streams.log.base import Topic
from tokentape.streams.log.connect import open_log

CHAOS = (sys.executable, "-m", "tests.chaos.scripts")
SETTLE_SECONDS = 30


class Deployment:
    def __init__(self, cluster, settings):
        self.cluster, self.settings = cluster, settings
        self.roles = defaultdict(list)

    def add(self, kind):
        data = self.cluster.folder / f"data-{len(self.cluster.roles)}"
        role = self.cluster.start(kind, env={"TOKENTAPE_DATA": str(data)})
        role.data = data
        self.roles[kind].append(role)
        return role

    def edges(self):
        return [edge.url for edge in self.roles["edge"]]

    async def start(self, **counts):
        async with open_log(self.settings) as log:
            self.topics = await register(log, self.cluster.model, self.settings.partitions)
        for kind, count in counts.items():
            for _ in range(count):
                self.add(kind)
        for edge in self.roles["edge"]:
            await asyncio.to_thread(self.cluster.wait_until_serving, edge)

    def tracebacks(self):
        """No fault should reach a role as an exception that it does not expect."""
        return [
            Anomaly("traceback", role.output.name, role.printed().rpartition("Traceback")[2][:400])
            for role in self.cluster.roles
            if "Traceback" in role.printed()
        ]

    async def judge(self, clients):
        """The run's truth and its anomalies. Records and snapshots get some time to catch up."""
        deadline = asyncio.get_running_loop().time() + SETTLE_SECONDS
        while True:
            is_last = asyncio.get_running_loop().time() > deadline
            evidence = await self.evidence()
            evidence.histories = clients.histories
            truth = Truth(evidence.tapes)
            anomalies = clients.anomalies + check(evidence, tell, truth)
            if is_last or not anomalies:
                return truth, anomalies + self.tracebacks()
            await asyncio.sleep(1)

    async def evidence(self):
        topics, evidence = self.topics, Evidence()
        snapshots = Topic(f"{topics.stem}.processor.snapshots", "compacted")
        async with open_log(self.settings) as log:

            async def whole(topic):
                return [await held(log, topic, number) for number in range(topics.partitions)]

            # In this order, all that is read has its cause in what is read after it.
            for entries in await whole(snapshots):
                for _, snapshot in list(values(entries))[-1:]:
                    fold = snapshot["state"]["fold"]
                    evidence.held |= {*fold["running"], *fold["paused"]}
            evidence.records = await whole(topics.records)
            evidence.deltas = await whole(topics.deltas)
            evidence.tapes = await whole(topics.tokens)
            for entries in await whole(topics.requests):
                for _, request in values(entries):
                    if request["type"] == "submit":
                        evidence.accepted[request["id"]] = _script(request)
        return evidence


def _script(request):
    message = request["chat"]["messages"][-1]["content"]
    return Script(orjson.loads(message[4:])) if message.startswith("say [") else None


@contextmanager
def deploy(kafka, folder, *, step_seconds=0.03, command=CHAOS, model=MODEL, env=None, **settings):
    settings = LogSettings(kafka=kafka, topic_prefix=unique_prefix(), **settings)
    env = {"SCRIPTED_STEP_SECONDS": str(step_seconds), **(env or {})}
    with Cluster(settings, folder, command=command, model=model, env=env) as cluster:
        yield Deployment(cluster, settings)
