"""`tokentape kafka`, as a user runs it."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.streams.log.helpers import EVENTS, held
from tests.support.kafka import QUICK_JVM, require_kafka
from tokentape.infra.kafka.broker import free_port
from tokentape.infra.kafka.jars import find_jars, find_java
from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.connect import open_log

TOKENTAPE = Path(sys.executable).with_name("tokentape")


def command(data, port):
    return [TOKENTAPE, "kafka", "--data", data, "--port", str(port)]


def complaint(data, port):
    result = subprocess.run(command(data, port), capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    return result.stderr


@contextmanager
def broker(data, stop_signal):
    port = free_port()
    env = os.environ | {"JAVA_TOOL_OPTIONS": " ".join(QUICK_JVM)}
    with subprocess.Popen(command(data, port), stdout=subprocess.PIPE, text=True, env=env) as child:
        try:
            assert f"--kafka 127.0.0.1:{port}" in child.stdout.readline()
            yield port
        finally:
            child.send_signal(stop_signal)
        assert child.wait(60) == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.kafka
async def test_it_keeps_its_data_and_refuses_a_busy_port_or_folder(tmp_path):
    require_kafka()
    data = tmp_path / "my data"
    with broker(data, signal.SIGINT) as port:
        async with open_log(LogSettings(kafka=f"127.0.0.1:{port}")) as log:
            await log.ensure(EVENTS, 1)
            await log.append(EVENTS, 0, b"kept")
        assert "address already in use" in complaint(tmp_path / "other", port)
        assert "another broker is using" in complaint(data, free_port())
    with broker(data, signal.SIGTERM) as port:
        async with open_log(LogSettings(kafka=f"127.0.0.1:{port}")) as log:
            assert [entry.value for entry in await held(log, EVENTS)] == [b"kept"]


def test_it_says_what_to_install(tmp_path, monkeypatch):
    for name in ("JAVA_HOME", "KAFKA_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("PATH", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with pytest.raises(OperatorError, match=r"no java in PATH.*apt install"):
        find_java()
    with pytest.raises(OperatorError, match="apt install maven"):
        find_jars()

    for name, script in {
        "java": """echo 'openjdk version "11.0.2"' >&2""",
        "mvn": "echo '[ERROR] no route to the repository'; exit 1",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o700)
    with pytest.raises(OperatorError, match="too old"):
        find_java()
    with pytest.raises(OperatorError, match="could not fetch Kafka: no route"):
        find_jars()
    assert not list((tmp_path / "tokentape").iterdir())


def test_kafka_home_is_used_in_place_of_maven(tmp_path, monkeypatch):
    monkeypatch.setenv("KAFKA_HOME", str(tmp_path))
    with pytest.raises(OperatorError, match="holds no Apache Kafka 4"):
        find_jars()
    (tmp_path / "libs").mkdir()
    (tmp_path / "libs" / "kafka_2.13-4.1.2.jar").touch()
    assert find_jars() == tmp_path / "libs"
