"""Real Apache Kafka brokers for tests, started the way `tokentape kafka` starts its own."""

import os
import secrets
from contextlib import contextmanager

import pytest

from tokentape.infra.kafka.broker import Broker, free_port, new_cluster_id
from tokentape.infra.kafka.jars import find_jars, find_java
from tokentape.schemas.base import OperatorError

EAGER = {
    "log.cleaner.backoff.ms": 500,
    "log.retention.check.interval.ms": 500,
    "log.initial.task.delay.ms": 0,
    "log.segment.delete.delay.ms": 0,
    "log.index.size.max.bytes": 1 << 20,
}
"""Expiry and compaction within seconds."""

QUICK_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
"""A short-lived broker spends more on the optimising compiler than it gets back."""


def require_kafka():
    """Skip the test if Kafka cannot run here, unless TOKENTAPE_TEST_REQUIRE_KAFKA=1."""
    try:
        find_java()
        find_jars()
    except OperatorError as error:
        give_up = pytest.fail if os.getenv("TOKENTAPE_TEST_REQUIRE_KAFKA") == "1" else pytest.skip
        give_up(str(error))


def new_broker(folder, properties=None, port=None, **options):
    """A broker of the test's own, not yet started. Use it in a `with`."""
    return Broker(
        folder, port or free_port(), EAGER | (properties or {}), jvm_options=QUICK_JVM, **options
    )


@contextmanager
def cluster(folder, size):
    """Running brokers that are also the controller quorum."""
    nodes = {node: (free_port(), free_port()) for node in range(1, size + 1)}
    voters = ",".join(f"{node}@127.0.0.1:{ports[1]}" for node, ports in nodes.items())
    cluster_id = new_cluster_id()
    brokers = [
        new_broker(
            folder / f"broker-{node}",
            {
                "node.id": node,
                "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}",
                "controller.quorum.voters": voters,
                "offsets.topic.replication.factor": min(3, size),
            },
            port,
            cluster_id=cluster_id,
        )
        for node, (port, controller) in nodes.items()
    ]
    try:
        for broker in brokers:
            broker.launch()
        for broker in brokers:
            broker.wait_until_ready()
        yield brokers
    finally:
        for broker in brokers:
            broker.kill()


def unique_prefix():
    return f"test-{secrets.token_hex(4)}"
