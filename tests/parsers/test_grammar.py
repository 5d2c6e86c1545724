"""What a grammar allows and refuses, case by case."""

import pytest

from tests.parsers.support import TOOLS, Canonical, tool, write_message
from tests.parsers.walks import vocabulary
from tokentape.parsers import GrammarError, build_grammar, load_format

OSLO, PING = ("get_weather", {"city": "Oslo"}), ("ping", {})
NO_CITY = ("get_weather", {"days": 1})
NAMED = {"type": "function", "function": {"name": "ping"}}
JSON_OBJECT = {"type": "json_object"}


def allows(name, content="", calls=(), reasoning="", **request):
    format, words = load_format(name), vocabulary(name, True)
    grammar = build_grammar(name, special_tokens=words.special, **{"tools": TOOLS} | request)
    text = write_message(format, format.calls[0], reasoning, content, calls, Canonical())
    return words.accepts(grammar, text)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_xml", "harmony", "gemma4", "pythonic"])
class TestEachSyntax:
    def test_auto_holds_the_shape_but_not_the_schema(self, name):
        assert allows(name, "Hi") and allows(name, calls=[NO_CITY])
        assert not allows(name, calls=[("nope", {})])

    def test_required_holds_the_schema(self, name):
        assert allows(name, calls=[OSLO, PING], tool_choice="required")
        assert not allows(name, calls=[NO_CITY], tool_choice="required")
        assert not allows(name, calls=[("ping", {"extra": 1})], tool_choice="required")
        assert not allows(name, "Hi", tool_choice="required")

    def test_a_named_choice(self, name):
        assert allows(name, calls=[PING], tool_choice=NAMED)
        assert not allows(name, calls=[OSLO], tool_choice=NAMED)

    def test_allowed_tools(self, name):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
        assert allows(name, "Hi", tool_choice=choice)
        assert not allows(name, calls=[OSLO], tool_choice=choice)

    def test_none(self, name):
        assert allows(name, "Hi", tool_choice="none")
        assert not allows(name, calls=[PING], tool_choice="none")

    def test_one_call(self, name):
        assert allows(name, calls=[OSLO], parallel_tool_calls=False)
        assert not allows(name, calls=[OSLO, OSLO], parallel_tool_calls=False)

    def test_a_strict_tool(self, name):
        tools = [tool("get_weather", ["city"], True, city="string", days="integer")]
        assert allows(name, calls=[OSLO], tools=tools, hold_shape=False)
        assert not allows(name, calls=[NO_CITY], tools=tools, hold_shape=False)

    def test_a_json_answer_or_a_call(self, name):
        assert allows(name, '{"a": [1]}', response_format=JSON_OBJECT)
        assert allows(name, calls=[OSLO], response_format=JSON_OBJECT)
        assert not allows(name, "Hi", response_format=JSON_OBJECT)


def test_tagged_parameters_come_in_any_order():
    call = ("get_weather", {"days": 1, "city": "Oslo"})
    assert allows("qwen3_xml", calls=[call], tool_choice="required")


def test_a_raw_value_may_spell_only_closers_that_the_parser_takes_for_data():
    words = vocabulary("qwen3_xml", False)
    grammar = build_grammar("qwen3_xml", tools=TOOLS, special_tokens={})
    call = "<function=get_weather>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>"
    assert words.accepts(grammar, call.format("a </parameter> b </tool_call>"))
    assert not words.accepts(grammar, call.format("a</parameter></function>"))


def test_a_special_token_cannot_be_spelled_out_in_free_text():
    words = vocabulary("qwen3", True)
    matcher = words.matcher(build_grammar("qwen3", tools=TOOLS, special_tokens=words.special))
    assert matcher.consume_tokens([words.special["<think>"], *b"\na </think"])
    assert not matcher.consume_token(ord(">"))


