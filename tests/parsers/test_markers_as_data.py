"""Every format's own markers, in the places where they are only text."""

import itertools
import json

import pytest

from tests.parsers.support import (
    JSON_ANSWER,
    TOOL_FORMATS,
    Canonical,
    markers,
    parse,
    parse_any_way,
    write_message,
    written,
)
from tokentape.parsers import load_format

TAGGED = [name for name in TOOL_FORMATS if load_format(name).calls[0].parameter]
OSLO = ("get_weather", {"city": "Oslo"})


@pytest.mark.parametrize("name", TAGGED)
def test_a_raw_value_may_mention_any_run_of_closers(name):
    form = load_format(name).calls[0]
    closers = [closer for closer in (form.parameter.close, form.close[0], form.end) if closer]
    for size, tidy, after in itertools.product((1, 2, 3), (str, str.strip), (" last.", "")):
        for run in itertools.combinations(closers, size):
            text = f"It has {''.join(map(tidy, run))}{after}"
            for arguments in ({"content": text, "path": "a"}, {"path": "a", "content": text}):
                calls = [("write_file", arguments), OSLO]
                output = written(name, *calls)
                assert parse(name, output).complete == parse(name, list(output)).complete == calls


# A call in glm47 has no newlines to tell it from the mention, and beam's opener ends any value.
@pytest.mark.parametrize("name", sorted(set(TAGGED) - {"glm47", "beam"}))
def test_a_raw_value_may_open_a_call_and_never_close_it(name):
    form = load_format(name).calls[0]
    opened = form.open[0].format(name="f") + form.parameter.open[0].format(key="k", string="true")
    text = "Start with " + opened.replace("\n", "") + " and go on."
    calls = [("write_file", {"content": text, "path": "a"})]
    assert parse_any_way(name, written(name, *calls)).complete == calls


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_marker_in_prose_or_in_reasoning_is_text(name):
    format = load_format(name)
    for marker in {marker.strip() for marker in markers(name) if "get_weather" not in marker}:
        prose = f"Write `{marker}` there."
        if not format.has_only_messages:
            assert parse(name, prose).content == prose
    if format.reasoning:
        thought = f"Perhaps {written(name, OSLO).replace('<|call|>', '')} or not."
        text = write_message(format, format.calls[0], thought, "No.", [], Canonical())
        parsed = parse(name, text)
        assert (parsed.reasoning, parsed.content, parsed.calls) == (thought, "No.", [])


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_the_strings_of_a_json_answer_may_spell_anything(name):
    format = load_format(name)
    calls = [written(name, ("ping", {})).replace("\n", ""), "\\", '"']
    answer = json.dumps({"a": [*calls, *markers(name)]}, ensure_ascii=False)
    thought = "Hm." if format.reasoning else ""
    text = write_message(format, format.calls[0], thought, answer, [], Canonical())
    parsed = parse_any_way(name, text, response_format=JSON_ANSWER)
    assert (parsed.reasoning, parsed.content, parsed.calls) == (thought, answer, [])
    parsed = parse_any_way(name, written(name, OSLO), response_format=JSON_ANSWER)
    assert (parsed.content, parsed.complete) == ("", [OSLO])


def test_a_json_answer_may_have_the_shape_of_a_call():
    answer = '{"name": "Rex", "parameters": {"legs": 4}}'
    assert parse_any_way("llama3_json", answer, response_format=JSON_ANSWER).content == answer
