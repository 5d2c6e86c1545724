"""What is particular to Kafka: topic settings, outages, security, and Faust."""

import asyncio
import signal
import subprocess
import sys
from contextlib import aclosing, suppress
from functools import partial

import pytest
import uvloop
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.consumer import fetcher

from tests.streams.log.certificates import write_certificate
from tests.streams.log.helpers import EVENTS, STATES, Collectors, held, running, until
from tests.support.kafka import new_broker, require_kafka, unique_prefix
from tests.support.service import ROOT
from tokentape.infra.kafka.broker import free_port
from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.base import LogUnavailable, Topic
from tokentape.streams.log.connect import open_log
from tokentape.streams.log.kafka import faust_host, reader, writer

pytestmark = pytest.mark.kafka


@pytest.fixture
def log_settings(kafka):
    return LogSettings(kafka=kafka, topic_prefix=unique_prefix())


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A broker that tests may stop. It also listens with mutual TLS, and with SASL over TLS."""
    require_kafka()
    folder = tmp_path_factory.mktemp("own")
    write_certificate(folder)
    ports = {name: free_port() for name in ("PLAINTEXT", "SSL", "SASL_SSL", "CONTROLLER")}
    modules = "org.apache.kafka.common.security"
    properties = {
        "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items()),
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL,"
        "CONTROLLER:PLAINTEXT",
        "controller.quorum.voters": f"1@127.0.0.1:{ports['CONTROLLER']}",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "both.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "cert.pem",
        "ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": f"{modules}.plain.PlainLoginModule "
        'required user_ada="sesame";',
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{modules}.scram."
        "ScramLoginModule required;",
    }
    scram = ["--add-scram", "SCRAM-SHA-512=[name=ada,password=sesame]"]
    with new_broker(folder, properties, ports["PLAINTEXT"], format_options=scram) as broker:
        broker.ports = ports
        yield broker
        broker.kill()


def secured(broker, listener, **settings):
    defaults = {"topic_prefix": unique_prefix(), "kafka_ca_file": broker.folder / "cert.pem"}
    return LogSettings(kafka=f"127.0.0.1:{broker.ports[listener]}", **defaults | settings)


async def refusal(settings):
    with pytest.raises(OperatorError) as caught:
        async with open_log(settings) as log:
            await log.ensure(EVENTS, 1)
    assert "\n" not in str(caught.value)
    return str(caught.value)


async def test_a_wrong_address_is_one_clear_line(log_settings):
    closed = f"127.0.0.1:{free_port()}"
    assert f"cannot reach Kafka at {closed}: nothing" in await refusal(LogSettings(kafka=closed))
    assert "HOST:PORT" in await refusal(LogSettings(kafka="127.0.0.1:nine"))
    assert "cannot create topic" in await refusal(
        log_settings.model_copy(update={"replication": 9})
    )
    one_of_two = log_settings.model_copy(update={"kafka": f"{closed}, {log_settings.kafka}"})
    async with open_log(one_of_two) as log:
        assert await log.ensure(EVENTS, 2) == 2


async def test_a_topic_with_the_broker_defaults_is_refused(log, log_settings):
    admin = AIOKafkaAdminClient(bootstrap_servers=log_settings.kafka)
    await admin.start()
    await admin.create_topics([NewTopic(f"{log_settings.topic_prefix}.plain", 1, 1)])
    await admin.close()
    for kept, setting in [
        ("retention", "max.message.bytes=17825792, not 1048588"),
        ("forever", "retention.ms=-1, not 604800000"),
        ("compacted", "max.compaction.lag.ms=1800000"),
    ]:
        with pytest.raises(OperatorError, match=setting):
            await log.ensure(Topic("plain", kept), 1)


async def test_faust_polls_briefly_and_commits_so_that_lag_shows(log, log_settings, monkeypatch):
    """Pins the private override: if Faust or aiokafka moves it, this fails."""
    waits = []

    class Spy(fetcher.FetchRequest):
        def __init__(self, max_wait_time, *arguments, **options):
            waits.append(max_wait_time)
            super().__init__(max_wait_time, *arguments, **options)

    monkeypatch.setattr(fetcher, "FetchRequest", Spy)
    monkeypatch.setattr(faust_host, "COMMIT_SECONDS", 0.3)
    await log.ensure(EVENTS, 1)
    admin = AIOKafkaAdminClient(bootstrap_servers=log_settings.kafka)
    await admin.start()

    async def has_committed():
        await log.append(EVENTS, 0, b"a")
        offsets = await admin.list_consumer_group_offsets(f"{log_settings.topic_prefix}.collect")
        return any(each.offset > 0 for each in offsets.values())

    folds = Collectors()
    async with running(log.run(folds.spec)):
        await until(folds.values)
        await until(has_committed)
    await admin.close()
    assert waits[0] == faust_host.RECOVERY_POLL_MS


def test_a_process_exits_even_if_faust_hangs_while_it_stops(log_settings):
    program = f"""
import threading, uvloop, asyncio, aiokafka
from tests.streams.log.helpers import *
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.connect import open_log
from tokentape.streams.log.kafka import faust_host
faust_host._STOP_SECONDS = 0.5
aiokafka.AIOKafkaConsumer.stop = lambda self: asyncio.Future()
async def main():
    settings = LogSettings(kafka="{log_settings.kafka}", topic_prefix="{unique_prefix()}")
    async with open_log(settings) as log:
        await log.ensure(EVENTS, 1)
        folds = Collectors()
        async with running(log.run(folds.spec)):
            await until(folds.values)
            [thread] = [t for t in threading.enumerate() if hasattr(t, "service")]
        await until(lambda: not thread.is_alive())
