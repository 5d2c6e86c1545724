"""A simulation cannot vouch for Kafka, Faust, SQLite or torch, so these kill the real ones."""

import asyncio
import random
import resource

import jsonschema
import orjson
import pytest

from tests.chaos.checker import History, Truth, check_history, values
from tests.chaos.clients import Clients, Stream, request_for, tell
from tests.chaos.deployment import CHAOS, deploy
from tests.chaos.storm import storm
from tests.streams.log.helpers import held, until
from tests.support.kafka import cluster, require_kafka
from tests.support.scripted import call, say
from tests.support.service import REAL, Cluster
from tokentape.schemas.settings import LogSettings
from tokentape.streams.catalog import registered
from tokentape.streams.log.connect import open_log

SHORT_ROUND = [
    "terminate worker",
    "terminate processor",
    "pause worker",
    "pause processor",
    "wipe edge",
    "kill worker",
    "kill processor",
    "kill broker",
]
LONG_CALL = say(call("search", query="word # " * 60, limit=1))


async def inside_a_call(clients, body):
    """A stream whose arguments have begun to flow, and the task that reads it to its end."""
    stream = Stream(History("", "creator"))
    reading = asyncio.create_task(clients.create(body, stream=stream))
    await until(lambda: reading.done() or (stream.is_in_call and len(stream.times) > 8), 120)
    assert not reading.done(), clients.anomalies
    return stream, reading


@pytest.mark.kafka
async def test_a_short_round_of_every_kind_of_fault(tmp_path):
    require_kafka()
    pace = {"users": 24, "responses": 40}
    with cluster(tmp_path, 1) as [broker]:
        report = await storm(
            broker.address, [broker], tmp_path, random.Random(0), SHORT_ROUND, **pace
        )
    assert report.anomalies == [], str(report)
    assert report.nemesis.in_call == len(SHORT_ROUND)
    assert report.truth.taken_over_in_call
    assert report.nemesis.refusals


@pytest.mark.kafka
@pytest.mark.weights
async def test_a_constrained_call_goes_on_under_another_worker(kafka, tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    cities = {f"city_{n}": {"enum": ["Paris", "Oslo", "Lima"]} for n in range(10)}
    schema = {"type": "object", "properties": cities, "required": list(cities)}
    body = {
        "input": "Plan a trip through ten cities.",
        "tools": [{"type": "function", "name": "plan_trip", "parameters": schema}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_output_tokens": 300,
    }
    env = {"OMP_NUM_THREADS": "1", "TOKENTAPE_CACHE_TOKENS": "4096"}
    with deploy(kafka, tmp_path, command=REAL, model=model, env=env, partitions=1) as deployment:
        await deployment.start(worker=2, processor=1, edge=1)
        workers = deployment.roles["worker"]
        await until(lambda: all("worker partitions" in each.printed() for each in workers), 180)
        async with Clients(deployment.edges, random.Random(0)) as clients:
            stream, reading = await inside_a_call(clients, body)
            [tape] = (await deployment.evidence()).tapes
            owner = [value["worker"] for _, value in values(tape) if "worker" in value][-1]
            next(each for each in workers if owner.endswith(f":{each.process.pid}")).kill()
            await reading
            truth, anomalies = await deployment.judge(clients)
    assert anomalies == []
    assert truth.taken_over_in_call == {stream.history.response}
    [made] = orjson.loads(stream.history.events[-1][1])["response"]["output"]
    assert made["status"] == "completed"
    jsonschema.validate(orjson.loads(made["arguments"]), schema)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process's files")
async def test_the_embedded_server_survives_a_full_disk_and_kill_9(tmp_path):
    settings, env = LogSettings(data=tmp_path / "data"), {"SCRIPTED_STEP_SECONDS": "0.02"}
    with Cluster(settings, tmp_path, command=CHAOS, env=env) as roles:
        server = roles.start("serve")
        await asyncio.to_thread(roles.wait_until_serving, server)
        second = roles.start("serve")
        assert await asyncio.to_thread(second.process.wait) == 1
        assert "another tokentape server is using" in second.printed()

        async with Clients(lambda: [server.url], random.Random(0)) as clients:
            stream, reading = await inside_a_call(clients, request_for(LONG_CALL))
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
            url = f"{server.url}/v1/responses"
            assert await clients.status("POST", url, json=request_for("Anyone?")) == 503
            await asyncio.sleep(2.5)  # Long enough for every periodic write to fail too.
            seen = len(stream.times)
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
            await until(lambda: len(stream.times) > seen + 5)
            assert server.is_alive and stream.is_in_call

            server.kill()
            server.start()
            await asyncio.wait_for(reading, 60)
            replay = await clients.watch(stream.history.response, socket=True)
    async with open_log(settings) as log:
        [topics] = await registered(log)
        truth = Truth([await held(log, topics.tokens)])
    [(response, deltas)] = truth.deltas.items()
    assert (truth.anomalies, truth.takeovers[response]) == ([], 2)
    assert deltas[-1][3]["status"] == "completed"
    for history in (stream.history, replay.history):
        assert list(check_history(history, tell(deltas))) == []
