"""How fast a processor drains a tape that was written while none ran."""

import asyncio
import itertools
import tempfile
from contextlib import aclosing
from pathlib import Path

import orjson
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from tests.benchmarks.pipeline.load import cpu_seconds
from tests.benchmarks.pipeline.paced import FORMAT, agent_tokens
from tests.benchmarks.pipeline.stand import module
from tests.benchmarks.workloads import TOOLS
from tests.support.kafka import unique_prefix
from tests.support.scripted import ScriptedEngine
from tests.support.service import REAL, Cluster
from tests.support.spine import Spine
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.connect import open_log

STREAMS = 256


async def create_topics(kafka, names, partitions):
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
    await admin.start()
    await admin.create_topics([NewTopic(name, partitions, 1) for name in names])
    await admin.close()


class Player(ScriptedEngine):
    tokens = agent_tokens()

    def plan(self, chat, prompting):
        return self.tokens, prompting.sampling


async def write_tape(spine, responses):
    """The real worker writes it, 256 responses at a time, so frames are as they would be live."""
    engine = Player(format=FORMAT, step_seconds=0.004, slots=STREAMS)
    for number in range(responses):
        partition = number % spine.topics.partitions
        await spine.submit(
            "Please help.", partition=partition, chat={"tools": TOOLS}, background=True
        )
    async with spine.worker(engine, max_open=STREAMS):
        idle = 0
        while idle < 10:
            await asyncio.sleep(0.1)
            idle = 0 if engine.sequences or not engine.chats else idle + 1


async def tokentape(kafka, responses=2048):
    """Tokens per CPU second, from its first delta until every response has its record."""
    with tempfile.TemporaryDirectory() as folder:
        settings = LogSettings(kafka=kafka, data=Path(folder), topic_prefix=unique_prefix())
        async with open_log(settings) as log:
            spine = await Spine.on(log, settings)
            await write_tape(spine, responses)
            with Cluster(settings, folder, command=REAL) as cluster:
                pid = cluster.start("processor").process.pid
                starts = dict.fromkeys(range(spine.topics.partitions), 0)
                async with aclosing(log.follow(spine.topics.deltas, starts)) as deltas:
                    await anext(deltas)
                before, seen = cpu_seconds(pid), set()
                async with aclosing(log.follow(spine.topics.records, starts)) as batches:
                    while len(seen) < responses:
                        seen.update(entry.key for entry in await anext(batches))
                return responses * len(Player.tokens) / (cpu_seconds(pid) - before)


async def textbook(kafka, tokens=30_000):
    topic = unique_prefix()
    await create_topics(kafka, [f"{topic}.in", f"{topic}.out"], 1)
    async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
        texts = itertools.islice(itertools.cycle(Player.tokens), tokens)
        for number, text in enumerate(texts):
            token = {"id": f"response-{number % STREAMS}", "token": number, "text": text}
            await producer.send(f"{topic}.in", orjson.dumps(token))
    output = TopicPartition(f"{topic}.out", 0)
    with (
        tempfile.TemporaryDirectory() as folder,
        module("textbook_faust", kafka, topic, folder) as app,
    ):
        async with AIOKafkaConsumer(bootstrap_servers=kafka) as consumer:

            async def reach(count):
                while (end := (await consumer.end_offsets([output]))[output]) < count:
                    await asyncio.sleep(0.05)
                return end, cpu_seconds(app.pid)

            (first, before), (last, after) = await reach(1), await reach(tokens)
    return (last - first) / (after - before)
