"""Whatever a grammar allows, the parser reads back as what was asked for."""

import json
import os
import random

import jsonschema
import pytest

from tests.parsers.support import TOOL_FORMATS, TOOLS, Canonical, tool, write_message
from tests.parsers.walks import vocabulary
from tokentape.parsers import build_grammar, load_format, parse_message

ROUNDS = int(os.getenv("TOKENTAPE_TEST_ROUNDS", "25")) // 6
SLOT = {"type": "object", "properties": {"hour": {"type": "integer", "minimum": 0, "maximum": 23}}}
STRICT = [
    tool("get", ["city"], True, city="string", days={"type": "integer", "minimum": 1}),
    tool("get_time", [], True),
    tool(
        "book",
        ["slot", "unit"],
        True,
        slot={"$ref": "#/$defs/Slot"},
        unit={"enum": ["c", "f", 3]},
        code={"type": "string", "pattern": "^[a-c]{2}/\\d$"},
        note={"anyOf": [{"type": "string", "minLength": 2, "maxLength": 4}, {"type": "null"}]},
    ),
    tool(
        "mix",
        ["tags"],
        True,
        tags={"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2},
        either={"anyOf": [{"type": "string"}, {"type": "integer"}, SLOT]},
        flag="boolean",
    ),
]
STRICT[2]["function"]["parameters"]["$defs"] = {"Slot": SLOT | {"required": ["hour"]}}
ANSWER = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}

everywhere = pytest.mark.parametrize(
    ("format", "special"), [(name, special) for name in TOOL_FORMATS for special in (False, True)]
)


def walks(format, special, rounds=ROUNDS, **request):
    words = vocabulary(format, special)
    grammar = build_grammar(format, special_tokens=words.special, **request)
    shared = request.keys() & {"tools", "tool_choice", "prompt", "response_format"}
    options = {key: request[key] for key in shared}
    ended = 0
    for seed in range(rounds * 5):
        if (pieces := words.walk(grammar, random.Random(seed))) is not None:
            yield parse_message(format, pieces, **options), "".join(pieces)
            if (ended := ended + 1) == rounds:
                return
    pytest.fail("too few walks came to an end")


def check_required_calls(format, special):
    for message, text in walks(format, special, tools=STRICT, tool_choice="required"):
        assert message.calls and not message.content.strip(), text
        assert all(call.status == "complete" and not call.marks for call in message.calls), text


def check_free_choice(format, special):
    for tools in (STRICT, TOOLS):
        for message, text in walks(format, special, tools=tools, parallel_tool_calls=False):
            assert len(message.calls) <= 1, text
            for call in message.calls:
                assert call.status == "complete", text
                assert set(call.marks) <= ({"breaks_schema"} if tools is TOOLS else set()), text


@everywhere
def test_required_gives_only_calls_that_fit_their_schemas(format, special):
    check_required_calls(format, special)


@everywhere
def test_auto_gives_an_answer_or_well_formed_calls(format, special):
    check_free_choice(format, special)


@everywhere
def test_none_gives_nothing_that_could_be_read_as_a_call(format, special):
    for _, text in walks(format, special, ROUNDS // 2, tools=TOOLS, tool_choice="none"):
        assert not parse_message(format, [text], tools=TOOLS).calls, text


@everywhere
def test_a_json_answer_follows_bounded_reasoning(format, special):
    reasoning = load_format(format).reasoning
    asked = {"type": "json_schema", "json_schema": {"schema": ANSWER, "strict": True}}
    for prompt in ["", *(region.open[0] for region in reasoning[-1:])]:
        request = {"response_format": asked, "reasoning_budget": 3, "prompt": prompt}
        for message, text in walks(format, special, ROUNDS // 2, **request):
            assert message.content.startswith("{"), text
            jsonschema.validate(json.loads(message.content), ANSWER)


@everywhere
def test_the_default_grammar_lets_the_model_write_what_it_would(format, special):
    loaded, words = load_format(format), vocabulary(format, special)
    grammar = build_grammar(format, tools=TOOLS, special_tokens=words.special)
    thought = "Is a < b?\nYes." if loaded.reasoning else ""
    calls = [("get_weather", {"city": "Oslo <b>", "days": 2}), ("ping", {})]
    calls.append(("save", {"flag": True, "items": [1, "a"]}))
    for form in (form for form in loaded.calls if not form.read_only):
        said = "" if form.only_at_start else "One [moment] <please>."
        for content, made in [('{"name": "Rex", "legs": [4]}', []), (said, calls), ("", calls[:1])]:
            text = write_message(loaded, form, thought, content, made, Canonical())
            assert words.accepts(grammar, text), text
            if form.compact:
                assert words.accepts(grammar, text.replace('": ', '":').replace(', "', ',"')), text
