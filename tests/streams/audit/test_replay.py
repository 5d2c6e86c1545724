import json
import random
from itertools import groupby

import pytest

from tests.parsers import test_conformance
from tests.streams.audit.support import record
from tests.support.scripted import call, think
from tokentape.parsers import load_format
from tokentape.streams.audit.fixture import cases
from tokentape.streams.audit.replay import replay, takes
from tokentape.streams.audit.trace import trace

WHOLE = think("A fair claim.") + "a <tool or two\n" + call("refund", order=881)
RECORDS = {
    "whole": record(WHOLE),
    "parallel": record(call("refund", order=1) + "\n" + call("lookup", query="é😀")),
    "cut": record(WHOLE[:-20], reason="length"),
    "malformed": record('<tool_call>\n{"name": "refund", "arguments": {"order": ]}\n</tool_call>'),
    "unclosed": record("<think>\nHm.\n" + call("refund", order=1)),
    "stop string": record(think("END?") + "Wait for it END and then END", stop=["t END"]),
    "JSON answer": record(
        json.dumps({"name": "Ann", "parameters": {}}),
        format=load_format("llama3_json").to_data(),
        response_format={"type": "json_object"},
    ),
    "empty": record(""),
}


@pytest.mark.parametrize("name", RECORDS)
def test_the_same_parser_says_the_same(name):
    [take] = takes(RECORDS[name])
    assert replay(take) == trace(take)["differences"] == []


def test_a_dropped_call_shows_as_a_difference():
    made = record(WHOLE)
    made["deltas"] = [delta for delta in made["deltas"] if not delta[0].startswith("call_")]
    assert replay(*takes(made)) == [
        {"field": "calls[0].name", "told": None, "replayed": "refund"},
        {"field": "calls[0].arguments", "told": None, "replayed": '{"order": 881}'},
        {"field": "calls[0].status", "told": None, "replayed": "complete"},
    ]


def test_another_format_reads_the_same_tokens_differently():
    [take] = takes(RECORDS["whole"], load_format("mistral").to_data())
    found = {each["field"]: each for each in replay(take)}
    assert "<tool_call>" in found["content"]["replayed"]
    assert found["finish_reason"] == {
        "field": "finish_reason",
        "told": "tool_calls",
        "replayed": "stop",
    }


def runs(name):
    [take] = takes(RECORDS[name])
    pairs = zip(trace(take)["became"], take.generation["texts"], strict=True)
    return [
        (kind, "".join(text for _, text in run).strip())
        for kind, run in groupby(pairs, lambda pair: pair[0])
    ]


def test_tokens_are_coloured_by_what_they_became_not_by_when():
    assert [run for run in runs("whole") if run[1]] == [
        ("markup", "<think>"),
        ("reasoning", "A fair claim."),
        ("markup", "</think>"),
        ("content", "a <tool or two"),
        ("call", call("refund", order=881)),
    ]
    assert runs("cut")[-1][0] == "broken_call"
    assert runs("unclosed")[-1] == ("call", call("refund", order=1))


@pytest.mark.parametrize("seed", range(40))
def test_coloured_tokens_add_up_to_the_message(seed):
    rng = random.Random(seed)

    def prose():
        words = ["\n", "\n\n", " ", "<", "</", "think", "tool", ">.", "a"]
        return "".join(["x", *rng.choices(words, k=rng.randrange(12)), "y"]).replace("k>", "k")

    output = think(prose()) + prose() + rng.choice(["", "\n" + call("refund", order=1)])
    [take] = takes(record(output))
    pairs = list(zip(trace(take)["became"], take.generation["texts"], strict=True))
    for kind in ("reasoning", "content"):
        assert "".join(text for became, text in pairs if became == kind) == take.told[kind]


@pytest.mark.parametrize("name", RECORDS)
def test_a_fixture_passes_as_a_conformance_case(name):
    [case] = json.loads(json.dumps(cases(RECORDS[name])))
    assert case["format"] == RECORDS[name]["prompting"]["format"]["name"]
    assert "".join(case["chunks"]) == case["output"]
    test_conformance.test_case(case)


def test_a_fixture_carries_a_format_that_is_not_built_in():
    made = record(WHOLE)
    made["prompting"]["format"] = made["prompting"]["format"] | {"call_id": "mine_{hash}"}
    [case] = cases(made)
    assert case["format"]["call_id"] == "mine_{hash}"
    test_conformance.test_case(case)
