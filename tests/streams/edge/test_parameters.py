"""Each parameter that the SDKs document is acted on, refused by name, or known to be harmless."""

import pytest
from anthropic.types.beta import message_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params

from tests.streams.edge.wire import (
    FUNCTION,
    PATHS,
    SCHEMA,
    SDK_TYPES,
    TOOLS,
    body,
    create,
    events_in,
    user,
)
from tests.support.scripted import call, say
from tokentape.schemas.api.chat import ChatRequest
from tokentape.schemas.api.messages import MessagesRequest
from tokentape.schemas.api.responses import ResponsesRequest
from tokentape.schemas.ids import place_of
from tokentape.streams.jobs.hosting import Limits

REQUESTS = {"chat": ChatRequest, "responses": ResponsesRequest, "messages": MessagesRequest}
DOCUMENTED = {
    "chat": completion_create_params.CompletionCreateParamsBase,
    "responses": response_create_params.ResponseCreateParamsBase,
    "messages": message_create_params.MessageCreateParamsBase,
}
ACCOUNTING = "user safety_identifier service_tier prompt_cache_options prompt_cache_retention"
HARMLESS = {
    "chat": f"{ACCOUNTING} prediction verbosity",
    "responses": f"{ACCOUNTING} access_programs background_options context_management image "
    "storage_routing stream_options truncation",
    "messages": "betas billing_policy cache_control context_management diagnostics "
    "fallback_credit_token fallbacks inference_geo metadata server_timeout_minutes service_tier "
    "speed user_profile_id workspace_id",
}


@pytest.mark.parametrize("api", PATHS)
def test_no_documented_parameter_is_overlooked(api):
    known = {*REQUESTS[api].model_fields, *REQUESTS[api].REFUSED, *Limits.model_fields}
    assert set(DOCUMENTED[api].__annotations__) - known <= set(HARMLESS[api].split())


@pytest.mark.parametrize("api", PATHS)
def test_what_cannot_be_honoured_is_refused_by_name_unless_it_is_off(http, api):
    for name in REQUESTS[api].REFUSED:
        reply = http.post(PATHS[api], json=body(api, **{name: {}}))
        assert reply.status_code == 400
        assert f"`{name}` is not supported" in reply.json()["error"]["message"]
    create(http, api=api, ignore_eos=False, min_tokens=0, stop_token_ids=[], moderation=None)


def test_a_tool_loop_in_the_shape_that_codex_sends(server, http):
    group = {"type": "namespace", "name": "met", "description": "Forecasts."}
    asked = {
        "tools": [
            {"type": "function", "name": "shell", "strict": False, "parameters": SCHEMA},
            {**group, "tools": TOOLS["responses"]},
            {"type": "web_search", "external_web_access": False},
        ],
        "instructions": "You are an agent.",
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "client_metadata": {"window": "1"},
        "store": False,
        "stream": True,
    }
    history = user(say(call("met__weather", city="Oslo"), "It is cold."))
    events = events_in(http.post("/v1/responses", json=body("responses", history) | asked))
    for event in events:
        SDK_TYPES["responses"].validate_python(event)
    [made] = events[-1]["response"]["output"]
    assert (made["namespace"], made["name"]) == ("met", "weather")
    shell, weather = (tool["function"] for tool in server.engine.chats[-1].tools)
    assert (shell["name"], weather["name"]) == ("shell", "met__weather")
    assert weather["description"] == f"Forecasts.\n\n{FUNCTION['description']}"

    history += [made, {"type": "function_call_output", "call_id": made["call_id"], "output": "-3"}]
    history.append({"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"})
    events_in(http.post("/v1/responses", json=body("responses", history) | asked))
    *_, said, result = server.engine.chats[-1].messages
    assert (said.tool_calls[0].name, result.content) == ("met__weather", "-3")


def test_a_reference_needs_no_type(server, http):
    [item] = create(http, say("Hello."))["output"]
    create(http, [{"id": item["id"]}, *user("And?")])
    assert [message.content for message in server.engine.chats[-1].messages] == ["Hello.", "And?"]


def test_a_refusal_in_the_history_is_what_the_assistant_said(server, http):
    create(http, api="chat", messages=[{"role": "assistant", "refusal": "No."}, *user("Why?")])
    assert server.engine.chats[-1].messages[0].content == "No."


def test_anthropics_rarer_fields_reach_the_model(server, http):
    result = {"type": "tool_result", "tool_use_id": "c", "content": "No", "status": "failed"}
    create(
        http,
        [result],
        api="messages",
        tools=[{**TOOLS["messages"][0], "input_examples": [{"city": "Oslo"}]}],
        output_format={"type": "json_schema", "schema": SCHEMA},
    )
    chat = server.engine.chats[-1]
    assert chat.messages[0].content == "Error: No"
    assert chat.tools[0]["function"]["description"] == 'Example input: {"city":"Oslo"}'
    assert chat.response_format["json_schema"]["schema"] == SCHEMA


def test_a_chain_stays_with_the_worker_that_has_its_cache(http):
    for number in range(8):
        first = create(http, "Hello", prompt_cache_key=str(number))["id"]
        assert place_of(create(http, "And?", previous_response_id=first)["id"]) == place_of(first)
