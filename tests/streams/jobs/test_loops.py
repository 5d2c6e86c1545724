import operator
import time

import httpx
import openai
import pytest
from openai.types.responses import Response
from prometheus_client import REGISTRY
from websockets.sync.client import connect

from tests.streams.jobs.support import calls_of, decide, ended, line, mcp, parked, start_batch
from tests.support.scripted import FAIL, MODEL, STALL, call, say, think
from tests.support.service import wait_until
from tokentape.schemas.files import KEPT_MS
from tokentape.schemas.runners import RUNNER_PATH, Hello, Tool
from tokentape.streams.clock import now_ms
from tokentape.streams.jobs import api
from tokentape.streams.jobs.api import runners

pytestmark = pytest.mark.usefixtures("shop")


def create(client, *turns, tools=None, **fields):
    return client.responses.create(model=MODEL, input=say(*turns), tools=tools or [mcp()], **fields)


def told(server):
    return [
        message.content for message in server.engine.chats[-1].messages if message.role == "tool"
    ]


def test_a_loop_runs_to_its_answer_in_one_response(client, server, shop):
    response = create(
        client, think("Look.") + call("look_up", order=1), call("refund", order=1), "Refunded."
    )
    Response.model_validate(response.to_dict())
    assert (response.status, response.output_text) == ("completed", "Refunded.")
    assert [item.type for item in response.output] == [
        "reasoning",
        "mcp_call",
        "mcp_call",
        "message",
    ]
    assert [item.output for item in calls_of(response)] == ["order 1 is late", "refunded 1"]
    assert [entry["key"] for entry in shop.ledger(1)] == [item.id for item in calls_of(response)]
    messages = server.engine.chats[-1].messages
    assert [message.role for message in messages] == ["user", *["assistant", "tool"] * 2]
    assert messages[1].reasoning == "Look."
    assert told(server) == ["order 1 is late", "refunded 1"]


def test_a_replay_gives_the_same_stream_and_runs_nothing(client, shop):
    live = list(create(client, call("refund", order=2), "Done.", stream=True))
    assert "response.mcp_call.completed" in [event.type for event in live]
    replayed = client.responses.retrieve(live[0].response.id, stream=True, starting_after=2)
    assert list(replayed) == live[3:]
    assert len(shop.ledger(2)) == 1


def test_parallel_calls_run_together_and_hold_no_model_slot(client, server, shop):
    calls = "\n".join(call("refund", order=order, gate="all") for order in (31, 32, 33))
    response = create(client, calls, "Done.", background=True)
    for order in (31, 32, 33):
        shop.wait_for_call(order)
    assert not server.engine.sequences
    shop.open("all")
    assert ended(client, response).status == "completed"
    assert told(server) == ["refunded 31", "refunded 32", "refunded 33"]


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (call("refund", order="four"), "'four' is not of type 'integer'"),
        (call("refund"), "'order' is a required property"),
        (call("steal", order=4), "no tool named 'steal'"),
        ('<tool_call>\n{"name": "refund", "arguments": {"order": 4,,}}\n</tool_call>', "malformed"),
    ],
)
def test_a_bad_call_goes_back_to_the_model_and_not_to_the_tool(client, server, shop, output, cause):
    before = shop.ledger()
    assert create(client, output, "Sorry.").output_text == "Sorry."
    assert cause in told(server)[0]
    assert shop.ledger() == before


def test_a_call_cut_by_the_token_limit_is_not_made(client, shop):
    response = create(client, call("refund", order=5), max_output_tokens=22)
    assert response.status == "incomplete"
    assert not shop.ledger(5)


def test_a_tools_error_goes_back_to_the_model(client, server):
    response = create(client, call("refund", order=-6), "No luck.")
    assert (response.status, calls_of(response)[0].status) == ("completed", "failed")
    assert "there is no such order" in told(server)[0]


def test_a_huge_result_is_cut_and_says_so(client):
    output = calls_of(create(client, call("flood"), "Done."))[0].output
    assert len(output.encode()) <= 256 << 10
    assert output.endswith("left out.]")


def test_a_structured_result_is_read_as_json_with_its_numbers_whole(client):
    output = calls_of(create(client, call("count"), "Done."))[0].output
    assert output == '{"grains":18446744073709551616}'


def test_a_forced_choice_holds_for_the_first_turn_only(client, server):
    create(client, call("look_up", order=7), "Done.", tool_choice="required")
    assert [chat.tool_choice for chat in server.engine.chats[-2:]] == ["required", "auto"]


def test_a_clients_own_call_ends_the_loop_after_the_hosted_ones(client, server, shop):
    tools = [mcp(), {"type": "function", "name": "ask", "parameters": {"type": "object"}}]
    first = create(client, call("ask") + "\n" + call("refund", order=8), "Done.", tools=tools)
    assert first.status == "completed"
    assert [item.type for item in first.output] == ["function_call", "mcp_call"]
    answer = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "yes"}
    second = client.responses.create(
        model=MODEL, previous_response_id=first.id, input=[answer], tools=tools
    )
    assert second.output_text == "Done."
    assert sorted(told(server)) == ["refunded 8", "yes"]
    assert len(shop.ledger(8)) == 1


def test_the_turn_limit_makes_no_call_whose_result_nobody_would_read(client, shop):
    response = create(client, call("refund", order=9), extra_body={"max_turns": 3})
    assert (response.status, response.incomplete_details.cause) == ("incomplete", "max_turns")
    assert len(shop.ledger(9)) == 2


