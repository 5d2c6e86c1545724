"""Baseline: the same two Kafka hops with nothing on them. No parser, state, API or archive.

`source` sends each partition a frame a step, `relay` copies frames to a second topic, and `sink`
writes each token to its client's socket. Usage: bare_relay ROLE KAFKA TOPIC STREAMS PORT
"""

import asyncio
import sys

import orjson
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from tests.benchmarks.pipeline.load import stamp
from tokentape.streams.log.kafka.log import KafkaLog

STEPS_PER_SECOND = 50
PARTITIONS = KafkaLog.default_partitions


async def frames(kafka, topic):
    consumer = AIOKafkaConsumer(bootstrap_servers=kafka)
    async with consumer:
        consumer.assign([TopicPartition(topic, n) for n in range(PARTITIONS)])
        while True:
            for batch in (await consumer.getmany(timeout_ms=1000)).values():
                for message in batch:
                    yield message


async def source(kafka, topic, streams, _):
    loop = asyncio.get_running_loop()
    async with AIOKafkaProducer(bootstrap_servers=kafka, enable_idempotence=True) as producer:
        due = loop.time()
        while True:
            due = max(due + 1 / STEPS_PER_SECOND, loop.time())
            await asyncio.sleep(due - loop.time())
            text = stamp()
            for partition in range(PARTITIONS):
                frame = [[stream, text] for stream in range(partition, streams, PARTITIONS)]
                await producer.send(f"{topic}.in", orjson.dumps(frame), partition=partition)


async def relay(kafka, topic, *_):
    async with AIOKafkaProducer(bootstrap_servers=kafka, enable_idempotence=True) as producer:
        async for message in frames(kafka, f"{topic}.in"):
            await producer.send(f"{topic}.out", message.value, partition=message.partition)


async def sink(kafka, topic, _, port):
    clients = {}

    class Connection(asyncio.Protocol):
        def data_received(self, data):
            clients[len(clients)] = self.transport

        def connection_made(self, transport):
            self.transport = transport

    await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port)
    async for message in frames(kafka, f"{topic}.out"):
        for stream, text in orjson.loads(message.value):
            if (client := clients.get(stream)) and not client.is_closing():
                client.write(b"data: %b\n\n" % text.encode())


if __name__ == "__main__":
    role, kafka, topic, streams, port = sys.argv[1:]
    run = {"source": source, "relay": relay, "sink": sink}[role]
    uvloop.run(run(kafka, topic, int(streams), int(port)))
