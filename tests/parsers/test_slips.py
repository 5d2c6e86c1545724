"""Model-written cases of calls that stray from their format, where only one reading is possible."""

# ruff: noqa: E501
import json

import pytest

from tests.parsers.support import TOOL_FORMATS, parse_any_way, written
from tokentape.parsers import load_format

OSLO = ("get_weather", {"city": "Oslo"})
ARGUMENTS = '{"city": "Oslo"}'
OBJECT = f'{{"name": "get_weather", "arguments": {ARGUMENTS}}}'
KIMI = "<|tool_call_begin|>{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
DEEPSEEK = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
INVOKE = '<｜DSML｜invoke name="get_weather">\n{}\n</｜DSML｜invoke>\n'
CITY = '<｜DSML｜parameter name="city"{}</｜DSML｜parameter>'
DSML = INVOKE.format(CITY.format(' string="true">Oslo'))
BEAM = '<|message|><rfl:parameter name="city">\nOslo\n</rfl:parameter>'

# Format, output, and how many times it calls for Oslo's weather. None of it is content.
SLIPS = {
    "two objects in a tag": ("hermes", f"<tool_call>\n{OBJECT}\n{OBJECT}\n</tool_call>", 2),
    "a list in a tag": ("hermes", f"<tool_call>\n[{OBJECT}, {OBJECT}]\n</tool_call>", 2),
    "a repeated closer": ("hermes", f"<tool_call>{OBJECT}</tool_call>\n</tool_call>", 1),
    "encoded arguments first": ("hermes", f'<tool_call>{{"arguments": {json.dumps(ARGUMENTS)}, "name": "get_weather"}}', 1),
    "JSON for tags": ("qwen3_xml", f"<tool_call>\n{OBJECT}\n</tool_call>", 1),
    "only the function closed": ("qwen3_xml", "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</function>", 1),
    "two functions in a tag": ("seed_oss", "<seed:tool_call>" + "<function=get_weather><parameter=city>Oslo</parameter></function>\n" * 2 + "</seed:tool_call>", 2),
    "single quotes": ("minimax_m2", "<minimax:tool_call><invoke name='get_weather'><parameter name='city'>Oslo</parameter></invoke>", 1),
    "no quotes": ("minimax_m2", "<minimax:tool_call><invoke name=get_weather><parameter name=city>Oslo</parameter></invoke>", 1),
    "a space before the name": ("glm45", "<tool_call> get_weather\n<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>", 1),
    "a JSON body": ("deepseek_v32", f"<｜DSML｜function_calls>\n{DSML}{INVOKE.format(ARGUMENTS)}</｜DSML｜function_calls>", 2),
    "the other wrapper": ("deepseek_v4", f"<｜DSML｜function_calls>\n{DSML}</｜DSML｜function_calls>", 1),
    "no string flag": ("deepseek_v32", INVOKE.format(CITY.format(">Oslo")), 1),
    "a string as JSON": ("deepseek_v32", INVOKE.format(CITY.format(' string="false">"Oslo"')), 1),
    "no fence": ("deepseek_v3", f"{DEEPSEEK}{ARGUMENTS}<｜tool▁call▁end｜>", 1),
    "a bare fence": ("deepseek_v3", f"{DEEPSEEK}```\n{ARGUMENTS}\n```<｜tool▁calls▁end｜>", 1),
    "no section and no number": ("kimi_k2", KIMI.format("functions.get_weather", ARGUMENTS), 1),
    "a singular section": ("kimi_k2", f"<|tool_call_section_begin|>{KIMI.format('get_weather:0', ARGUMENTS)}<|tool_call_section_end|>", 1),
    "two channels": ("harmony", f"<|channel|>commentary to=functions.get_weather<|channel|>commentary<|message|>{ARGUMENTS}", 1),
    "the recipient last": ("harmony", f"<|channel|>commentary <|constrain|>json to=functions.get_weather<|message|>{ARGUMENTS}", 1),
    "typed analysis": ("harmony", "<|channel|>analysis <|constrain|>json<|message|>private<|end|>", 0),
    "no content type": ("beam", f" to=get_weather<|channel|>commentary{BEAM}", 1),
    "the channel first": ("beam", f"<|channel|>analysis to=get_weather <|constrain|>xml{BEAM}", 1),
    "commas and a last semicolon": ("llama3_json", f"{OBJECT}, {OBJECT};", 2),
    "a list": ("llama3_json", f"[{OBJECT}]", 1),
    "one call a line": ("pythonic", "[\n" + '  get_weather(city="Oslo"),\n' * 2 + "]", 2),
    "JSON for Python": ("pythonic", f"<|python_start|>{OBJECT}<|python_end|>", 1),
    "no marker for arguments": ("mistral", f"[TOOL_CALLS]get_weather{ARGUMENTS}" * 2, 2),
    "an object for a list": ("smollm2", f"<tool_call>\n{OBJECT}\n</tool_call>", 1),
    "a last comma": ("smollm2", f"<tool_call>[{OBJECT},]</tool_call>", 1),
    "an empty list unclosed": ("smollm2", "<tool_call>[]", 0),
    "a closer it needs not": ("granite", f"<tool_call>[{OBJECT}]</tool_call>", 1),
}  # fmt: skip


@pytest.mark.parametrize(("format", "text", "count"), SLIPS.values(), ids=SLIPS)
def test_slip(format, text, count):
    parsed = parse_any_way(format, text)
    assert (parsed.content, parsed.complete, len(parsed.calls)) == ("", [OSLO] * count, count)


MESSAGES = {"beam", "harmony", "muse"}  # Their closers part one message from the next.


def formats_where(test):
    return [name for name in TOOL_FORMATS if test(load_format(name).calls[0])]


@pytest.mark.parametrize("name", formats_where(lambda f: f.arguments == "json" and not f.parameter))
def test_arguments_may_be_encoded_as_a_string(name):
    arguments = {"city": 'a "b" \\ é\n</tool_call>', "days": 10**30}
    parsed = parse_any_way(name, written(name, ("get_weather", json.dumps(arguments)), OSLO))
    assert parsed.complete == [("get_weather", arguments), OSLO]


@pytest.mark.parametrize("name", sorted(set(formats_where(lambda f: f.close)) - MESSAGES))
def test_calls_need_no_closers_of_their_own(name):
    format = load_format(name)
    text = written(name, OSLO, OSLO).replace(format.calls[0].close[0].strip(), "")
    parsed = parse_any_way(name, text + format.turn_end[0])
    assert (parsed.content.strip(), parsed.complete) == ("", [OSLO, OSLO])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("gemma4", "<|tool_call>call:ping<tool_call|>"),
        ("harmony", "<|channel|>commentary to=functions.ping<|message|>"),
        ("hermes", '<tool_call>{"name": "ping", "arguments": ""}</tool_call>'),
        ("mistral", "[TOOL_CALLS]ping[ARGS]"),
    ],
)
def test_nothing_for_arguments_is_none(format, text):
    assert parse_any_way(format, text).complete == [("ping", {})]


def test_a_number_may_be_closed_twice():
    text = written("qwen3_xml", ("get_weather", {"days": 2})).replace("</f", "</parameter>\n</f")
    assert parse_any_way("qwen3_xml", text).complete == [("get_weather", {"days": 2})]
