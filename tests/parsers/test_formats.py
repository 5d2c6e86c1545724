"""Transcripts of particular formats: their own markup, and their models' own mistakes."""

# ruff: noqa: E501
import pytest

from tests.parsers.support import parse_any_way

OSLO = ("get_weather", {"city": "Oslo", "days": 2})
PING = ("ping", {})
NEXT = "<|end|><|start|>assistant"
BEAM_THOUGHT = f"<|channel|>analysis<|message|>Look.{NEXT}"
BEAM_HEADER = " to={}<|channel|>analysis <|constrain|>xml<|message|>"
BEAM_CITY = BEAM_HEADER.format("get_weather") + '<rfl:parameter name="city">\nOslo\n'
BEAM_DAYS = '<rfl:parameter name="days">\n2\n</rfl:parameter>'
BEAM_CALL = f"{BEAM_CITY}</rfl:parameter>\n{BEAM_DAYS}"
BEAM_FILE = (
    BEAM_HEADER.format("write_file") + '<rfl:parameter name="content">\n{}\n</rfl:parameter>'
)
IFM_CALL = (
    "<ifm|tool_call>get_weather\n<ifm|arg_key>city</ifm|arg_key>\n{}<ifm|arg_value>Oslo"
    "</ifm|arg_value>\n<ifm|arg_key>days</ifm|arg_key>\n{}<ifm|arg_value>2</ifm|arg_value>\n"
    "</ifm|tool_call>"
)
OBJECT = '{"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}'
MUSE_CALL = (
    '<atem:invoke name="get_weather">\n<atem:parameter name="city">Oslo</atem:parameter>\n'
    '<atem:parameter name="days">2</atem:parameter>\n</atem:invoke>\n'
)
DSML = (
    '\n\n<｜DSML｜{0}>\n<｜DSML｜{1}invoke name="ping">\n\n</｜DSML｜{1}invoke>\n'
    '<｜DSML｜{1}invoke name="get_weather">\n'
    '<｜DSML｜{1}parameter name="city" string="true">Oslo</｜DSML｜{1}parameter>\n'
    '<｜DSML｜{1}parameter name="days" string="false">2</｜DSML｜{1}parameter>\n'
    "</｜DSML｜{1}invoke>\n</｜DSML｜{0}>"
)
QWEN_CITY = "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n"
QWEN_DAYS = "<parameter=days>\n2\n</parameter>\n"

