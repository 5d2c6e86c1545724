"""One Apache Kafka node in KRaft mode, on loopback."""

import base64
import fcntl
import os
import re
import socket
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from tokentape.infra.kafka.jars import find_jars, find_java
from tokentape.schemas.base import OperatorError

HOST = "127.0.0.1"
START_SECONDS = 180
STOP_SECONDS = 30

_READY = "Kafka Server started"
_JVM_OPTIONS = (
    "-Xmx768m",
    "-XX:+ExitOnOutOfMemoryError",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd HH:mm:ss",
    "-Dlog4j2.level=INFO",  # KAFKA_HOME brings Log4j in place of the simple logger.
)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


def new_cluster_id() -> str:
    return base64.urlsafe_b64encode(b"\0" + uuid.uuid4().bytes[1:]).decode().rstrip("=")


class Broker:
    """Keeps its data in `folder`. `properties` add to the broker's settings, or replace them."""

    def __init__(
        self,
        folder: Path,
        port: int,
        properties: Mapping[str, object] | None = None,
        *,
        format_options: Sequence[str] = (),
        jvm_options: Sequence[str] = (),
        cluster_id: str | None = None,
    ) -> None:
        self.folder = folder.absolute()
        self.port = port
        self.address = f"{HOST}:{port}"
        self.output = self.folder / "kafka.log"
        self.process: subprocess.Popen[bytes] | None = None
        self._properties = properties or {}
        self._format_options = ["--cluster-id", cluster_id or new_cluster_id(), *format_options]
        self._java = [find_java(), *_JVM_OPTIONS, *jvm_options, "-cp", f"{find_jars()}/*"]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        try:
            self.launch()
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def launch(self) -> None:
        try:
            socket.create_server((HOST, self.port)).close()
        except OSError as error:
            reason = os.strerror(error.errno or 0).lower()
            raise OperatorError(f"cannot listen on {self.address}: {reason}") from None
        config = self.folder / "server.properties"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_unused()
            config.write_text(self._config())
        except OSError as error:
            raise OperatorError(f"cannot keep Kafka's data in {self.folder}: {error}") from None
        if not (self.folder / "data" / "meta.properties").exists():
            tool = ["kafka.tools.StorageTool", "format", "--config", str(config)]
            result = subprocess.run(
                [*self._java, *tool, *self._format_options],
                cwd=self.folder,
                capture_output=True,
                text=True,
            )
            if result.returncode != 0:
                reason = _cause(result.stdout + result.stderr)
                raise OperatorError(f"Kafka could not prepare {self.folder}: {reason}")
        with self.output.open("wb") as output:
            self.process = subprocess.Popen(
                [*self._java, "kafka.Kafka", str(config)],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while _READY not in self.output.read_text(errors="replace"):
            if self.process is None or self.process.poll() is not None:
                raise self._exit_error()
            if time.monotonic() > deadline:
                raise OperatorError(f"Kafka did not start in {START_SECONDS} s: see {self.output}")
            time.sleep(0.1)

    def wait(self) -> None:
        """Block while the broker runs. It stops by itself only on a fault."""
        if self.process is not None:
            self.process.wait()
        raise self._exit_error()

    def stop(self) -> None:
        if self.process is not None:
            self.process.terminate()
            try:
                self.process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def _check_unused(self) -> None:
        """Kafka would refuse too, but only after we had overwritten the other's files."""
        with suppress(FileNotFoundError), (self.folder / "data" / ".lock").open("r+") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise OperatorError(f"another broker is using {self.folder}") from None

    def _exit_error(self) -> OperatorError:
        reason = _cause(self.output.read_text(errors="replace"))
        return OperatorError(f"Kafka stopped: {reason} (see {self.output})")

    def _config(self) -> str:
        controller = f"{HOST}:{free_port()}"
        properties = {
            "node.id": 1,
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.dedupe.buffer.size": 32 << 20,
            **self._properties,
        }
        return "".join(f"{name}={value}\n" for name, value in properties.items())


def _cause(output: str) -> str:
    errors = re.findall(r"^(?:Caused by: )?[\w.]+(?:Exception|Error): (.+)", output, re.MULTILINE)
    return str((errors or output.strip().splitlines() or ["it gave no reason"])[-1])
