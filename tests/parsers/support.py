"""Driving the parser, and writing messages the way a format's model would."""

import json
import random
from dataclasses import dataclass, field

import orjson

from tokentape.parsers import Parser, format_names, load_format

TOOL_FORMATS = [name for name in format_names() if load_format(name).has_tools]
JSON_ANSWER = {"type": "json_object"}


def tool(name, /, required=(), strict=None, **properties):
    schemas = {k: {"type": v} if isinstance(v, str | list) else v for k, v in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(required)}
    function = {"name": name, "parameters": parameters} | ({"strict": True} if strict else {})
    return {"type": "function", "function": function}


TOOLS = [
    tool("get_weather", ["city"], city="string", days="integer"),
    tool("write_file", ["path", "content"], path="string", content="string"),
    tool("save", flag="boolean", ratio="number", items="array", record="object"),
    tool("pick", label=["string", "null"], count=["integer", "null"], either=["string", "array"]),
    tool("ping"),
]


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # Name, arguments as text, status.
    finish_reason: str | None = None
    parser: Parser | None = field(default=None, compare=False, repr=False)

    @property
    def complete(self):
        return [(name, json.loads(text)) for name, text, end in self.calls if end == "complete"]

    @property
    def statuses(self):
        return [status for _, _, status in self.calls]


def parse(format, pieces, stop="stop", *, restore=False, tools=TOOLS, **options):
    """Join a parser's events, and check the promises that hold for any text at all."""
    parser = Parser(format, tools=tools, **options)
    events = []
    for piece in [pieces] if isinstance(pieces, str) else pieces:
        events += parser.feed(piece)
        if restore:
            parser = Parser.restore(parser.snapshot())
    events += parser.finish(stop)
    orjson.dumps(events)

    result, is_open = Parsed(finish_reason=parser.finish_reason, parser=parser), False
    for kind, index, text in events:
        if kind in ("reasoning", "content"):
            assert text and index == 0 and not is_open
            setattr(result, kind, getattr(result, kind) + text)
        elif kind == "call_start":
            assert index == len(result.calls) and not is_open
            result.calls.append([text, "", None])
            is_open = True
        else:
            assert is_open and index == len(result.calls) - 1
            if is_open := kind == "call_args":
                result.calls[-1][1] += text
            else:
                result.calls[-1][2] = text
    assert not is_open
    for _, arguments in result.complete:
        assert isinstance(arguments, dict)
        orjson.dumps(json.dumps(arguments, ensure_ascii=False))
    return result


def cut(text, rng, share=0.3):
    cuts = sorted(rng.choices(range(len(text) + 1), k=int(len(text) * share)))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def parse_any_way(format, text, stop="stop", **options):
    """Parse the text whole and a character at a time, which must agree."""
    whole = parse(format, text, stop, **options)
    assert parse(format, list(text), stop, restore=len(text) < 600, **options) == whole
    return whole


class Canonical(random.Random):
    """Makes the writers below choose each template's first spelling, and JSON on one line."""

    def choice(self, options):
        return options[0]


def markers(format):
    """Every template of a format, filled in."""
    found = []

    def collect(value):
        if isinstance(value, str):
            found.append(fill(value, "get_weather").replace("{key}", "days"))
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                collect(item)

    data = load_format(format).to_data()
    collect([data.get(key) for key in ("turn_start", "turn_end", "reasoning", "content", "calls")])
    return [marker for marker in found if marker] or ["<>"]


def fill(template, name):
    words = {"name": name, "n": "3", "id": "abcDEF123", "word": "json", "string": "true"}
    for placeholder, word in (words | {"type": "string", "arguments": "{}"}).items():
        template = template.replace(f"{{{placeholder}}}", word)
    return template


def _bare_keys(value, quote):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_bare_keys(v, quote)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_bare_keys(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


def _tagged(parameter, key, value, rng):
    is_string = isinstance(value, str)
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array[any]"}
    opener = rng.choice(parameter.open).replace("{string}", json.dumps(is_string))
    opener = opener.replace("{type}", names.get(type(value), "any")).replace("{key}", key)
    if not is_string:
        value = repr(value) if parameter.values == "python" else json.dumps(value)
    return opener + value + parameter.close


def write_arguments(form, arguments, rng):
    if form.parameter:
        return "".join(_tagged(form.parameter, k, v, rng) for k, v in arguments.items())
    if form.arguments == "python":
        return "(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"
    if form.quote:
        return _bare_keys(arguments, form.quote)
    return json.dumps(arguments, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))


def write_calls(format, form, calls, rng):
    begin, opener = rng.choice(form.begin), rng.choice(form.open)
    before, _, after = form.object.partition("{arguments}")
    closer = "".join(form.close[:1])
    between = next((c for c in form.close if c not in format.turn_end), closer)
    texts = []
    for name, arguments in calls:
        header = form.separator + opener.lstrip() if texts and form.separator else opener
        texts.append(fill(header + before, name) + write_arguments(form, arguments, rng) + after)
    return begin + between.join(texts) + closer + (form.end if begin else "")


def written(name, *calls):
    """These calls, in the format's usual spelling."""
    format = load_format(name)
    return write_message(format, format.calls[0], "", "", calls, Canonical())


def write_message(format, form, reasoning, content, calls, rng):
    text = ""
    if reasoning:
        region = rng.choice(format.reasoning)
        text += rng.choice(region.open) + reasoning + rng.choice(region.close)
    if content and format.content:
        closers = [c for c in format.content.close if (c not in format.turn_end) or not calls]
        text += rng.choice(format.content.open) + content + rng.choice(closers)
    else:
        text += content
    if calls:
        markup = write_calls(format, form, calls, rng)
        text += markup if content and not format.content else markup.lstrip("\n")
    return text
