"""Model-written cases, after faults that people reported against other servers."""

import json
import random
from pathlib import Path

import pytest

from tests.parsers.support import cut, parse

LINES = Path(__file__).with_name("cases.jsonl").read_text("utf-8").split("\n")
CASES = [json.loads(line) for line in LINES if line]


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_case(case):
    options = {key: case[key] for key in ("prompt", "tools", "tool_choice", "stop")}
    options["response_format"] = case.get("response_format")
    text, rng = case["output"], random.Random(case["id"])
    whole = parse(case["format"], text, **options)

    expected = case["expect"]
    tidy = str if case["exact"] else str.strip
    if expected["reasoning"] is not None:
        assert tidy(whole.reasoning) == tidy(expected["reasoning"])
    assert tidy(whole.content) == tidy(expected["content"])
    calls = [{"name": name, "arguments": arguments} for name, arguments in whole.complete]
    # Compared as JSON, since True == 1 in Python.
    assert json.dumps(calls, sort_keys=True) == json.dumps(expected["tool_calls"], sort_keys=True)
    assert whole.finish_reason == expected["finish_reason"]

    assert parse(case["format"], case.get("chunks") or [text], **options) == whole
    for at in range(1, len(text)):
        assert parse(case["format"], [text[:at], text[at:]], **options) == whole
    for pieces in [list(text), *(cut(text, rng) for _ in range(3))]:
        assert parse(case["format"], pieces, restore=True, **options) == whole
