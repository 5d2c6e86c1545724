"""SmolLM2-135M-Instruct, whose free output is rarely valid, under each kind of constraint."""

import json
from random import Random

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.models.support import SMALL_MODEL, chat, generate_all, json_schema, load, tool
from tokentape.parsers import parse_message
from tokentape.schemas.chat import Message

pytestmark = pytest.mark.weights

FIELDS = {
    "get_weather": {"city": {"type": "string"}, "unit": {"enum": ["celsius", "fahrenheit"]}},
    "add": {"numbers": {"type": "array", "items": {"type": "integer"}, "maxItems": 3}},
    "remind": {
        "when": {"type": "object", "properties": {"hour": {"type": "integer", "maximum": 23}}},
        "loud": {"type": "boolean"},
    },
}
TOOLS = [tool(name, name, strict=True, **fields) for name, fields in FIELDS.items()]
QUESTIONS = ["Is it warm in 東京?", "Add 12 and 30.", 'Wake me at 7 with "hi"!', "Tell me a joke."]


@pytest.fixture(scope="module")
def engine():
    return load(SMALL_MODEL, threads=None, dtype="auto")


def seeded_request(seed):
    rng = Random(seed)
    name = rng.choice(list(FIELDS))
    constraint = [
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": name}}},
        {"tools": TOOLS, "logit_bias": {44: 9.0}},  # Towards "<", or it would never call.
        {"response_format": json_schema(**FIELDS[name])},
    ][seed % 4]
    return chat(
        rng.choice(QUESTIONS),
        seed=seed,
        temperature=rng.choice((0, 0.7, 1.2)),
        max_tokens=rng.choice((20, 64, 64, 64)),
        reasoning_budget=rng.choice((None, None, None, 6)),
        parallel_tool_calls=rng.random() < 0.5,
        **constraint,
    )


async def test_200_constrained_runs_are_valid_or_say_length(engine):
    requests = [seeded_request(seed) for seed in range(200)]
    valid = [0] * 4
    for request, output in zip(requests, await generate_all(engine, requests), strict=True):
        if output.end.reason == "length":
            assert len(output.ids) == request.sampling.max_tokens
            continue
        message = parse_message(
            "smollm2", output.texts, tools=request.tools, tool_choice=request.tool_choice
        )
        if request.response_format:
            schema = request.response_format["json_schema"]["schema"]
            jsonschema.validate(json.loads(message.content), schema)
        elif request.tool_choice != "auto":
            assert message.finish_reason == "tool_calls", output.text
        for call in message.calls:
            assert call.status == "complete", output.text
            schema = TOOLS[list(FIELDS).index(call.name)]["function"]["parameters"]
            jsonschema.validate(json.loads(call.arguments), schema)
            if isinstance(request.tool_choice, dict):
                assert call.name == request.tool_choice["function"]["name"]
        assert request.parallel_tool_calls or len(message.calls) <= 1
        valid[request.sampling.seed % 4] += bool(message.calls or request.response_format)
    print("valid results of 50 (required, named, strict, json_schema):", valid)
    assert min(valid) >= 10


@pytest.mark.parametrize("system", [[], [Message(role="system", content="Be brief.")]])
def test_a_plain_chat_is_tokenised_as_the_checkpoints_own_template_would(engine, system):
    turns = [("user", "Hi  there\n"), ("assistant", "Hello."), ("user", "naïve 磁带?")]
    messages = system + [Message(role=role, content=text) for role, text in turns]
    expected = AutoTokenizer.from_pretrained(SMALL_MODEL).apply_chat_template(
        [message.model_dump() for message in messages], add_generation_prompt=True
    )
    assert engine.render(chat(messages=messages)).prompt_ids == expected["input_ids"]
