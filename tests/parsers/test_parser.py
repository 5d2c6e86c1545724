"""What the parser promises beside the message: facts, limits, stop strings and state."""

import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.parsers.support import (
    TOOL_FORMATS,
    TOOLS,
    cut,
    parse,
    parse_any_way,
    tool,
    written,
)
from tokentape.parsers import (
    PARSER_VERSION,
    Parser,
    buffers,
    drafts,
    machine,
    parse_message,
)
from tokentape.parsers.packing import unpack


def hermes(arguments, name="get_weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


CALL = hermes('{"city": "Oslo"}')


@pytest.mark.parametrize(
    "arguments",
    [
        '{"city": Oslo}',
        "{'city': 'Oslo'}",
        '{"city": "Oslo",}',
        '{"city": "Os\nlo"}',
        '{"city": "\\q"}',
        '{"days": 01}',
        '{"days": [1}}',
        '{"days": 1}}',
        "[1]",
        '"[1]"',
        '"{city}"',
        json.dumps('{"a": ' + "[" * 200 + "]" * 200 + "}"),
        '{"a": ' + "[" * 200 + "]" * 200 + "}",
    ],
)
def test_a_malformed_call_is_marked_and_spares_the_next(arguments):
    parsed = parse_any_way("hermes", f"{hermes(arguments)}\n{CALL}")
    assert (parsed.statuses, parsed.content) == (["malformed", "complete"], "")
    assert parsed.parser.call(0).marks == ("malformed",)


def test_a_response_with_no_whole_call_does_not_finish_with_tool_calls():
    assert parse("hermes", hermes("{x}")).finish_reason == "stop"


@pytest.mark.parametrize("name", sorted(set(TOOL_FORMATS) - {"llama3_json", "pythonic"}))
def test_a_call_cut_inside_its_name_is_marked_and_has_no_name(name):
    text = written(name, ("ping", {}), ("get_weather", {}))
    for index, half in enumerate(["pi", "get_wea"]):
        parsed = parse_any_way(name, text[: text.index(half) + len(half)], "length")
        assert (parsed.content, parsed.calls[index:]) == ("", [["", "", "truncated"]])
        assert parse(name, text[: text.index(half) + 2], "length").parser.call(index).marks == (
            "truncated",
        )


def test_so_is_a_call_cut_in_arguments_that_come_before_its_name():
    parsed = parse_any_way("hermes", 'So.\n<tool_call>\n{"arguments": {"a": "b', "length")
    assert (parsed.content, parsed.calls) == ("So.", [["", "", "truncated"]])


@pytest.mark.parametrize("name", ["harmony", "beam"])
def test_a_cut_between_two_messages_shows_no_markup_and_no_call(name):
    thought, header = (
        "<|channel|>analysis<|message|>Hm<|end|>",
        "<|start|>assistant<|channel|>final",
    )
    for size in range(len(header)):
        parsed = parse(name, thought + header[:size], "length")
        assert (parsed.reasoning, parsed.content, parsed.calls) == ("Hm", "", [])


@pytest.mark.parametrize("name", ["hermes", "pythonic"])
def test_half_a_surrogate_pair_is_replaced(name):
    text = written(name, ("get_weather", {"city": "@"})).replace("@", "\\ud83d \ud83d \\ude00")
    assert parse_any_way(name, text).complete == [("get_weather", {"city": "\ufffd \ufffd \ufffd"})]


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "integer"}, " 3.0 ", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, '"3"', "3"),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "boolean"}, "0", False),
        ({"type": ["boolean", "integer"]}, "0", 0),
        ({"type": ["string", "boolean"]}, "TRUE", "TRUE"),
        ({"type": "array"}, "[a, b]", "[a, b]"),
        ({"type": "number"}, "1e3", 1000.0),
        ({"type": "boolean"}, "False", False),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": ["string", "null"]}, "null ", "null "),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "012", "012"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({"type": ["string", "array"]}, "[1] of 2", "[1] of 2"),
        ({"type": "object"}, "{'a': (True, None)}", {"a": [True, None]}),
        ({"type": "array"}, '["\\n</parameter>\\n</function>"]', ["\n</parameter>\n</function>"]),
        ({"enum": [1, 2]}, "2", 2),
        ({"allOf": [{"type": ["integer", "string"]}, {"type": "string"}]}, "2", "2"),
        ({"anyOf": [{"$ref": "#/properties/v"}, {"type": "integer"}]}, "2", 2),
        ({"$ref": "#/nowhere"}, "2", "2"),
        ({"type": 7, "anyOf": "x"}, "2", "2"),
    ],
)
def test_a_raw_value_is_typed_by_its_schema(schema, raw, value):
    text = written("qwen3_xml", ("f", {"v": raw}))
    (_, arguments), *_ = parse_any_way("qwen3_xml", text, tools=[tool("f", v=schema)]).complete
    assert json.dumps(arguments) == json.dumps({"v": value})


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize("arguments", [{"label": "@"}, {"items": ["@"]}])
def test_a_long_string_streams_as_it_comes_in_a_small_state(name, arguments):
    before, after = written(name, ("pick" if "label" in arguments else "save", arguments)).split(
        "@"
    )
    parser = Parser(name, tools=TOOLS)
    parser.feed(before + "x")
    for _ in range(2000):
        assert parser.feed(" word") == [("call_args", 0, " word")]
    assert len(parser.snapshot()) < 2000
    assert ("call_end", 0, "complete") in parser.feed(after) + parser.finish("stop")