def test_beam_always_reasons_and_is_always_held():
    assert allows("beam", "Hi", reasoning="Hm", tools=None)
    assert not allows("beam", "Hi", tools=None)
    assert not allows("beam", calls=[NO_CITY], reasoning="Hm")


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("budget", [0, 1, 2, 7])
@pytest.mark.parametrize("prompt", ["", "<think>\n"])
def test_a_budget_ends_reasoning_and_only_a_call_can_follow(special, budget, prompt):
    words = vocabulary("smollm2", special)
    request = {"tools": TOOLS, "tool_choice": NAMED, "prompt": prompt, "force_reasoning": True}
    grammar = build_grammar(
        "smollm2", reasoning_budget=budget, special_tokens=words.special, **request
    )
    matcher, text = words.matcher(grammar), b""
    while not matcher.is_accepting() and len(text) < 200:
        bias = matcher.compute_logit_bias()
        token = ord("~") if bias[ord("~")] else next(i for i, weight in enumerate(bias) if weight)
        assert matcher.consume_token(token)
        text += words.tokens[token]
    thought = "~" * budget + "</think>" if budget or prompt else ""
    expected = "<think>" * bool(budget and not prompt) + thought + "<tool_call>["
    assert text.decode().replace("\n", "").startswith(expected + '{"name": "ping"')


def test_reasoning_may_close_before_its_budget_is_spent():
    for special in (False, True):
        words = vocabulary("qwen3", special)
        grammar = build_grammar("qwen3", reasoning_budget=50, special_tokens=words.special)
        assert words.accepts(grammar, "<think>\na </b> c\n</think>\n\nHi")


def test_all_but_the_values_of_a_json_answer_is_forced():
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["name", "age"]}
    asked = {"type": "json_schema", "json_schema": {"schema": schema}}
    words = vocabulary("plain", False)
    matcher = words.matcher(build_grammar("plain", response_format=asked, special_tokens={}))
    assert matcher.compute_ff_bytes() == b'{"name": "'
    assert matcher.consume_tokens(words('{"name": "Al"'))
    assert matcher.compute_ff_bytes() == b', "age": '


@pytest.mark.parametrize(
    ("name", "request_"),
    [
        ("qwen3", {}),
        ("qwen3", {"tools": TOOLS, "hold_shape": False}),
        ("qwen3", {"response_format": {"type": "text"}}),
        ("beam", {"hold_shape": False}),
        ("hermes", {"reasoning_budget": 5}),
        ("plain", {"tools": TOOLS, "tool_choice": "none"}),
    ],
)
def test_no_grammar_where_nothing_needs_one(name, request_):
    assert build_grammar(name, special_tokens={}, **request_) is None


UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("name", "request_", "cause"),
    [
        ("plain", {"tools": TOOLS}, "has no tool calls"),
        ("hermes", {"tool_choice": "required"}, "no tool to call"),
        ("hermes", {"tools": TOOLS[:1], "tool_choice": NAMED}, "'ping', which is not among"),
        ("hermes", {"force_reasoning": True}, "no reasoning"),
        ("hermes", {"response_format": {"type": "yaml"}}, "'yaml' is not"),
        ("hermes", {"tools": [tool("f", strict=True, v=UNIQUE)]}, "'f'.*uniqueItems"),
        ("gemma4", {"tools": [tool("f", strict=True, v=UNIQUE)]}, "'f'.*uniqueItems"),
        ("glm47", {"tools": [tool("a b")]}, "cannot write the name 'a b'"),
        ("glm47", {"tools": [tool("f", strict=True, **{"a>": "string"})]}, "the key 'a>'"),
    ],
)
def test_a_refusal_names_its_cause(name, request_, cause):
    with pytest.raises(GrammarError, match=cause):
        build_grammar(name, special_tokens={}, **request_)


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "gemma4", "pythonic"])
@pytest.mark.parametrize(
    "schema",
    [
        UNIQUE,
        {"type": "string", "pattern": "(?=a)"},
        {"type": "string", "minLength": 5, "maxLength": 2},
        {"type": "array", "minItems": 3, "maxItems": 1},
        {"type": "array", "items": {"$ref": "#/properties/v"}},
        {"type": "object", "properties": 3, "required": 4},
        {"type": "text"},
        {"$ref": "#/properties/v"},
        {"$ref": "#/nowhere"},
        {"enum": []},
        {"const": {"a": [1, "x", None]}},
    ],
    ids=str,
)
def test_an_odd_schema_fails_no_request_that_is_not_strict(name, schema):
    tools = [tool("f", ["v"], v=schema), *TOOLS]
    assert allows(name, calls=[OSLO], tools=tools, tool_choice="required")
