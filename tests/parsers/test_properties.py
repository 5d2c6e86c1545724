"""What holds for every format, on seeded random messages and on arbitrary text."""

import json
import os
import random

import pytest

from tests.parsers.support import JSON_ANSWER, TOOL_FORMATS, cut, markers, parse, write_message
from tokentape.parsers import format_names, load_format

ROUNDS = int(os.getenv("TOKENTAPE_TEST_ROUNDS", "25"))
WORDS = ["it", "a < b", "x\n\ny", "café", "null", *"北😀\"'\\{}]\t,"]
DEBRIS = [*"{}[]()\"':,\\\ud83d\n 1x\0", "\\u", "\\ud83d", "-0.5e3", "true", "None"]
DEBRIS += ['"city"', "city=", '"name"', '"arguments"', '"{', '\\"']


def prose(rng):
    return "So " + " ".join(rng.choices(WORDS, k=rng.randrange(6))) + "."


def string(rng, format, form):
    """Any text at all, but for what would be ambiguous in a syntax that has no escapes."""
    text = "".join(rng.choices([*WORDS, " ", "\n", "\x1b", "007"], k=rng.randrange(6)))
    marker = rng.choice(markers(format)).strip()
    if form.quote:
        return text + marker.replace(form.quote, "")
    if form.parameter:
        return text if "days" in marker or rng.random() < 0.5 else f"{text}a {marker} b"
    return text + marker


def value(rng, text, depth=0):
    makers = [
        text,
        lambda: rng.randint(-9, 10**20),
        lambda: rng.random() * 10 ** rng.randint(-9, 30),
    ]
    makers.append(lambda: rng.choice([True, False, None]))
    if depth < 3:
        makers.append(lambda: [value(rng, text, depth + 1) for _ in range(rng.randrange(3))])
        makers.append(lambda: {k: value(rng, text, depth + 1) for k in "ab"[: rng.randrange(3)]})
    return rng.choice(makers)()


def call(rng, format, form):
    def text():
        return string(rng, format, form)

    name, arguments = rng.choice(
        [
            ("get_weather", {"city": text(), "days": rng.randint(-5, 500)}),
            ("write_file", {"path": text(), "content": text()}),
            ("save", {"flag": rng.random() < 0.5, "ratio": rng.random()}),
            ("save", {"items": [value(rng, text)], "record": {"k": value(rng, text)}}),
            ("pick", {"label": rng.choice([None, "nullish" + text(), "12"]), "count": None}),
            ("pick", {"either": rng.choice(["[not JSON" + text(), "x", [1, "two"]])}),
            ("ping", {}),
        ]
    )
    if form.parameter and form.parameter.values == "python":
        arguments.pop("either", None)  # A repr is a fine string.
    return name, dict(rng.sample(list(arguments.items()), len(arguments)))


def random_message(rng, format):
    form = rng.choice(format.calls)
    calls = [call(rng, format, form) for _ in range(rng.randrange(4))]
    reasoning = prose(rng) if format.reasoning and rng.random() < 0.6 else ""
    content = prose(rng) if rng.random() < 0.5 and not (calls and form.only_at_start) else ""
    return reasoning, content, calls, write_message(format, form, reasoning, content, calls, rng)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_message_comes_back_exactly_however_it_is_cut_and_restored(name):
    for seed in range(ROUNDS):
        rng = random.Random(f"{name}:{seed}")
        reasoning, content, calls, text = random_message(rng, load_format(name))
        whole = parse(name, text)
        assert (whole.reasoning, whole.content) == (reasoning, content), (seed, text)
        assert json.dumps(whole.complete) == json.dumps(calls), (seed, text)
        assert len(whole.calls) == len(calls), (seed, text)

        pieces = cut(text, rng)
        plain, restored = parse(name, pieces), parse(name, pieces, restore=True)
        assert plain == restored == whole, (seed, pieces)
        assert plain.parser.snapshot() == restored.parser.snapshot(), (seed, pieces)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_cut_output_gives_a_beginning_of_the_message_and_no_false_call(name):
    for seed in range(ROUNDS // 5):
        rng = random.Random(f"{name}:{seed}")
        *_, text = random_message(rng, load_format(name))
        whole = parse(name, text)
        for size in rng.sample(range(len(text)), min(len(text), 40)):
            part = parse(name, text[:size], "length")
            assert part.finish_reason == "length"
            assert "malformed" not in part.statuses, (seed, text[:size])
            assert part.complete == whole.complete[: len(part.complete)], (seed, text[:size])
            assert len(part.calls) <= len(whole.calls), (seed, text[:size])
            for (seen, _, status), (meant, _, _) in zip(part.calls, whole.calls, strict=False):
                assert seen == meant or (seen, status) == ("", "truncated"), (seed, text[:size])


def mangled(rng, name):
    format = load_format(name)
    text = random_message(rng, format)[-1] if format.has_tools else ""
    parts = cut(text, rng, 0.05)
    for _ in range(rng.randrange(1, 8)):
        at = rng.randrange(len(parts) + 1)
        parts[at : at + rng.randrange(2)] = [rng.choice(rng.choice([DEBRIS, markers(name)]))]
    return "".join(parts)


@pytest.mark.parametrize("name", format_names())
def test_any_text_parses_and_the_pieces_never_matter(name):
    for seed in range(ROUNDS * 2):
        rng = random.Random(f"{name}:{seed}")
        text, stop = mangled(rng, name), rng.choice(["stop", "length"])
        reasoning = load_format(name).reasoning
        prompt = reasoning[0].open[0] if reasoning and rng.random() < 0.3 else ""
        options = {"prompt": prompt, "response_format": JSON_ANSWER if seed % 5 == 0 else None}
        whole = parse(name, text, stop, **options)
        pieces = cut(text, rng)
        assert parse(name, pieces, stop, restore=seed % 2, **options) == whole, (seed, pieces)
