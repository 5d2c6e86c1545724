"""The websocket: the SDK's lanes, and subscriptions to single responses."""

import pytest
from openai.types.responses import ResponsesServerEvent
from pydantic import TypeAdapter

from tests.streams.edge.wire import (
    ENDS,
    LOOP,
    TOOLS,
    body,
    create,
    replay,
    text_of,
    until,
    websocket,
)
from tests.support.scripted import MODEL, REFUSE, STALL, say

SERVER_EVENT = TypeAdapter(ResponsesServerEvent)


def test_the_sdk_runs_a_tool_loop_that_is_not_stored(server, client):
    def turn(**fields):
        connection.response.create(model=MODEL, tools=TOOLS["responses"], store=False, **fields)
        for event in connection:
            SERVER_EVENT.validate_python(event.to_dict())
            if event.type in ENDS:
                return event.response
        raise AssertionError("the socket closed")

    with client.responses.connect() as connection:
        first = turn(input=LOOP)
        outputs = [
            {"type": "function_call_output", "call_id": item.call_id, "output": "-3"}
            for item in first.output[2:]
        ]
        second = turn(input=outputs, previous_response_id=first.id)
    assert second.output_text == "It is cold."
    with websocket(server.url) as ws:
        ws.send("create", **body("responses", "More", previous_response_id=second.id))
        error = SERVER_EVENT.validate_python(next(ws))
    assert (error.status, error.error.code) == (400, "previous_response_not_found")


def test_the_stock_sdk_can_subscribe(client, http):
    response_id = create(http, api="chat")["id"]
    expected = replay(http, response_id, starting_after=3)
    with client.responses.connect() as connection:
        connection.send(
            {"type": "response.subscribe", "response_id": response_id, "starting_after": 3}
        )
        assert [connection.recv().to_dict() for _ in expected] == expected


def test_a_lane_is_in_order_and_holds_up_no_other(server):
    with websocket(server.url) as ws:
        ws.send("create", stream_id="a", **body("responses", say("First" + STALL)))
        ws.send("create", stream_id="a", **body("responses", say("Second")))
        stalled = until(ws, "response.output_text.delta")[0]["response"]["id"]
        ws.send("create", stream_id="b", **body("responses", say("Other")))
        assert {event["stream_id"] for event in until(ws, *ENDS)} == {"b"}
        ws.send("cancel", response_id=stalled)
        first, second = until(ws, *ENDS)[-1], until(ws, *ENDS)[-1]
    assert (first["stream_id"], first["response"]["status"]) == ("a", "cancelled")
    assert (second["stream_id"], text_of(second["response"])) == ("a", "Second")


def test_generate_false_only_prepares_state(server):
    with websocket(server.url) as ws:
        ws.send("create", generate=False, **body("responses", "One"))
        prepared = until(ws, *ENDS)[-1]["response"]
        ws.send("create", **body("responses", "Two", previous_response_id=prepared["id"]))
        until(ws, *ENDS)
    assert (prepared["status"], prepared["output"]) == ("completed", [])
    assert [message.content for message in server.engine.chats[-1].messages] == ["One", "Two"]


def test_one_socket_carries_many_subscriptions(server, http):
    ids = {f"s{number}": create(http, f"Number {number}")["id"] for number in range(40)}
    seen = {name: [] for name in ids}
    with websocket(server.url) as ws:
        for name, response_id in ids.items():
            ws.send("subscribe", response_id=response_id, stream_id=name)
        for _ in ids:
            for event in until(ws, *ENDS):
                seen[event.pop("stream_id")].append(event)
    assert seen == {name: replay(http, response_id) for name, response_id in ids.items()}


def test_nothing_follows_an_unsubscribe(server, http):
    response_id = create(http, say("So far" + STALL), background=True)["id"]
    with websocket(server.url) as ws:
        ws.send("subscribe", response_id=response_id)
        until(ws, "response.output_text.delta")
        ws.send("subscribe", response_id=response_id)
        assert until(ws, "error")[-1]["code"] == "stream_in_use"
        ws.send("unsubscribe", response_id=response_id)
        until(ws, "response.unsubscribed")
        http.post(f"/v1/responses/{response_id}/cancel")
        ws.send("subscribe", response_id=response_id, stream_id="again", snapshot=True)
        assert next(ws)["response"]["status"] == "cancelled"


def test_raw_deltas_leave_out_the_salt(server, http):
    with websocket(server.url) as ws:
        ws.send("subscribe", response_id=create(http)["id"], deltas=True, caught_up=True)
        deltas = [event["delta"] for event in until(ws, "response.caught_up")[:-1]]
    assert (deltas[0][0], deltas[-1][0]) == ("opened", "ended")
    assert deltas[0][3]["request"]["salt"] is None


@pytest.mark.parametrize(
    ("kind", "fields", "code"),
    [
        ("dance", {}, "invalid_request"),
        ("create", {"stream_id": "no spaces"}, "invalid_stream_id"),
        ("create", body("responses", background=True), "invalid_request"),
        ("create", body("responses", say(REFUSE)), "scripted_refusal"),
        ("create", body("responses", model="other"), "model_not_found"),
        ("subscribe", {}, "invalid_request"),
        ("subscribe", {"response_id": "resp_0"}, "not_found"),
        ("subscribe", {"batch": "b", "cursor": "yesterday"}, "invalid_request"),
        ("subscribe", {"batch": "b", "starting_after": 3}, "invalid_request"),
        ("cancel", {"response_id": "resp_0"}, "not_found"),
        ("steer", {"previous_response_id": "resp_0", "input": "Stop"}, "steering_not_supported"),
    ],
)
def test_a_bad_message_gets_an_error_and_the_socket_lives(server, kind, fields, code):
    with websocket(server.url) as ws:
        ws.send(kind, **fields)
        assert SERVER_EVENT.validate_python(next(ws)).error.code == code
        ws.connection.send("{")
        assert next(ws)["code"] == "invalid_json"
        ws.send("create", **body("responses", "Hello"))
        assert until(ws, *ENDS)[-1]["type"] == "response.completed"


def test_the_limit_on_lanes(server):
    with websocket(server.url) as ws:
        for lane in range(33):
            ws.send("create", stream_id=f"lane{lane}", **body("responses", "Hello"))
        error = until(ws, "error")[-1]
    assert (error["stream_id"], error["code"]) == ("lane32", "websocket_stream_limit_reached")


def test_a_cancel_that_fails_names_its_response(server):
    with websocket(server.url) as ws:
        ws.send("cancel", response_id="resp_none")
        error = next(ws)
    assert (error["code"], error["response_id"]) == ("not_found", "resp_none")
