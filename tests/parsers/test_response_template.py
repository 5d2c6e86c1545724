"""Formats imported from a checkpoint's `response_template`."""

import json

import pytest

from tests.parsers.support import TOOLS, parse_any_way
from tests.parsers.test_grammar_walks import check_free_choice, check_required_calls
from tests.parsers.walks import vocabulary
from tokentape.parsers import FormatError, build_grammar, detect_format

NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
THINKING = {"open": "<mind>", "close": "</mind>"}
CALLS = [("get_weather", {"city": "Oslo", "days": 2}), ("ping", {})]
ARGUMENTS = json.dumps(CALLS[0][1])


def template(calls, thinking=THINKING, content=None, **more):
    fields = {"thinking": thinking, "content": content or {"close": "<|done|>"}}
    calls = {"repeats": True, "content": "json", "transform": NAMED} | calls
    return {"start_anchor": "<|bot|>", "fields": fields | {"tool_calls": calls}} | more


def imported(response_template, chat_template=""):
    clues = {"name": "", "chat_template": chat_template, "model_type": ""}
    return detect_format(response_template=response_template, **clues)


OBJECTS = {"open": "<call>", "close": "</call>", "transform": {"function": "{content}"}}
TAGS = {
    "open_pattern": r"\s*<call>\s*<fn=(?P<name>[^>\n]+)>",
    "close_pattern": r"</fn>\s*</call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<p=(?P<key>[^>]+)>\s*(?P<value>.*?)\s*</p>"},
}
SAMPLES = {
    "objects": (
        template(OBJECTS),
        f'<mind>\nHm\n</mind>\n\n<call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n'
        '</call>\n<call>{"name": "ping", "arguments": {}}</call>',
    ),
    "a list": (
        template(
            OBJECTS
            | {"transform_each": True}
            | {"transform": {"function": {"name": "{tool}", "arguments": "{input}"}}}
        ),
        f'<mind>Hm</mind><call>[{{"tool": "get_weather", "input": {ARGUMENTS}}}, '
        '{"tool": "ping", "input": {}}]</call>',
    ),
    "a wrapper": (
        template(
            {
                "open_pattern": r"(?:<calls>)?<call>(?P<name>[^<:]+):\d+<args>",
                "close_pattern": r"</call>\s*(?:</calls>)?",
            },
            {"open_pattern": r"(?:<mind>)?(?=[\s\S]*?</mind>)", "close_pattern": r"</mind>\s*"},
        ),
        f"<mind>Hm</mind><calls><call>get_weather:0<args>{ARGUMENTS}</call>"
        "<call>ping:1<args>{}</call></calls>",
    ),
    "bare keys": (
        template(
            {
                "open_pattern": r"<call>(?P<name>\w+)",
                "close": "</call>",
                "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            }
        ),
        "<mind>Hm</mind><call>get_weather{city:<q>Oslo<q>,days:2}</call><call>ping{}</call>",
    ),
    "tags": (
        template(TAGS),
        "<mind>Hm</mind><call>\n<fn=get_weather>\n<p=city>\nOslo\n</p>\n<p=days>\n2\n</p>\n</fn>\n"
        "</call>\n<call><fn=ping></fn></call>",
    ),
    "channels": (
        template(
            {
                "open_pattern": r" to=(?P<name>[^\s<]+)<\|body\|>",
                "close": ["<|end|><|bot|>", "<|call|>"],
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r'<p k="(?P<key>[^"]+)">\n(?P<value>.*?)\n(?:</p>|(?=<p k="))',
                    "value_parser": {"name": "text", "args": {"strip": False}},
                },
            },
            {"open": "<|mind|><|body|>", "close": "<|end|><|bot|>"},
            {"open": "<|say|><|body|>", "close": ["<|done|>", "<|end|>", "<|call|>"]},
        ),
        '<|mind|><|body|>Hm<|end|><|bot|> to=get_weather<|body|><p k="city">\nOslo\n</p>\n'
        '<p k="days">\n2\n</p><|end|><|bot|> to=ping<|body|><|call|>',
    ),
}
each_sample = pytest.mark.parametrize(("source", "text"), SAMPLES.values(), ids=SAMPLES)


@each_sample
def test_an_imported_format_reads_its_models_output(source, text):
    parsed = parse_any_way(imported(source), text, prompt="<mind><|bot|>")
    assert (parsed.reasoning, parsed.content, parsed.complete) == ("Hm", "", CALLS)


@each_sample
def test_output_that_stops_inside_a_closer_is_complete(source, text):
    assert parse_any_way(imported(source), text[:-3]).complete == CALLS


@each_sample
@pytest.mark.parametrize("special", [False, True])
def test_an_imported_format_has_a_grammar(source, text, special):
    format = imported(source)
    words = vocabulary(format, special)
    assert words.accepts(build_grammar(format, tools=TOOLS, special_tokens=words.special), text)
    check_required_calls(format, special)
    check_free_choice(format, special)


@pytest.mark.parametrize(
    ("source", "key"),
    [
        (template(OBJECTS, version=2), "version"),
        (template(OBJECTS, colour=1), "colour"),
        ({"start_anchor": "a", "fields": {"score": {}}}, "fields.score"),
        (
            {"start_anchor": "a", "fields": {"content": {"content": "int"}}},
            "fields.content.content",
        ),
        (template(OBJECTS, {"open": "<mind>"}), "fields.thinking.close"),
        (template(OBJECTS | {"content": "kv-lines"}), "fields.tool_calls.content"),
        (template(OBJECTS | {"transform": {"function": 1}}), "fields.tool_calls.transform"),
        (template({"open": "<call>"}), "fields.tool_calls.open"),
        (template({"open_pattern": "<a.*b>(?P<name>.+)"}), "fields.tool_calls.open_pattern"),
        (template({"open_pattern": "("}), "fields.tool_calls.open_pattern"),
        (template({"open_pattern": "[ab]" * 9 + "(?P<name>.+)"}), "fields.tool_calls.open_pattern"),
        (
            template(TAGS | {"content_args": {"tag_pattern": "(?P<key>.+)=(?P<value>.+)"}}),
            "fields.tool_calls.content_args.tag_pattern",
        ),
    ],
)
def test_what_cannot_be_imported_is_refused_by_its_key(source, key):
    with pytest.raises(FormatError, match=f"response_template.{key}: "):
        imported(source)


def test_a_built_in_format_is_preferred_only_if_it_has_the_same_tags():
    qwen3 = '<think><tool_call>"arguments"'
    calls = OBJECTS | {"open": "<tool_call>", "close": "</tool_call>"}
    same = template(calls, {"open": "<think>", "close": "</think>"})
    assert imported(same, qwen3).name == "qwen3"
    assert imported(template(calls), qwen3).name == "response_template"
