"""How to reach the cluster: addresses, TLS and SASL, the same for every client."""

import asyncio
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiokafka.conn import AIOKafkaConnection, collect_hosts, create_conn
from aiokafka.errors import KafkaConnectionError, KafkaError, NodeNotReadyError

from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.base import LogUnavailable

PATIENCE_SECONDS = 8.0
"""How long a call waits for the cluster before it raises `LogUnavailable`."""
RETRY_SECONDS = 0.2
SESSION_SECONDS = 6.0
"""A silent member loses its partitions after this long. Brokers allow no less by default."""
HEARTBEAT_SECONDS = 0.5
"""A member learns at its next heartbeat that another has left."""

FAULTS = (KafkaError, OSError)
"""What aiokafka raises when the cluster is in trouble. `TimeoutError` is an `OSError`."""


def _is_connected(connection: AIOKafkaConnection) -> bool:
    reader, writer = connection._reader, connection._writer
    return reader is not None and not reader.at_eof() and not writer.is_closing()


# aiokafka notices a reset connection a turn of the event loop late. A write in between raises
# RuntimeError under uvloop, which would end a client's metadata task for good.
AIOKafkaConnection.connected = _is_connected


class Access:
    def __init__(self, settings: LogSettings) -> None:
        self.prefix = settings.topic_prefix
        self.servers = [server.strip() for server in (settings.kafka or "").split(",")]
        self.tls = _tls_context(settings)
        self.username = settings.kafka_username
        secret = settings.kafka_password
        self.password = secret.get_secret_value() if secret else None
        self.mechanism = settings.kafka_mechanism
        protocol = "SSL" if self.tls else "PLAINTEXT"
        self._connection: dict[str, Any] = {
            "client_id": self.prefix,
            "request_timeout_ms": int(PATIENCE_SECONDS * 1000),
            "security_protocol": f"SASL_{protocol}" if self.username else protocol,
            "ssl_context": self.tls,
            "sasl_mechanism": self.mechanism,
            "sasl_plain_username": self.username,
            "sasl_plain_password": self.password,
        }
        self.options = {"bootstrap_servers": self.servers, **self._connection}
        """Keyword arguments for any aiokafka client."""

    def name(self, name: str) -> str:
        """A topic's or group's name on the cluster."""
        return f"{self.prefix}.{name}"

    async def check(self) -> None:
        """Say why the cluster cannot be reached. aiokafka's clients only log the reason."""
        try:
            hosts = collect_hosts(self.servers)
        except ValueError:
            raise OperatorError(f"--kafka takes HOST:PORT,..., not {self.servers}") from None
        attempts = [asyncio.create_task(self._greet(host, port)) for host, port, _ in hosts]
        try:
            for attempt in asyncio.as_completed(attempts):
                if (reason := await attempt) is None:
                    return
        finally:
            for task in attempts:
                task.cancel()
        raise OperatorError(f"cannot reach Kafka at {','.join(self.servers)}: {reason}")

    async def _greet(self, host: str, port: int) -> str | None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                connection = await create_conn(host, port, **self._connection)
        except ConnectionRefusedError:
            return "nothing listens there (`tokentape kafka` starts a local broker)"
        except TimeoutError:
            return f"no answer in {PATIENCE_SECONDS:g} s"
        except (*FAULTS, ValueError, OverflowError) as error:
            return f"{_describe(error)} (check the address and the TLS and SASL settings)"
        connection.close()
        return None


@contextmanager
def unavailable_on_fault() -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        raise unavailable(error) from None


def unavailable(error: BaseException) -> LogUnavailable:
    is_silent = isinstance(error, KafkaConnectionError | NodeNotReadyError | TimeoutError)
    reason = "no broker answers" if is_silent else _describe(error)
    return LogUnavailable(f"Kafka is unavailable: {reason}")


def _describe(error: BaseException) -> str:
    return str(error) or type(error).__name__


def _tls_context(settings: LogSettings) -> ssl.SSLContext | None:
    if not (settings.kafka_tls or settings.kafka_ca_file or settings.kafka_cert_file):
        return None
    try:
        # OpenSSL reads the files itself, and takes a BOM, CRLF and text between certificates.
        context = ssl.create_default_context(cafile=settings.kafka_ca_file)
        if settings.kafka_cert_file:
            context.load_cert_chain(settings.kafka_cert_file, settings.kafka_key_file, password="")
    except OSError as error:
        raise OperatorError(
            f"the TLS files for Kafka must be readable, unencrypted PEM: {error}"
        ) from None
    return context
