import asyncio
import json
import subprocess
import sys

import jsonschema
import pytest

from tests.models.fake_upstream import FakeUpstream
from tests.models.support import TICKET, Driver, chat, generate, generate_all, load, tool
from tokentape.models.engine import Finish
from tokentape.models.upstream import server as wire
from tokentape.models.upstream import stream
from tokentape.parsers import parse_message
from tokentape.schemas.base import OperatorError

STORY = "Once <think>upon</think> a time, 磁带 ran on and on."
SWITCH = tool("switch", "Set the light.", colour={"enum": ["red", "green"]})
RECORD = '{"customer": "Ann", "requested_action": "refund", "is_urgent": true}'


@pytest.fixture(params=["vllm", "sglang"])
async def server(request):
    async with FakeUpstream(request.param) as server:
        server.script = STORY
        yield server


@pytest.fixture
async def connect(server, tiny):
    return lambda **settings: asyncio.to_thread(tiny, **{"upstream": server.url} | settings)


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


async def test_tokens_go_up_and_come_back_as_ids(server, connect):
    engine, request = await connect(), chat(temperature=0.5, top_k=5)
    output = await generate(engine, request)
    assert (output.text, output.end) == (STORY, Finish("stop", 1, cached_tokens=7))
    longest = {"vllm": 900, "sglang": 772}[server.flavour]
    assert (engine.card.engine, engine.card.context_length) == ("upstream", longest)
    (sent,) = server.requests
    assert sent["prompt"] == engine.render(request).prompt_ids
    assert (sent["model"], sent["temperature"], sent["top_k"]) == ("served", 0.5, 5)
    assert sent["max_tokens"] == longest - len(sent["prompt"])


async def test_tenants_get_their_own_cache_salt(server, connect):
    engine = await connect()
    for tenant in "aab":
        await generate(engine, chat(max_tokens=1), tenant=tenant)
    first, second, third = (request["cache_salt"] for request in server.requests)
    assert first == second != third


async def test_many_streams_share_a_step(connect):
    driver = Driver(await connect())
    outputs = [driver.add(chat()) for _ in range(20)]
    await driver.finish()
    assert {output.text for output in outputs} == {STORY}
    assert driver.steps < sum(len(output.steps) for output in outputs) / 2


@pytest.mark.parametrize("fault", ["cut", "error", "abort", "silence"])
async def test_a_broken_stream_goes_on_from_its_tokens(server, connect, fault):
    engine = await connect()
    server.faults = [(fault, 19), 503, (fault, 2)]
    output = await generate(engine, chat(max_tokens=100))
    assert (output.text, output.end.reason) == (STORY, "stop")
    first, *_, last = server.requests
    assert (last["prompt"], last["max_tokens"]) == (first["prompt"] + output.ids[:21], 79)


async def test_a_stream_that_falls_silent_goes_on_over_a_new_connection(
    server, connect, monkeypatch
):
    monkeypatch.setattr(wire, "STALL_SECONDS", 0.1)
    engine = await connect()
    server.faults = [("hang", 5)]
    assert (await generate(engine, chat())).text == STORY


async def test_a_busy_server_is_still_sent_the_grammar(server, connect):
    server.script = RECORD
    engine = await connect()
    server.faults = [429, ("cut", 0)]
    assert (await generate(engine, chat(response_format=TICKET))).text == RECORD
    first, *_, last = server.requests
    assert first == last


async def test_steering_keeps_the_requests_biases_within_the_servers_limit(
    server, connect, monkeypatch
):
    monkeypatch.setattr(stream, "_MOST_BIASES", 300)
    server.grammars = "ignores"
    engine = await connect()
    shunned = [server.tokenizer.token_to_id(letter) for letter in "fF"]
    biases = dict.fromkeys(range(2, 302), 0.0) | dict.fromkeys(shunned, -100.0)
    output = await generate(engine, chat(response_format=TICKET, logit_bias=biases))
    assert json.loads(output.text)["is_urgent"] is True
    assert max(len(request["logit_bias"]) for request in server.requests) <= 300


