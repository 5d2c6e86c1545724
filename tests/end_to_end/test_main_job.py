"""The main job with nothing faked: real weights, real processes and a real broker."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.job import MODEL, check_replays, client_of, do_the_job, stop_cleanly
from tests.support.kafka import require_kafka
from tests.support.service import REAL, ROOT, Cluster, free_port, wait_until
from tokentape.schemas.settings import LogSettings

pytestmark = pytest.mark.weights


def test_in_one_process(tmp_path):
    settings = LogSettings(data=tmp_path / "data")
    with Cluster(settings, tmp_path, command=REAL, model=MODEL) as cluster:
        server = cluster.start("serve")
        cluster.wait_until_serving(server)
        client = client_of(server)
        runs = [do_the_job(client)]
        with ThreadPoolExecutor(16) as pool:
            runs += pool.map(lambda n: do_the_job(client, f"district {n} of Paris"), range(16))

        stop_cleanly(server)
        cluster.wait_until_serving(server.start())
        for events in runs:
            check_replays(client, events)


@pytest.mark.kafka
def test_as_four_processes(tmp_path):
    require_kafka()
    port = free_port()
    settings = LogSettings(kafka=f"127.0.0.1:{port}", data=tmp_path / "data")

    def wait_for_broker():
        with socket.socket() as probe:
            assert broker.is_alive, broker.printed()
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with Cluster(settings, tmp_path, command=REAL, model=MODEL) as cluster:
        broker = cluster.start("kafka", "--port", str(port))
        try:
            wait_until(wait_for_broker, 120)
            roles = [cluster.start(role) for role in ("worker", "processor", "edge")]
            cluster.wait_until_serving(roles[-1])
            client = client_of(roles[-1])
            events = do_the_job(client)

            for role in (*roles, broker):
                stop_cleanly(role)
            broker.start()
            wait_until(wait_for_broker, 120)
            for role in roles:
                role.start()
            cluster.wait_until_serving(roles[-1])
            check_replays(client, events)
            do_the_job(client, "Oslo")
        finally:
            broker.stop()  # Killing the command would orphan its JVM.


def test_the_demo():
    demo = subprocess.run(
        [sys.executable, ROOT / "examples" / "demo.py"], capture_output=True, text=True, check=False
    )
    assert demo.returncode == 0, demo.stderr
    numbers = [int(line.split()[0]) for line in demo.stdout.splitlines() if " response." in line]
    assert numbers == list(range(len(numbers)))
    assert "connection dropped" in demo.stdout
    assert "sunny" in demo.stdout.rpartition("Answer:")[2]