uvloop.run(main())
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120, cwd=ROOT)


def test_a_connection_that_was_just_reset_is_replaced(log_settings):
    """Pins the override of aiokafka's `connected`."""

    async def main():
        async with open_log(log_settings) as log:
            await log.ensure(EVENTS, 1)
            await log.bounds(EVENTS, 0)
            for connection in log._reader._client._conns.values():
                stream = connection._reader
                stream.feed_eof = partial(stream.set_exception, ConnectionResetError())
                connection._writer.transport.abort()
            await asyncio.sleep(0)
            return await log.bounds(EVENTS, 0)

    assert uvloop.run(main()) == (0, 0)


def test_faust_is_imported_only_to_run_a_fold(log_settings):
    program = f"""
import asyncio, sys
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.connect import open_log
async def main():
    assert "aiokafka" not in sys.modules
    async with open_log(LogSettings(kafka="{log_settings.kafka}")):
        assert "aiokafka" in sys.modules and "faust" not in sys.modules
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_erased_text_leaves_the_disk_of_a_quiet_broker(own):
    settings = LogSettings(kafka=own.address, topic_prefix="erasure", compaction_hours=1 / 3600)

    def on_disk():
        with suppress(FileNotFoundError):
            return b"".join(path.read_bytes() for path in own.folder.glob("data/era*/*.log*"))
        return on_disk()

    async with open_log(settings) as log:
        await log.ensure(STATES, 1)
        await log.append(STATES, 0, b"to be kept", b"a")
        await log.append(STATES, 0, b"to be erased", b"b")
        assert b"to be erased" in on_disk()
        await log.append(STATES, 0, None, b"b")
        await until(lambda: b"to be erased" not in on_disk())
        assert b"to be kept" in on_disk()


@pytest.mark.parametrize("way", ["certificate", "PLAIN", "SCRAM-SHA-512"])
async def test_every_client_gets_through_tls_and_sasl(own, way):
    if way == "certificate":
        files = {
            "kafka_cert_file": own.folder / "cert.pem",
            "kafka_key_file": own.folder / "key.pem",
        }
        settings = secured(own, "SSL", **files)
    else:
        login = {"kafka_username": "ada", "kafka_password": "sesame", "kafka_mechanism": way}
        settings = secured(own, "SASL_SSL", **login)
    folds = Collectors()
    async with open_log(settings) as log:
        await log.ensure(EVENTS, 1)
        await log.append(EVENTS, 0, b"a")
        async with aclosing(log.follow(EVENTS, {0: 0})) as batches:
            assert await anext(batches) == await held(log, EVENTS)
        async with aclosing(log.share("group", EVENTS)) as shares:
            assert await anext(shares) == {0}
        async with running(log.run(folds.spec)):
            await until(lambda: folds.values() == {0: ["a"]})


async def test_wrong_credentials_are_named(own):
    login = {"kafka_username": "ada", "kafka_password": "wrong-secret"}
    message = await refusal(secured(own, "SASL_SSL", **login))
    assert "Authentication failed" in message
    assert "wrong-secret" not in message
    untrusting = secured(own, "SASL_SSL", kafka_ca_file=None, kafka_tls=True, **login)
    assert "certificate verify failed" in await refusal(untrusting)
    assert "TLS and SASL settings" in await refusal(secured(own, "SSL"))
    assert "PEM" in await refusal(secured(own, "SSL", kafka_ca_file=own.folder / "kafka.log"))


async def test_sends_fail_during_an_outage_and_everything_resumes(own, monkeypatch):
    for module in (reader, writer):
        monkeypatch.setattr(module, "PATIENCE_SECONDS", 2)
    folds, followed, shares, acknowledged = Collectors(), [], [], []

    async def follow():
        async for batch in log.follow(EVENTS, {0: 0}):
            followed.extend(entry.value.decode() for entry in batch)

    async def share():
        async with aclosing(log.share("group", EVENTS)) as changes:
            async for change in changes:
                shares.append(change)

    async def write(value):
        with suppress(LogUnavailable):
            acknowledged.append((await log.append(EVENTS, 0, value.encode()), value))
            return True
        return False

    async def fill_the_buffer():
        with pytest.raises(LogUnavailable):
            for _ in range(8):
                await log.send(STATES, 0, bytes(1 << 20), b"key")

    async with open_log(LogSettings(kafka=own.address, topic_prefix=unique_prefix())) as log:
        await log.ensure(EVENTS, 1)
        await log.ensure(STATES, 1)
        async with running(follow()), running(share()), running(log.run(folds.spec)):
            await until(lambda: write("before"))
            await until(lambda: shares and folds.values().get(0))
            own.process.send_signal(signal.SIGSTOP)
            assert not await write("while frozen")
            own.process.send_signal(signal.SIGCONT)
            await until(lambda: write("thawed"))
            own.kill()
            assert await asyncio.gather(write("while dead"), fill_the_buffer()) == [False, None]
            with pytest.raises(LogUnavailable):
                await log.bounds(EVENTS, 0)
            await asyncio.to_thread(own.start)
            await until(lambda: write("after"))
            values = [entry.value.decode() for entry in await held(log, EVENTS)]
            await until(lambda: followed == folds.values().get(0) == values)
            async with aclosing(log.share("group", EVENTS)) as newcomer:
                assert await anext(newcomer) == set()  # So the first member is back in the group.
    assert "while dead" not in values
    assert all(values[offset] == value for offset, value in acknowledged)
    assert shares == [{0}]