@pytest.mark.parametrize(
    "name", ["qwen3_xml", "glm47", "minimax_m2", "deepseek_v32", "ifm", "hermes"]
)
def test_a_whole_call_inside_a_value_is_data(name):
    example = written(name, ("get_weather", {"city": "Oslo", "days": 2}), ("ping", {}))
    call = ("write_file", {"content": f"Like so: {example} and no more.", "path": "a.md"})
    assert parse_any_way(name, written(name, call)).complete == [call]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_tool_may_have_an_odd_name(name):
    names = ["$web_search", "-x", "2fa", "a.b-c__d", "mcp:git/log", "天气"]
    calls = [(odd, {"a-b": "c"}) for odd in names]
    assert parse(name, written(name, *calls)).complete == calls


def test_calls_and_reasoning_know_their_tokens():
    thought = ["<", "think>", "\n", "Caf", "", "é", "\n</", "think>"]
    first = ["<tool", "_call>", '{"name": "ping"', "}", "</tool", "_call>"]
    second = ["\n<", 'tool_call>{"name": "nope", "arguments": {', '"a']
    message = parse_message(
        "qwen3", [*thought, "\n\n", "So", "\n", *first, *second], stop_reason="length", tools=TOOLS
    )
    assert message.reasoning_tokens == len(thought)
    assert [call.tokens for call in message.calls] == [(11, 17), (17, 20)]
    assert [call.marks for call in message.calls] == [(), ("undeclared", "truncated")]


def test_reasoning_tokens_are_counted_as_they_pass():
    parser = Parser("qwen3", prompt="<think>\n")
    counts = []
    for piece in ["a", "b", "</think>", "c"]:
        parser.feed(piece)
        counts.append(parser.reasoning_tokens)
    assert counts == [1, 2, 3, 3]


def test_a_call_that_breaks_its_schema_is_marked():
    (call,) = parse_message("hermes", [hermes('{"days": "2"}')], tools=TOOLS).calls
    assert (call.status, call.marks) == ("complete", ("breaks_schema",))
    assert sorted(call.faults) == [
        "$.days: '2' is not of type 'integer'",
        "$: 'city' is a required property",
    ]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("hermes", "call_[0-9a-f]{24}"),
        ("mistral", "[a-zA-Z0-9]{9}"),
        ("kimi_k2", "functions.ping:[34]"),
    ],
)
def test_call_ids_are_stable_and_follow_the_models_rules(name, shape):
    def ids(seed):
        text = written(name, ("ping", {}), ("ping", {}))
        message = parse_message(name, text, tools=TOOLS, call_seed=seed, first_call=3)
        return [call.id for call in message.calls]

    assert ids("a") == ids("a") and len(set(ids("a"))) == 2
    assert all(re.fullmatch(shape, call_id) for call_id in ids("a"))
    assert name == "kimi_k2" or not set(ids("a")) & set(ids("b"))


