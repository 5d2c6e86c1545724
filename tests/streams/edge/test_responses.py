import openai
import pytest
from openai.types.responses import Response, ResponseItem
from pydantic import BaseModel, TypeAdapter

from tests.streams.edge.wire import (
    LOOP,
    SDK_TYPES,
    THOUGHT,
    TOOLS,
    body,
    create,
    ended,
    error_of,
    events_in,
    replay,
    streaming,
    text_of,
    until,
)
from tests.support.scripted import FAIL, MODEL, REFUSE, STALL, call, say, think


def outputs_for(response):
    return [
        {"type": "function_call_output", "call_id": item["call_id"], "output": "-3"}
        for item in response["output"]
        if item["type"] == "function_call"
    ]


def seen(server):
    return [(message.role, message.content) for message in server.engine.chats[-1].messages]


@pytest.mark.parametrize(
    ("text", "fields", "last"),
    [
        (LOOP, {}, "response.completed"),
        (LOOP, {"background": True, "top_logprobs": 1}, "response.completed"),
        (LOOP, {"max_output_tokens": 45}, "response.incomplete"),
        (say(""), {"tool_choice": {"type": "function", "name": "weather"}}, "response.completed"),
        (say(think("Hm") + "So far" + FAIL), {}, "response.failed"),
        (say(REFUSE), {"background": True}, "response.failed"),
    ],
)
def test_every_event_is_one_of_the_sdks_and_leads_to_the_reply(http, text, fields, last):
    events = events_in(
        http.post("/v1/responses", json=body("responses", text, stream=True, **fields))
    )
    for event in events:
        SDK_TYPES["responses"].validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", last)
    final = events[-1]["response"]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert final["output"] == done
    assert http.get(f"/v1/responses/{final['id']}").json() == final
    assert replay(http, final["id"]) == events


def test_the_accumulator_streams_and_resumes(client):
    with client.responses.stream(model=MODEL, input=LOOP, tools=TOOLS["responses"]) as stream:
        numbers = [event.sequence_number for event in stream]
        final = stream.get_final_response()
    kinds = [item.type for item in final.output]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]
    assert (final.output[0].content[0].text, final.output_text) == (THOUGHT, "Looking.")
    with client.responses.stream(response_id=final.id, starting_after=7) as stream:
        assert [event.sequence_number for event in stream] == numbers[8:]
    raw = client.responses.retrieve(final.id, stream=True, starting_after=7)
    assert [event.sequence_number for event in raw] == numbers[8:]


def test_parse(server, client):
    class Answer(BaseModel):
        degrees: int

    reply = client.responses.parse(model=MODEL, input=say('{"degrees": 4}'), text_format=Answer)
    assert reply.output_parsed == Answer(degrees=4)
    assert reply.text.format.name == "Answer"
    assert server.engine.chats[-1].response_format["json_schema"]["schema"]["type"] == "object"


def test_a_chain_carries_everything_but_instructions(server, http):
    first = create(http, instructions="Be brief.")
    second = create(http, outputs_for(first), previous_response_id=first["id"])
    assert (text_of(second), second["previous_response_id"]) == ("It is cold.", first["id"])
    so_far = [("user", LOOP), ("assistant", "Looking."), ("tool", "-3"), ("tool", "-3")]
    assert seen(server) == so_far
    assert server.engine.chats[-1].messages[1].reasoning == THOUGHT
    third = create(http, "Thanks", previous_response_id=second["id"], instructions="Be kind.")
    later = [("assistant", "It is cold."), ("user", "Thanks")]
    assert seen(server) == [("system", "Be kind."), *so_far, *later]
    assert len({each["id"][:16] for each in (first, second, third)}) == 1  # One partition.


def test_output_sent_back_whole_or_by_reference_reads_like_a_chain(server, http):
    first = create(http)
    create(http, outputs_for(first), previous_response_id=first["id"])
    chained = server.engine.chats[-1].messages
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    for said in (first["output"], references):
        create(http, [{"role": "user", "content": LOOP}, *said, *outputs_for(first)])
        assert server.engine.chats[-1].messages == chained


def test_a_conversation_keeps_its_history(server, http):
    create(http, "One", conversation="kept")
    second = create(http, "Two", conversation={"id": "kept"})
    assert second["conversation"] == {"id": "kept"}
    assert seen(server) == [("user", "One"), ("assistant", "You said: One"), ("user", "Two")]


def test_a_cut_call_is_incomplete_and_is_not_chained(server, http):
    cut = create(http, say(call("weather", city="A long name indeed")), max_output_tokens=26)
    assert (cut["status"], cut["output"][0]["status"]) == ("incomplete", "incomplete")
    assert cut["incomplete_details"]["reason"] == "max_output_tokens"
    assert not any(e["type"].endswith("arguments.done") for e in replay(http, cut["id"]))
    create(http, "Go on", previous_response_id=cut["id"])
    assert not any(message.tool_calls for message in server.engine.chats[-1].messages)