async def test_a_sequence_goes_on_from_every_logged_cut(server, connect):
    server.script = RECORD
    engine, request = await connect(), chat(response_format=TICKET)
    whole = await generate(engine, request)
    assert whole.text == RECORD and len(server.requests) == 1
    for cut in range(len(whole.ids) + 1):
        rest = await generate(engine, request, logged=whole.ids[:cut])
        assert ("".join(whole.texts[:cut]) + rest.text, rest.end.reason) == (RECORD, "stop")


@pytest.mark.parametrize("since_start", [True, False])
@pytest.mark.parametrize("grammars", ["ignores", 400, 500])
async def test_output_is_valid_though_the_server_takes_no_grammar(
    server, connect, grammars, since_start
):
    server.grammars = grammars if since_start else "follows"
    engine = await connect()
    server.grammars = grammars
    call = chat(tools=[SWITCH], tool_choice="required", parallel_tool_calls=False, max_tokens=200)
    record, called = await generate_all(engine, [chat(response_format=TICKET), call])
    jsonschema.validate(json.loads(record.text), TICKET["json_schema"]["schema"])
    assert parse_message("smollm2", called.texts, tools=[SWITCH]).finish_reason == "tool_calls"
    assert record.end.reason == called.end.reason == "stop"


async def test_logprobs_take_the_chat_shape(connect):
    output = await generate(await connect(), chat(logprobs=1, max_tokens=1))
    best = {"token": "e", "logprob": -1, "bytes": [101]}
    assert output.logprobs == [{"token": "O", "logprob": -2, "bytes": [79], "top_logprobs": [best]}]
    assert output.end.reason == "length"


@pytest.mark.parametrize(("faults", "status"), [([400], 400), ([401], 502), ([503] * 99, 502)])
async def test_a_lasting_fault_ends_the_sequence(server, connect, monkeypatch, faults, status):
    monkeypatch.setattr(stream, "PATIENCE_SECONDS", 0.1)
    engine = await connect()
    server.faults = list(faults)
    failure = (await generate(engine, chat())).end
    assert failure.status == status and "no thanks" in failure.message


async def test_batch_work_queues_and_a_drop_closes_the_connection(server, connect):
    driver = Driver(await connect(max_batch=1))
    server.faults = [("hang", 0)]
    hung, queued = driver.add(chat(), live=False), driver.add(chat(), live=False)
    await until(lambda: server.open == 1)
    live = driver.add(chat())
    while not live.end:
        await driver.step()
    assert not queued.ids
    driver.drop(hung)
    await driver.finish()
    assert queued.text == STORY
    await until(lambda: server.open == 0)


async def test_a_wrong_setting_is_named(server, connect):
    with pytest.raises(OperatorError, match="end in /v1"):
        await connect(upstream=server.url.removesuffix("/v1"))
    with pytest.raises(OperatorError, match="serves served, not other"):
        await connect(upstream_model="other")
    server.key = "secret"
    with pytest.raises(OperatorError, match="--upstream-api-key"):
        await connect()
    await connect(upstream_api_key="secret")
    server.tokenizer.add_tokens(["tape"])
    with pytest.raises(OperatorError, match="does not tokenise as"):
        await connect(upstream_api_key="secret")


async def test_a_server_that_is_down_is_one_line(tiny_folder):
    async with FakeUpstream() as server:
        pass
    with pytest.raises(OperatorError, match="Cannot reach the upstream"):
        load(tiny_folder, upstream=server.url)


WITHOUT_TORCH = """
import asyncio, sys
sys.modules["torch"] = None
from tests.models.support import chat, generate, load
from tokentape.schemas.base import OperatorError
assert "transformers" not in sys.modules

async def main():
    engine = load(sys.argv[1], upstream=sys.argv[2])
    print((await generate(engine, chat())).text)
    await engine.close()

asyncio.run(main())
try:
    load(sys.argv[1])
except OperatorError as error:
    print(error)
"""


async def test_it_runs_without_torch(tiny_folder):
    async with FakeUpstream() as server:
        server.script = "Hello"
        command = [sys.executable, "-c", WITHOUT_TORCH, tiny_folder, server.url]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (
        "Hello\nThe worker needs torch: pip install 'tokentape[worker]'\n",
        "",
    )