class TestCallsInUnclosedReasoning:
    def test_they_leave_the_reasoning_and_are_marked(self):
        pieces = ["<think>", "Hm, <tool_call> it is. ", "<tool", CALL[5:], "\n", CALL, "\n"]
        for restore in (False, True):
            parsed = parse("qwen3", pieces, restore=restore)
            assert (parsed.reasoning, len(parsed.complete)) == ("Hm, <tool_call> it is. ", 2)
            facts = [parsed.parser.call(index)[1:] for index in (0, 1)]
            assert facts == [(tokens, ("in_unclosed_reasoning",)) for tokens in [(2, 4), (5, 6)]]
            assert parsed.parser.reasoning_tokens == 2

    def test_only_those_at_the_end_count(self):
        parsed = parse_any_way("qwen3", f"<think>{CALL} no, {hermes('{}', 'ping')}")
        assert (parsed.reasoning, parsed.complete) == (f"{CALL} no, ", [("ping", {})])

    @pytest.mark.parametrize(
        ("text", "stop"),
        [
            (CALL, "length"),
            (CALL + " or", "stop"),
            (hermes("{}", "x"), "stop"),
            (CALL[:-20], "stop"),
        ],
    )
    def test_anything_less_stays_reasoning(self, text, stop):
        parsed = parse_any_way("qwen3", "<think>" + text, stop)
        assert (parsed.reasoning, parsed.calls) == (text, [])

    def test_reasoning_streams_again_as_soon_as_a_draft_breaks(self):
        parser, draft = Parser("qwen3", tools=TOOLS), CALL[:50] + "... "
        assert "".join(text for _, _, text in parser.feed("<think>" + draft)) == draft
        assert parser.feed("or not") == [("reasoning", 0, "or not")]

    def test_the_closer_ends_an_unfinished_draft(self):
        draft = "<tool_call>\n<function=write_file>\n<parameter=path>\nno"
        parsed = parse_any_way("qwen3_xml", f"<think>{draft}</think>Hi")
        assert (parsed.reasoning, parsed.content) == (draft, "Hi")


@pytest.mark.parametrize(
    ("format", "prompt", "output", "reasoning", "content"),
    [
        ("qwen3", "<|im_start|>user\n<think>\n<|im_end|>\n<|im_start|>assistant\n", "a", "", "a"),
        ("qwen3", "<|im_start|>assistant\n<think>", "\na</think>b", "a", "b"),
        ("qwen3", "<|im_start|>assistant\n<think>\n", "<think>\na</think>b", "a", "b"),
        ("qwen3", "<|im_start|>assistant\n<think>\n" + "So " * 99, "a</think>b", "a", "b"),
        ("qwen3", "<|im_start|>assistant\nThe tag is", " <think>", "", " <think>"),
        ("qwen3", "<|im_start|>assistant\nHi<|im_start|>assistant", "<think>a</think>b", "a", "b"),
        ("glm47", "<|assistant|><think>x<|observation|>19", "<think>a</think>b", "a", "b"),
        ("deepseek_v3", "<｜Assistant｜><think>x<｜tool▁outputs▁end｜>", "a", "", "a"),
        ("beam", "<|start|>assistant<|channel|>analysis<|message|>", "a<|end|>", "a", ""),
        ("beam", "<|start|>assistant<|channel|>final<|message|>So", " a<|end|>", "", " a"),
    ],
)
def test_the_prompt_decides_where_output_starts(format, prompt, output, reasoning, content):
    parsed = parse_any_way(format, output, prompt=prompt)
    assert (parsed.reasoning, parsed.content) == (reasoning, content)


@pytest.mark.parametrize(
    ("text", "stops", "content", "found"),
    [
        ("<think>END</think>a END b", ["END"], "a ", "END"),
        ("xabc", ["abc", "b"], "xa", "b"),
        ("aaab!", ["aab", ""], "a", "aab"),
        ("the EN", ["END"], "the EN", None),
        (f"a END{CALL}", ["END"], "a ", "END"),
        (f"a O{CALL}slo", ["Oslo"], "a Oslo", None),
    ],
)
def test_stop_strings_cut_content_only(text, stops, content, found):
    for pieces in ([text], list(text)):
        parser, events = Parser("qwen3", tools=TOOLS, stop=stops), []
        for piece in pieces:
            events += parser.feed(piece)
            parser = Parser.restore(parser.snapshot())
        events += parser.finish("length")
        assert "".join(piece for kind, _, piece in events if kind == "content") == content
        assert parser.stopped_by == found
        assert parser.finish_reason == ("stop" if found else "length")
        assert not found or all(kind in ("reasoning", "content") for kind, _, _ in events)


