"""Bad input and overload get a quick, clear answer, in the API's own shape."""

import copy
import json
import random

import pytest
from pydantic import ValidationError

from tests.streams.edge.wire import (
    FUNCTION,
    PATHS,
    TOOLS,
    body,
    client_of,
    create,
    error_of,
    user,
    websocket,
)
from tests.support.scripted import STALL, say
from tests.support.service import service
from tokentape.schemas.api.chat import ChatRequest
from tokentape.schemas.api.messages import MessagesRequest
from tokentape.schemas.api.responses import ResponsesRequest
from tokentape.schemas.base import Refusal
from tokentape.schemas.codec import encode
from tokentape.streams.edge.bodies import MAX_BODY_BYTES
from tokentape.streams.edge.translate import translate

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        ('{"input": "é"}'.encode("latin-1"), 400, "not valid JSON"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, 400, "nested more than 64"),
        (rb'{"input": "\ud83d"}', 400, "surrogate"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "limit of 4 MiB"),
    ],
    ids=["cut", "array", "latin-1", "deep", "surrogate", "very deep", "large"],
)
def test_a_bad_body(http, api, content, status, cause):
    reply = http.post(PATHS[api], content=content)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True)
    assert (reply.json().get("type") == "error") == (api == "messages")


def test_a_body_with_no_length_is_limited_too(http):
    assert http.post("/v1/responses", content=iter(5 * [b" " * (1 << 20)])).status_code == 413


def test_a_byte_order_mark_nulls_and_unknown_fields_do_no_harm(http):
    sent = body("chat", "Hello", tools=None, stop=None, model=None, service_tier="flex")
    reply = http.post(PATHS["chat"], content=json.dumps(sent).encode("utf-8-sig"))
    assert reply.json()["choices"][0]["message"]["content"] == "You said: Hello"