def test_a_malformed_call_leaves_the_response_incomplete(http):
    reply = create(http, say('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo" oops'))
    assert Response.model_validate(reply).status == reply["output"][0]["status"] == "incomplete"


def test_background_work_can_be_polled_and_cancelled(client, http):
    queued = client.responses.create(model=MODEL, input=say("So far" + STALL), background=True)
    assert queued.status in ("queued", "in_progress")
    with http.stream("GET", f"/v1/responses/{queued.id}?stream=true") as reply:
        next(line for line in reply.iter_lines() if " far" in line)
    running = client.responses.retrieve(queued.id)
    assert (running.status, running.output_text) == ("in_progress", "So far")
    follow_up = http.post("/v1/responses", json=body("responses", previous_response_id=queued.id))
    assert error_of(follow_up) == (409, "response_in_progress")
    assert follow_up.headers["x-should-retry"] == "false"
    cancelled = client.responses.cancel(queued.id)
    assert (cancelled.status, cancelled.output[0].status) == ("cancelled", "incomplete")
    assert client.responses.cancel(queued.id) == cancelled
    SDK_TYPES["responses"].validate_python(replay(http, queued.id)[-1])


def test_a_failure_raises_in_the_sdk(client):
    asked = {"model": MODEL, "input": say("So far" + FAIL)}
    with pytest.raises(openai.InternalServerError):
        client.responses.create(**asked)
    stream = client.responses.create(**asked, stream=True)
    with pytest.raises(openai.APIError, match="The script failed"):
        list(stream)


def test_input_items_page_in_both_orders(client, http):
    first = create(http, instructions="Be brief.")
    second = create(http, outputs_for(first), previous_response_id=first["id"])
    rising = list(client.responses.input_items.list(second["id"], order="asc", limit=2))
    assert [item.type for item in rising] == [
        *("message", "reasoning", "message"),
        *2 * ["function_call"],
        *2 * ["function_call_output"],
    ]
    assert list(client.responses.input_items.list(second["id"])) == rising[::-1]
    for item in http.get(f"/v1/responses/{second['id']}/input_items").json()["data"]:
        TypeAdapter(ResponseItem).validate_python(item)


def test_input_tokens(client):
    counted = client.responses.input_tokens.count(model=MODEL, input="Hello there")
    made = client.responses.create(model=MODEL, input="Hello there")
    assert counted.input_tokens == made.usage.input_tokens > 0


def test_delete(client, http):
    response_id = create(http)["id"]
    client.responses.delete(response_id)
    for path in ("", "?stream=true", "/input_items"):
        assert http.get(f"/v1/responses/{response_id}{path}").status_code == 404
    assert http.delete(f"/v1/responses/{response_id}").status_code == 404


def test_delete_cuts_off_a_running_response(http):
    with streaming(http, "responses", say("Secret" + STALL)) as events:
        response_id = until(events, "response.output_text.delta")[0]["response"]["id"]
        assert http.delete(f"/v1/responses/{response_id}").json()["deleted"]
        assert list(events)[-1]["type"] in ("error", "response.incomplete")
    assert http.get(f"/v1/responses/{response_id}").status_code == 404


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_only_what_is_stored_outlives_its_end(http, api):
    assert ended(http, create(http, api=api)["id"])["status"] == "completed"
    unstored = create(http, api=api, store=False)["id"]
    assert error_of(http.get(f"/v1/responses/{unstored}")) == (404, "not_found")
    chained = http.post("/v1/responses", json=body("responses", previous_response_id=unstored))
    assert error_of(chained) == (400, "previous_response_not_found")


@pytest.mark.parametrize("unknown", ["nonsense", "resp_" + 35 * "0", "resp_%00"])
def test_an_unknown_id_is_404(http, unknown):
    assert error_of(http.get(f"/v1/responses/{unknown}")) == (404, "not_found")


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("store", [True, False])
def test_a_retry_with_the_same_key_gets_the_same_response(server, http, api, store):
    headers = {"idempotency-key": f"retry {api} {store}"}
    first = create(http, api=api, headers=headers, store=store)
    rendered = server.engine.chats[-1]
    assert create(http, api=api, headers=headers, store=store) == first
    assert server.engine.chats[-1] is rendered


def test_a_key_serves_one_request_and_does_not_undo_a_delete(http):
    headers = {"idempotency-key": "once"}
    first = create(http, "One", headers=headers)
    other = http.post("/v1/responses", json=body("responses", "Two"), headers=headers)
    assert error_of(other) == (409, "idempotency_key_reused")
    http.delete(f"/v1/responses/{first['id']}")
    again = http.post("/v1/responses", json=body("responses", "One"), headers=headers)
    assert error_of(again) == (409, "idempotency_key_spent")