class TestCaps:
    def test_arguments_that_wait_too_long_for_a_name(self, monkeypatch):
        monkeypatch.setattr(buffers, "MAX_UNNAMED", 100)
        text = f'<tool_call>{{"arguments": {{"a": "{"x" * 100}"}}, "name": "ping"}}</tool_call>'
        parsed = parse_any_way("hermes", text)
        assert parsed.calls == [["ping", "", "malformed"]]
        assert parsed.parser.call(0).marks == ("too_long", "malformed")

    def test_a_value_too_long_to_try_as_a_container(self, monkeypatch):
        monkeypatch.setattr(buffers, "MAX_TRIAL", 10)
        text = written("qwen3_xml", ("pick", {"either": [1, 2, 3, 4]}), ("pick", {"either": [1]}))
        values = [arguments["either"] for _, arguments in parse_any_way("qwen3_xml", text).complete]
        assert values == ["[1, 2, 3, 4]", [1]]

    def test_encoded_arguments_too_long_to_hold(self, monkeypatch):
        monkeypatch.setattr(buffers, "MAX_ENCODED", 10)
        text = hermes(json.dumps('{"city": "Oslo"}')) + hermes('"{}"', "ping")
        assert parse_any_way("hermes", text).statuses == ["malformed", "complete"]

    def test_a_draft_too_long_to_hold(self, monkeypatch):
        monkeypatch.setattr(drafts, "MAX_DRAFT", 40)
        assert parse_any_way("qwen3", "<think>" + CALL).reasoning == CALL

    @pytest.mark.parametrize("start", ["", "<tool_call>", "<tool_call><function=", "<think>"])
    @pytest.mark.parametrize("filler", [" ", "\n", "x", "<"])
    def test_text_that_may_be_a_marker(self, start, filler):
        parser = Parser("qwen3_xml", tools=TOOLS)
        parser.feed(start + filler * 2000)
        assert len(parser.held) < 400

    def test_remembered_steps(self, monkeypatch):
        monkeypatch.setattr(machine, "MAX_REMEMBERED_STEPS", 50)
        words = [f" w{number}" for number in range(500)]
        parser = Parser({"name": "a format of its own"})
        assert [text for word in words for _, _, text in parser.feed(word)] == words
        assert len(parser._node) <= 52

    def test_pieces_that_come_only_once(self, monkeypatch):
        monkeypatch.setattr(machine, "EAGER_STEPS", 50)
        words = [f" w{number}" for number in range(800)] + [" common"] * machine.LATER_ONE_IN
        parser = Parser({"name": "another format of its own"})
        assert [text for word in words for _, _, text in parser.feed(word)] == words
        assert len(parser._node) < 150
        assert " common" in parser._node


def test_a_snapshot_holds_no_emitted_text_and_no_schema():
    described = tool("f", v={"type": "integer", "description": "secret"})
    parser = Parser("qwen3_xml", tools=[described])
    parser.feed("<think>secret</think>secret<function=f><parameter=k>secret")
    snapshot = parser.snapshot()
    assert b"secret" not in snapshot + unpack(json.loads(snapshot)["tools"])


def test_threads_that_share_and_forget_steps_get_what_each_would_alone(monkeypatch):
    def job(seed):
        rng = random.Random(seed)
        call = ("write_file", {"path": str(seed), "content": str(rng.random()) * 9})
        return parse("qwen3_xml", cut(written("qwen3_xml", call, call), rng)).complete == [call] * 2

    monkeypatch.setattr(machine, "MAX_REMEMBERED_STEPS", 200)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(job, range(60)))
    finally:
        sys.setswitchinterval(interval)


def test_a_snapshot_of_another_version_is_refused():
    saved = json.loads(Parser("plain").snapshot()) | {"version": PARSER_VERSION + 1}
    with pytest.raises(ValueError, match="parser version"):
        Parser.restore(json.dumps(saved).encode())


def test_nothing_follows_the_end():
    parser = Parser("hermes", tools=TOOLS)
    parser.finish("length")
    assert parser.feed("a") == parser.finish("stop") == []
    assert parser.finish_reason == "length"