def test_the_token_limit_spans_the_turns(client):
    response = create(client, call("look_up", order=10), max_output_tokens=100)
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.output_tokens == 100
    assert len(calls_of(response)) > 1


def test_the_call_limit_refuses_further_calls(client, server, shop):
    create(client, call("refund", order=11), call("refund", order=11), "Done.", max_tool_calls=1)
    assert len(shop.ledger(11)) == 1
    assert "may make no more" in told(server)[1]


@pytest.mark.parametrize("output", [STALL, call("refund", order=12, gate="never")])
def test_the_time_limit_ends_a_loop_that_generates_or_waits(client, output):
    response = create(client, output, extra_body={"max_seconds": 1})
    assert (response.status, response.incomplete_details.cause) == ("incomplete", "max_seconds")


def asking(client, server, order):
    tools = [{"type": "mcp", "server_label": "shop"}]
    response = create(client, call("refund", order=order), "Done.", tools=tools, background=True)
    return response, parked(server.url, response=response.id)[0]


def test_approval_is_needed_unless_it_is_waived(client, server, shop):
    response, waiting = asking(client, server, 13)
    assert (waiting["state"], waiting["name"]) == ("approval_requested", "refund")
    assert waiting["arguments"] == '{"order": 13}'
    assert create(client, call("refund", order=14), "Others go on.").status == "completed"
    assert decide(server.url, waiting, "resolve", output="no").status_code == 409
    assert decide(server.url, waiting, "approve", approve=False).status_code == 400
    assert not shop.ledger(13)
    assert decide(server.url, waiting, "approve", by="ops").status_code == 200
    assert decide(server.url, waiting, "deny").status_code in (404, 409)
    assert calls_of(ended(client, response))[0].output == "refunded 13"
    assert len(shop.ledger(13)) == 1


def test_operators_see_lines_calls_and_runners(client, server):
    def figure(name, **labels):
        return REGISTRY.get_sample_value(f"tokentape_{name}", labels)

    def figures():
        return [
            figure("parked_calls", model=MODEL, state="approval_requested"),
            figure("dispatched_calls_total", model=MODEL),
            figure("batch_lines_total", model=MODEL, status="completed"),
            figure("batch_lines_total", model=MODEL, status="failed"),
        ]

    def wait_for_changes(*changes):
        wait_until(lambda: tuple(map(operator.sub, figures(), before)) == changes)

    wait_until(lambda: (figure("tool_runners"), figures()[0]) == (1, 0))
    before, tools = figures(), [mcp(require_approval="always")]
    lines = [line("a", call("refund", order=18), "Done.", tools=tools), line("b", FAIL)]
    batch = start_batch(client, lines)
    wait_for_changes(1, 0, 0, 1)
    decide(server.url, parked(server.url, batch=batch.id)[0], "approve")
    wait_for_changes(0, 1, 1, 1)


def test_calls_that_nobody_decides_cannot_pile_up(client, server, monkeypatch):
    response, _ = asking(client, server, 19)
    monkeypatch.setattr(api, "MAX_OPEN_CALLS", 1)
    with pytest.raises(openai.RateLimitError, match="tokentape batch parked"):
        create(client, "Hello.")
    client.responses.cancel(response.id)


def test_a_label_is_forgotten_a_month_after_its_last_runner(client, server, monkeypatch):
    def offer(label):
        with connect(server.url.replace("http", "ws") + RUNNER_PATH) as edge:
            tools = [Tool(name="noop", parameters={"type": "object"})]
            edge.send(Hello(runner=label, label=label, tools=tools, capacity=1).model_dump_json())
            edge.recv()

    def is_known(label):
        body = {"model": MODEL, "input": "Hello.", "tools": [mcp(label)]}
        return httpx.post(f"{server.url}/v1/responses", json=body).is_success

    offer("recent")
    with monkeypatch.context() as past:
        past.setattr(runners, "now_ms", lambda: now_ms() - KEPT_MS - 1)
        offer("old")
    wait_until(lambda: not is_known("old"))
    assert is_known("recent")


def test_a_denial_goes_back_to_the_model(client, server, shop):
    response, waiting = asking(client, server, 15)
    assert decide(server.url, waiting, "deny", reason="Too large.").status_code == 200
    assert ended(client, response).output_text == "Done."
    assert told(server) == ["The call was denied. Too large."]
    assert not shop.ledger(15)


def test_a_cancelled_loop_leaves_no_parked_call(client, server, shop):
    response, waiting = asking(client, server, 16)
    assert client.responses.cancel(response.id).status == "cancelled"
    decide(server.url, waiting, "approve")
    while httpx.get(f"{server.url}/v1/parked_calls/{waiting['id']}").is_success:
        time.sleep(0.05)
    create(client, call("refund", order=17), "Done.")
    assert not shop.ledger(16)


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([mcp("nobody")], "tokentape tools --label nobody"),
        ([mcp(server_url="http://127.0.0.1:1/mcp")], "calls no MCP server itself"),
        ([mcp(), mcp()], "have a tool named 'look_up'"),
        ([mcp(allowed_tool=["look_up"], server_description="Ours.")], "allowed_tool: Extra"),
        ([mcp(allowed_tools=["steal"])], "It offers look_up, refund"),
        ([mcp(require_approval={"never": {"tool_name": ["look_up"]}})], "require_approval"),
    ],
)
def test_a_request_that_cannot_be_hosted_is_refused(client, tools, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        create(client, "Hello.", tools=tools)
