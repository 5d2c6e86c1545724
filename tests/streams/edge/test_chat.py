import json

import openai
import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel

from tests.streams.edge.wire import (
    FUNCTION,
    LOOP,
    SDK_TYPES,
    THOUGHT,
    TOOLS,
    body,
    client_of,
    create,
    events_in,
    user,
)
from tests.support.scripted import FAIL, MODEL, REFUSE, call, say
from tests.support.service import service

PATH = "/v1/chat/completions"


def chunks(http, text=LOOP, **fields):
    return events_in(http.post(PATH, json=body("chat", text, stream=True, **fields)))


def test_a_reply_has_reasoning_content_and_calls(http):
    reply = ChatCompletion.model_validate(create(http, api="chat"))
    [choice] = reply.choices
    assert (choice.message.reasoning, choice.message.content) == (THOUGHT, "Looking.")
    cities = [json.loads(each.function.arguments)["city"] for each in choice.message.tool_calls]
    assert cities == ["Zürich", 'Oslo "%d"']
    assert choice.finish_reason == "tool_calls"
    assert (
        0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    )
    assert reply.usage.prompt_tokens_details.cached_tokens == 0


def test_the_accumulator_arrives_at_the_reply(client):
    strict = [{"type": "function", "function": {**FUNCTION, "strict": True}}]
    with client.chat.completions.stream(
        model=MODEL, messages=user(LOOP), tools=strict, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    stored = client.chat.completions.retrieve(streamed.id)
    message, expected = streamed.choices[0].message, stored.choices[0].message
    assert (message.role, message.reasoning, message.content) == ("assistant", THOUGHT, "Looking.")
    assert [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls] == [
        (c.id, c.function.name, c.function.arguments) for c in expected.tool_calls
    ]
    assert message.tool_calls[0].function.parsed_arguments == {"city": "Zürich"}
    assert streamed.usage == stored.usage


def test_chunks_say_nothing_twice_and_usage_comes_last(http):
    sent = chunks(http, stream_options={"include_usage": True})
    for chunk in sent:
        SDK_TYPES["chat"].validate_python(chunk)
    *steps, finish, usage = sent
    assert (usage["choices"], finish["choices"][0]["finish_reason"]) == ([], "tool_calls")
    assert not any("usage" in chunk for chunk in [*steps, finish])
    deltas = [chunk["choices"][0]["delta"] for chunk in steps]
    assert {name for delta in deltas for name in delta} == {
        "role",
        "reasoning",
        "content",
        "tool_calls",
    }
    assert sum("role" in delta for delta in deltas) == 1
    calls = [each for delta in deltas for each in delta.get("tool_calls", ())]
    assert [each["index"] for each in calls] == sorted(each["index"] for each in calls)
    assert [each["index"] for each in calls if "id" in each] == [0, 1]
    assert sum("name" in each["function"] for each in calls) == 2


def test_the_stream_is_only_data_lines_and_ends_with_done(http):
    text = http.post(PATH, json=body("chat", stream=True)).text
    assert text.endswith("\n\ndata: [DONE]\n\n")
    assert all(line.startswith(("data: ", ": ping")) for line in text.split("\n") if line)
    assert "usage" not in text


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_second_turn_hands_the_model_what_it_said(server, client, field):
    first = client.chat.completions.create(model=MODEL, messages=user(LOOP), tools=TOOLS["chat"])
    said = first.choices[0].message.model_dump()
    said[field] = said.pop("reasoning")
    results = [
        {"role": "tool", "tool_call_id": each["id"], "content": [{"type": "text", "text": "-3"}]}
        for each in said["tool_calls"]
    ]
    second = client.chat.completions.create(
        model=MODEL, messages=[*user(LOOP), said, *results], tools=TOOLS["chat"]
    )
    assert second.choices[0].message.content == "It is cold."
    _, assistant, result, _ = server.engine.chats[-1].messages
    assert (assistant.reasoning, len(assistant.tool_calls)) == (THOUGHT, 2)
    assert (result.content, result.tool_call_id) == ("-3", assistant.tool_calls[0].id)


def test_the_reasoning_field_is_a_setting(embedded):
    settings = {"reasoning_field": "reasoning_content"}
    with service(embedded, edge=settings) as running, client_of(running) as http:
        message = create(http, api="chat")["choices"][0]["message"]
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks(http)]
    assert message["reasoning_content"] == THOUGHT
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == THOUGHT
    assert not any("reasoning" in each for each in [message, *deltas])


def test_several_choices_with_logprobs(client):
    asked = {"messages": user(say("One two three.")), "n": 3, "logprobs": True, "top_logprobs": 2}
    with client.chat.completions.stream(model=MODEL, **asked) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, client.chat.completions.create(model=MODEL, **asked)):
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        for choice in reply.choices:
            assert (choice.message.content, choice.finish_reason) == ("One two three.", "stop")
            assert "".join(entry.token for entry in choice.logprobs.content) == "One two three."
            assert len(choice.logprobs.content[0].top_logprobs) == 2


def test_parse_sends_its_schema_to_the_engine(server, client):
    class Answer(BaseModel):
        degrees: int

    reply = client.chat.completions.parse(
        model=MODEL, messages=user(say('{"degrees": 4}')), response_format=Answer
    )
    assert reply.choices[0].message.parsed == Answer(degrees=4)
    wanted = server.engine.chats[-1].response_format
    assert wanted["json_schema"]["schema"]["required"] == ["degrees"]


@pytest.mark.parametrize(
    ("output", "fields"),
    [
        (call("weather", city="A long name indeed"), {"max_tokens": 26}),
        ('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo" oops', {}),
    ],
)
def test_a_cut_or_malformed_call_finishes_with_length(http, output, fields):
    [choice] = create(http, say(output), api="chat", **fields)["choices"]
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (1, "length")
    assert chunks(http, say(output), **fields)[-1]["choices"][0]["finish_reason"] == "length"


def test_a_call_cut_before_its_name_is_left_out(http):
    reply = create(http, say('<tool_call>\n{"name": "' + "weather" * 9), api="chat", max_tokens=9)
    [choice] = reply["choices"]
    assert ("tool_calls" in choice["message"], choice["finish_reason"]) == (False, "length")
    assert not choice["message"]["content"]


def test_a_failure_raises_streaming_or_not(client):
    asked = {"model": MODEL, "messages": user(say("So far" + FAIL))}
    with pytest.raises(openai.InternalServerError, match="The script failed"):
        client.chat.completions.create(**asked)
    stream = client.chat.completions.create(**asked, stream=True)
    with pytest.raises(openai.APIError, match="The script failed"):
        list(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_the_workers_refusal_is_the_status(client, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model=MODEL, messages=user(say(REFUSE)), stream=stream)
    assert (raised.value.code, raised.value.param) == ("scripted_refusal", "messages")


def test_models(client, claude):
    assert [model.id for model in client.models.list()] == [MODEL]
    assert client.models.retrieve(MODEL).id == claude.models.list().data[0].id
    with pytest.raises(openai.NotFoundError, match=f"These are: {MODEL}"):
        client.chat.completions.create(model="gpt-4o", messages=user("Hello"))