# Format, output, and then the exact reasoning, content and calls.
TRANSCRIPTS = {
    "beam answer": ("beam", BEAM_THOUGHT + "<|channel|>final<|message|> Hi\n", "Look.", " Hi\n", []),
    "beam answer with its stop token": ("beam", "<|channel|>final<|message|>Hi<|return|>", "", "Hi", []),
    "beam answer ended by call": ("beam", "<|channel|>final<|message|>Hi<|call|>", "", "Hi", []),
    "beam answer that names a recipient": ("beam", "<|channel|>final<|message|>set to=x", "", "set to=x", []),
    "beam call": ("beam", BEAM_THOUGHT + BEAM_CALL, "Look.", "", [OSLO]),
    "beam call with its stop token": ("beam", BEAM_CALL + "<|call|>", "", "", [OSLO]),
    "beam two calls": ("beam", BEAM_CALL + NEXT + BEAM_HEADER.format("ping"), "", "", [OSLO, PING]),
    "beam answer then call": ("beam", f"<|channel|>final<|message|>Wait.{NEXT}{BEAM_CALL}", "", "Wait.", [OSLO]),
    "beam value without its closer": ("beam", BEAM_CITY + BEAM_DAYS, "", "", [OSLO]),
    "beam stop inside the reasoning closer": ("beam", BEAM_THOUGHT[:-9], "Look.", "", []),
    "beam stop inside the call closer": ("beam", BEAM_CALL + "<|end|><|start|>", "", "", [OSLO]),
    "beam stop inside the value closer": ("beam", BEAM_CALL[:-5], "", "", [OSLO]),
    "beam value keeps every byte": (
        "beam", BEAM_FILE.format("\n  a <|end|> </rfl:parameter> b\n"), "", "",
        [("write_file", {"content": "\n  a <|end|> </rfl:parameter> b\n"})],
    ),
    "beam empty value": ("beam", BEAM_FILE.format(""), "", "", [("write_file", {"content": ""})]),
    "harmony built-in tool": (
        "harmony", '<|channel|>analysis to=browser.search code<|message|>{"q":1}<|call|>', "", "",
        [("browser.search", {"q": 1})],
    ),
    "harmony constrained answer": ("harmony", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}", []),
    "muse answer": ("muse", " to=self<|message|>Hm<|eom|><|start|>assistant to=user<|message|>Hi<|eot|>", "Hm", "Hi", []),
    "muse two invokes in a block": (
        "muse", f" to=get_weather<|message|><atem:function_calls>\n{MUSE_CALL * 2}</atem:function_calls>",
        "", "", [OSLO, OSLO],
    ),
    "ifm typed": (
        "ifm", IFM_CALL.format(*(f"<ifm|arg_type>{t}</ifm|arg_type>\n" for t in ("string", "integer"))),
        "", "", [OSLO],
    ),
    "ifm json": ("ifm", f"<ifm|tool_calls>\n<ifm|tool_call>{OBJECT}</ifm|tool_call>\n</ifm|tool_calls>", "", "", [OSLO]),
    "ifm medium effort": ("ifm", "<ifm|think_fast>\nHm</ifm|think_fast>Hi", "Hm", "Hi", []),
    "ifm low effort closed as high": ("ifm", "<ifm|think_faster>\nHm</ifm|think>Hi<|ifm|im_end|>", "Hm", "Hi", []),
    "ifm call that ends reasoning": ("ifm", "<ifm|think>\nHm" + IFM_CALL.format("", ""), "Hm", "", [OSLO]),
    "deepseek_v4": ("deepseek_v4", "Wait." + DSML.format("tool_calls", ""), "", "Wait.", [PING, OSLO]),
    "deepseek_v41": ("deepseek_v41", DSML.format(" calls", " "), "", "", [PING, OSLO]),
    "deepseek_v31 nothing for arguments": (
        "deepseek_v31", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>ping<｜tool▁sep｜><｜tool▁call▁end｜>", "", "", [PING],
    ),
    "granite 3.3": ("granite", "<think>Hm</think><response>Hi</response>", "Hm", "Hi", []),
    "granite 3.2": ("granite", "Here's my thought process:\nHm\n\nHere is my response:\nHi", "Hm", "Hi", []),
    "granite prose that starts alike": ("granite", "Here is my list", "", "Here is my list", []),
    "granite calls": ("granite", f"<|tool_call|> [{OBJECT}, {OBJECT}]", "", "", [OSLO, OSLO]),
    "cohere answer": ("cohere", "<|START_THINKING|>Hm<|END_THINKING|><|START_TEXT|>Hi<|END_TEXT|>", "Hm", "Hi", []),
    "cohere calls": (
        "cohere", '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "ping", "parameters": {}}\n]<|END_ACTION|>',
        "", "", [PING],
    ),
    "mistral call id": ("mistral", "[TOOL_CALLS]ping[CALL_ID]abcdefgh0[ARGS]{}", "", "", [PING]),
    "mistral id after arguments": ("mistral", f'[TOOL_CALLS][{OBJECT[:-1]}, "id": "abcdefgh0"}}]', "", "", [OSLO]),
    "smollm2 no call needed": ("smollm2", "<tool_call>[]</tool_call>", "", "", []),
    "smollm2 reasoning": ("smollm2", f"<think>Hm</think><tool_call>[\n{OBJECT}\n]</tool_call>", "Hm", "", [OSLO]),
    "hermes compact": ("hermes", '<tool_call>{"name":"ping","arguments":{}}</tool_call>', "", "", [PING]),
    "hermes no arguments": ("hermes", '<tool_call>{"name": "ping"}</tool_call>', "", "", [PING]),
    "hermes no closer": ("hermes", f"<tool_call>{OBJECT}\n<tool_call>{OBJECT}", "", "", [OSLO, OSLO]),
    "hermes no last brace": ("hermes", f"<tool_call>{OBJECT[:-1]}\n</tool_call>", "", "", [OSLO]),
    "qwen3 repeated markers": ("qwen3", "<think>\nHm\n</think>\n\n</think>\n\nHi", "Hm", "Hi", []),
    "qwen3 indented answer": ("qwen3", "<think>\n\n</think>\n\n    x = 1\n", "", "    x = 1\n", []),
    "qwen3 tags in an answer": ("qwen3", "Use <think> and </think>.", "", "Use <think> and </think>.", []),
    "qwen3_xml no wrapper": ("qwen3_xml", "<function=ping>\n</function>", "", "", [PING]),
    "qwen3_xml no value closer": ("qwen3_xml", f"{QWEN_CITY}{QWEN_DAYS}</function>\n</tool_call>", "", "", [OSLO]),
    "qwen3_xml no last value closer": (
        "qwen3_xml", f"{QWEN_CITY}</function>\n</tool_call>\n" * 2, "", "", [("get_weather", {"city": "Oslo"})] * 2,
    ),
    "qwen3_xml a foreign parameter is data": (
        "qwen3_xml", f"{QWEN_CITY}<parameter=x>\n<parameter=city>\n</parameter>\n</function>", "", "",
        [("get_weather", {"city": "Oslo\n<parameter=x>\n<parameter=city>"})],
    ),
    "glm prose between the tags": ("glm47", "<tool_call> and </tool_call>", "", "<tool_call> and </tool_call>", []),
    "llama answer with a name": ("llama3_json", '{"name": "Rex"}', "", '{"name": "Rex"}', []),
    "llama answer with parameters": ("llama3_json", '{"parameters": {"a" :1}, "b": []}', "", '{"parameters": {"a" :1}, "b": []}', []),
    "llama name last": ("llama3_json", '{"parameters": {}, "name": "ping"}', "", "", [PING]),
    "llama type first": ("llama3_json", '{"type": "function", "name": "ping", "parameters": {}}', "", "", [PING]),
    "pythonic literals": (
        "pythonic", r"""<|python_start|>[save(items=('''a"b''', '\x41\d\101', +.5, 2., None,), )]<|python_end|>""",
        "", "", [("save", {"items": ['a"b', "A\\dA", 0.5, 2.0, None]})],
    ),
    "pythonic link": ("pythonic", "[see(figure)](x)", "", "[see(figure)](x)", []),
}  # fmt: skip


@pytest.mark.parametrize(
    ("format", "text", "reasoning", "content", "calls"), TRANSCRIPTS.values(), ids=TRANSCRIPTS
)
def test_transcript(format, text, reasoning, content, calls):
    parsed = parse_any_way(format, text)
    assert (parsed.reasoning, parsed.content, parsed.complete) == (reasoning, content, calls)
    assert parsed.statuses == ["complete"] * len(calls)


@pytest.mark.parametrize(
    ("text", "stop", "status"),
    [
        (BEAM_CITY, "length", "truncated"),
        (BEAM_CITY, "stop", "malformed"),
        (BEAM_CALL, "length", "truncated"),
        (BEAM_CALL + "<|end|>", "length", "complete"),
        (BEAM_HEADER.format("ping") + "{}<|call|>", "stop", "malformed"),
    ],
)
def test_how_a_beam_call_ends(text, stop, status):
    parsed = parse_any_way("beam", text, stop)
    assert (parsed.content, parsed.statuses) == ("", [status])