@pytest.mark.parametrize(
    ("api", "fields", "cause"),
    [
        ("chat", {"messages": []}, "messages: List should have at least 1 item"),
        ("chat", {"messages": user([IMAGE])}, "messages[0].content[0]: only text"),
        ("chat", {"messages": [{"role": "user"}]}, "needs content"),
        ("chat", {"n": 17}, "n: Input should be less than or equal to 16"),
        ("chat", {"max_tokens": 0}, "max_tokens"),
        ("chat", {"stream": "perhaps"}, "stream"),
        ("chat", {"tools": TOOLS["chat"] * 513}, "at most 512"),
        ("chat", {"tools": TOOLS["chat"] * 2}, "Two tools are named 'weather'"),
        ("chat", {"tools": [], "tool_choice": "required"}, "there are no tools"),
        ("chat", {"functions": [FUNCTION]}, "Use `tools`"),
        ("chat", {"top_logprobs": 2}, "needs `logprobs: true`"),
        ("chat", {"modalities": ["text", "audio"]}, "modalities[1]"),
        ("chat", {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "Use `t"),
        ("chat", {"response_format": {"type": "json_schema"}}, "with a schema"),
        ("responses", {"tool_choice": {"type": "function", "name": "x"}}, "not among the tools"),
        ("responses", {"tools": [{"type": "web_search"}]}, "cannot search"),
        ("responses", {"tools": [{"type": "custom"}]}, "the type 'custom' is not supported"),
        ("responses", {"input": [{"type": "mcp_approval_response"}]}, "approval_request_id"),
        (
            "responses",
            {
                "tools": [{"type": "mcp", "server_label": "shop"}],
                "tool_choice": {"type": "allowed_tools", "tools": []},
            },
            "use their allowed_tools",
        ),
        ("responses", {"background": True, "store": False}, "must be stored"),
        ("responses", {"input": []}, "nothing to respond to"),
        (
            "responses",
            {"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]},
            "but no call",
        ),
        ("messages", {"messages": user([{"type": "image", "source": {}}])}, "'image'"),
        ("messages", {"tool_choice": {"type": "tool"}}, "must name a function"),
        ("messages", {"messages": user([])}, "nothing to respond to"),
        ("messages", {"messages": [{"role": "assistant", "content": "{"}]}, "cannot continue"),
        (
            "messages",
            {"messages": user([{"type": "tool_use", "id": "c", "name": "f"}])},
            "tool_use block cannot have the role user",
        ),
    ],
)
def test_a_bad_request_names_its_cause(http, api, fields, cause):
    reply = http.post(PATHS[api], json=body(api, **fields))
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("model", "name"),
    [(ResponsesRequest, name) for name in ("input", "tools", "include", "stop", "metadata")]
    + [(ChatRequest, name) for name in ("messages", "tools", "modalities", "logit_bias")]
    + [(MessagesRequest, name) for name in ("messages", "system", "tools", "stop_sequences")],
)
def test_validation_stops_at_the_first_bad_element(model, name):
    is_mapping = name in ("metadata", "logit_bias")
    with pytest.raises(ValidationError) as raised:
        model.model_validate({name: {"1": [], "2": []} if is_mapping else [1, 2]})
    assert [fault["loc"][0] for fault in raised.value.errors()].count(name) == 1


def test_references_cannot_multiply_a_request(http):
    [item] = create(http, say(f"<|{'w' * 100_000}|>"))["output"]
    references = 50 * [{"type": "item_reference", "id": item["id"]}]
    reply = http.post("/v1/responses", json=body("responses", references))
    assert error_of(reply) == (413, "request_too_large")


def test_unknown_routes_and_methods_answer_in_json(http):
    assert error_of(http.get("/v1/nothing")) == (404, "not_found")
    assert error_of(http.put("/v1/responses")) == (405, "invalid_request")
    assert "no route POST '/v1/responses/compact'" in http.post("/v1/responses/compact").text


def test_overload_is_a_429_until_there_is_room(embedded):
    settings = {"max_in_flight": 2, "max_subscriptions": 2, "drain_seconds": 0}
    with service(embedded, edge=settings) as running, client_of(running) as http:
        ids = [create(http, say(STALL), background=True)["id"] for _ in range(2)]
        for api, path in PATHS.items():
            refused = http.post(path, json=body(api))
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert refused.json()["error"]["type"] == "rate_limit_error"
        with websocket(running.url) as ws:
            for name in "abc":
                ws.send("subscribe", conversation=name, stream_id=name)
            error = next(ws)
        assert (error["stream_id"], error["code"]) == ("c", "subscription_limit_reached")
        http.post(f"/v1/responses/{ids[0]}/cancel")
        assert create(http)["status"] == "completed"
        assert len(running.engine.chats) == 3


FULL = {
    "chat": {
        "messages": [
            *user([{"type": "text", "text": "Hi"}]),
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": TOOLS["chat"]}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "logit_bias": {"5": 1},
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "responses": {
        "input": [
            *user("Hi"),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {
                "type": "mcp_call",
                "id": "m",
                "name": "f",
                "arguments": "{}",
                "error": {"content": 1},
            },
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "namespace", "name": "met", "tools": TOOLS["responses"]}],
        "tool_choice": {"type": "function", "namespace": "met", "name": "weather"},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "conversation": {"id": "c"},
        "seed": -1,
    },
    "messages": {
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f"}]},
            *user([{"type": "tool_result", "tool_use_id": "c", "content": "1"}]),
        ],
        "system": "Be brief.",
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"format": {"type": "json_schema", "schema": {}}},
    },
}


@pytest.mark.parametrize("api", PATHS)
def test_any_mangled_request_is_translated_or_refused(api):
    rng, outcomes = random.Random(api), set()
    for _ in range(1500):
        sent = node = copy.deepcopy(body(api, **FULL[api]))
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.75):
                break
            node = node[key]
        node[key] = rng.choice([None, True, -1, 2**64 - 1, 1e308, "", "x", [], [[]], [None], {}])
        try:
            encode(translate(api, sent).submit(id="i", tenant="t", model="m").to_json())
            outcomes.add("translated")
        except Refusal as refusal:
            outcomes.add(refusal.failure.status)
    assert outcomes == {"translated", 400}
