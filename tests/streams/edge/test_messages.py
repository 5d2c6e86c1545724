import anthropic
import pytest
from anthropic.types import Message

from tests.streams.edge.wire import LOOP, SDK_TYPES, THOUGHT, TOOLS, body, create, events_in, user
from tests.support.scripted import FAIL, MODEL, REFUSE, call, say

ASKED = {"model": MODEL, "max_tokens": 1000, "tools": TOOLS["messages"]}


def test_the_accumulator_arrives_at_the_reply(claude, http):
    with claude.messages.stream(**ASKED, messages=user(LOOP)) as stream:
        streamed = stream.get_final_message()
    thinking, text, *calls = streamed.content
    assert (thinking.thinking, text.text, streamed.stop_reason) == (THOUGHT, "Looking.", "tool_use")
    assert [each.input for each in calls] == [{"city": "Zürich"}, {"city": 'Oslo "%d"'}]
    stored = Message.model_validate(http.get(f"/v1/messages/{streamed.id}").json())
    assert (stored.content[0].signature, stored.usage) == (thinking.signature, streamed.usage)
    assert [(each.id, each.input) for each in stored.content[2:]] == [
        (c.id, c.input) for c in calls
    ]


def test_every_event_is_one_of_the_sdks_and_has_its_event_line(http):
    reply = http.post("/v1/messages?beta=true", json=body("messages", stream=True))
    events = events_in(reply)
    for event in events:
        SDK_TYPES["messages"].validate_python(event)
    named = [line[7:] for line in reply.text.split("\n") if line.startswith("event: ")]
    assert named == [event["type"] for event in events]
    assert (named[0], *named[-2:]) == ("message_start", "message_delta", "message_stop")
    assert [e["index"] for e in events if e["type"] == "content_block_start"] == [0, 1, 2, 3]


def test_a_tool_loop_as_claude_code_sends_it(server, claude):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    asked = {**ASKED, "system": system, "thinking": {"type": "adaptive"}, "betas": ["anything"]}
    first = claude.beta.messages.create(**asked, messages=user(LOOP))
    results = [
        {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "-3"},
        {
            "type": "tool_result",
            "tool_use_id": first.content[3].id,
            "content": "No",
            "is_error": True,
        },
    ]
    turns = [*user(LOOP), {"role": "assistant", "content": first.content}, *user(results)]
    second = claude.beta.messages.create(**asked, messages=turns)
    assert (second.content[-1].text, second.stop_reason) == ("It is cold.", "end_turn")
    messages = server.engine.chats[-1].messages
    assert [(m.role, m.content) for m in messages] == [
        ("system", "Be brief."),
        ("user", LOOP),
        ("assistant", "Looking."),
        ("tool", "-3"),
        ("tool", "Error: No"),
    ]
    assert messages[2].reasoning == THOUGHT


def test_thinking_and_tool_choice_reach_the_engine(server, claude):
    claude.messages.create(
        **ASKED,
        messages=user(LOOP),
        thinking={"type": "enabled", "budget_tokens": 64},
        tool_choice={"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    )
    chat = server.engine.chats[-1]
    assert (chat.thinking, chat.reasoning_budget, chat.parallel_tool_calls) == (True, 64, False)
    assert chat.tool_choice == {"type": "function", "function": {"name": "weather"}}


def test_a_stop_sequence_is_named(claude):
    reply = claude.messages.create(
        **ASKED, messages=user(say("One END two")), stop_sequences=["END"]
    )
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")


def test_a_cut_call_says_max_tokens_and_shows_no_input(http):
    output = say(call("weather", city="A long name indeed"))
    reply = create(http, output, api="messages", max_tokens=26)
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", {})


def test_count_tokens(claude):
    counted = claude.messages.count_tokens(model=MODEL, messages=user("Hello there"))
    made = claude.messages.create(model=MODEL, max_tokens=9, messages=user("Hello there"))
    assert counted.input_tokens == made.usage.input_tokens > 0


def test_errors_raise_in_anthropics_shape(claude):
    with pytest.raises(anthropic.BadRequestError) as raised:
        claude.messages.create(**ASKED, messages=user(say(REFUSE)), stream=True)
    assert raised.value.body["type"] == "error"
    assert raised.value.body["error"]["type"] == "invalid_request_error"
    stream = claude.messages.create(**ASKED, messages=user(say("So far" + FAIL)), stream=True)
    with pytest.raises(anthropic.APIStatusError, match="The script failed"):
        list(stream)
