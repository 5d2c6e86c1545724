"""Hugging Face's `response_template`, imported as format data.

A response template says where white space may be, but not what the model writes there. So the
imported templates have a newline in each such place, and the format sets `loose_space`.
"""

import re
from collections.abc import Mapping
from typing import Any

from tokentape.parsers.format import FormatError
from tokentape.parsers.spellings import LOOKAHEAD, spellings

Json = dict[str, Any]

_TOP_KEYS = {"version", "defaults", "start_anchor", "start_anchor_pattern", "fields"}
_FIELD_KEYS = {"open", "open_pattern", "close", "close_pattern", "content", "content_args"}
_FIELD_KEYS |= {"repeats", "join", "optional", "transform", "transform_each"}
_REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")
_MEMBER = re.compile(r"\{(?:content\.)?(\w+)\}")


class _Section:
    """An object in the template, which knows its own path for error messages."""

    def __init__(self, path: str, data: object, known_keys: set[str] | None = None) -> None:
        if not isinstance(data, Mapping):
            raise FormatError(f"{path}: must be an object")
        self.path, self.data = path, data
        for key in data:
            if known_keys is not None and key not in known_keys:
                raise self.refuse(key, f"expected one of {', '.join(sorted(known_keys))}")

    def refuse(self, key: str, why: str) -> FormatError:
        return FormatError(f"{self.path}.{key}: cannot be imported: {why}")

    def section(self, key: str, known_keys: set[str] | None = None) -> "_Section":
        return _Section(f"{self.path}.{key}", self.data.get(key) or {}, known_keys)

    def expand(self, key: str) -> list[str]:
        try:
            return spellings(self.data.get(key, ""))
        except (ValueError, TypeError) as error:
            raise self.refuse(key, str(error)) from None

    def markers(self, key: str) -> list[str]:
        """The spellings that `key` or `key_pattern` gives, without those that are empty."""
        if self.data.get(f"{key}_pattern") is not None:
            found = self.expand(f"{key}_pattern")
        else:
            value = self.data.get(key) or []
            found = value if isinstance(value, list) else [value]
        if not all(isinstance(marker, str) for marker in found):
            raise self.refuse(key, "expected a string or a list of strings")
        found = [marker.replace(LOOKAHEAD, "") for marker in found]
        first_spellings: dict[str, str] = {}
        for marker in filter(str.strip, found):
            first_spellings.setdefault(marker.strip(), marker)
        return list(first_spellings.values())

    def key_of(self, key: str) -> str:
        return f"{key}_pattern" if f"{key}_pattern" in self.data else key


def import_response_template(template: object) -> Json:
    """Format data, less its name. Raises FormatError, naming the key that cannot be imported."""
    top = _Section("response_template", template, _TOP_KEYS)
    if top.data.get("version", 1) != 1:
        raise top.refuse("version", "only version 1 is known")
    fields = top.section("fields", {*_REASONING_FIELDS, "content", "tool_calls"})
    if not fields.data:
        raise top.refuse("fields", "there are none")

    names = [name for name in _REASONING_FIELDS if name in fields.data]
    reasoning = [_reasoning(fields.section(name, _FIELD_KEYS)) for name in names]
    anchors = top.markers("start_anchor")
    for region in reasoning:  # The prompt's own reasoning marker must stay in sight.
        for marker in region["open"] + region["close"]:
            anchors = [anchor.partition(marker.strip())[0] or anchor for anchor in anchors]

    content = _text_field(fields.section("content", _FIELD_KEYS))
    data: Json = {
        "loose_space": True,
        "turn_start": list(dict.fromkeys(anchors)),
        "turn_end": [closer.strip() for closer in content.markers("close")],
        "reasoning": reasoning,
    }
    if openers := content.markers("open"):
        data["content"] = {"open": openers, "close": data["turn_end"]}
    if "tool_calls" in fields.data:
        form = data["calls"] = _calls(fields.section("tool_calls", _FIELD_KEYS))
        if openers:  # In a format of messages, the token that ends a call may end the turn.
            stops = [c for c in form["close"] if re.fullmatch(r"<\|\w+\|>", c.strip())]
            data["turn_end"] = list(dict.fromkeys(data["turn_end"] + stops))
    return data


def _text_field(field: _Section) -> _Section:
    if field.data.get("content", "text") != "text":
        raise field.refuse("content", "only text can stream as reasoning or content")
    if field.data.get("transform") is not None:
        raise field.refuse("transform", "reasoning and content cannot be transformed")
    return field


def _spaced(markers: list[str], before: str = "", after: str = "") -> list[str]:
    """Markers with this white space on each side that has none yet."""
    return [
        (before if marker == marker.lstrip() else "") + marker.rstrip("\n" if after else "") + after
        for marker in markers
    ]


def _reasoning(field: _Section) -> Json:
    closers = _text_field(field).markers("close")
    if not closers:
        raise field.refuse("close", "reasoning needs a closer")
    # An opener that only looks ahead for the closer cannot stream. Such a prompt opens the tag.
    openers = field.markers("open") or [c.strip().replace("/", "", 1) for c in closers if "/" in c]
    if not openers:
        raise field.refuse(field.key_of("open"), "reasoning needs an opener")
    blank = "\n" if field.section("content_args").data.get("strip", True) else ""
    return {"open": _spaced(openers, after=blank), "close": _spaced(closers, blank, blank * 2)}


def _calls(field: _Section) -> Json:
    openers, closers = field.markers("open"), field.markers("close")
    if not openers:
        raise field.refuse(field.key_of("open"), "calls need an opener")
    name, arguments = _transform(field)
    kind = field.data.get("content", "text")
    if kind not in ("json", "xml-inline"):
        raise field.refuse("content", "calls must be json or xml-inline")
    if arguments != "{content}":
        return _object_calls(field, openers, closers, name, arguments)
    if name != "{name}" or not all("{name}" in opener for opener in openers):
        raise field.refuse(field.key_of("open"), "it must capture the tool as `name`")

    form = _with_section(openers, closers)
    if kind == "xml-inline":
        return form | {"open": _spaced(form["open"], after="\n"), "parameter": _parameter(field)}
    options = field.section("content_args", {"unquoted_keys", "string_delims", "allow_non_json"})
    quotes = options.data.get("string_delims") or []
    if quotes or options.data.get("unquoted_keys"):
        pair = quotes[0] if isinstance(quotes, list) and len(quotes) == 1 else None
        if quotes and not (
            isinstance(pair, list | tuple) and len(pair) == 2 and pair[0] == pair[1]
        ):
            raise options.refuse("string_delims", "one pair of equal quotes can be read")
        form |= {"arguments": "bare_keys", "quote": pair[0] if pair else '"'}
    return form


def _transform(field: _Section) -> tuple[str, str]:
    """The placeholders that give a call's name and its arguments."""
    function = field.data.get("transform") or "{content}"
    if isinstance(function, Mapping):
        function = function.get("function", function)
    if function == "{content}":
        return "{content.name}", "{content.arguments}"
    if isinstance(function, Mapping):
        name, arguments = str(function.get("name")), str(function.get("arguments"))
        if _MEMBER.fullmatch(name) and _MEMBER.fullmatch(arguments):
            return name, arguments
    raise field.refuse("transform", "it must fill `name` and `arguments` from placeholders")


def _object_calls(
    field: _Section, openers: list[str], closers: list[str], name: str, arguments: str
) -> Json:
    field.section("content_args", {"allow_non_json"})  # Refuses any dialect of JSON.
    if field.data["content"] != "json" or any("{name}" in opener for opener in openers):
        raise field.refuse("transform", "beside a captured name, the arguments must be {content}")
    name_key, arguments_key = (_MEMBER.sub(r"\1", member) for member in (name, arguments))
    form: Json = {"object": f'{{"{name_key}": "{{name}}", "{arguments_key}": {{arguments}}}}'}
    if not field.data.get("transform_each"):
        return form | {"open": _spaced(openers, "\n", "\n"), "close": _spaced(closers, "\n")}
    return form | {
        "begin": [opener + "[\n" for opener in _spaced(openers, "\n", "\n")],
        "separator": ",\n",
        "end": "\n]\n" + "".join(closers[:1]).strip(),
        "close": [],
    }


def _with_section(openers: list[str], closers: list[str]) -> Json:
    """An optional start of the opener, and end of the closer, are a wrapper around all calls."""
    form: Json = {"open": openers, "close": [closer.rstrip() for closer in closers]}
    if len(openers) == len(closers) == 2:
        (wrapped, bare), (last, inner) = openers, form["close"]
        if wrapped.endswith(bare) and last.startswith(inner):
            return {
                "begin": [wrapped.removesuffix(bare), ""],
                "open": ["\n" + bare],
                "close": [inner],
                "end": last.removeprefix(inner),
            }
    return form | {"open": _spaced(openers, "\n")}


def _parameter(field: _Section) -> Json:
    options = field.section("content_args", {"tag_pattern", "value_parser", "merge_duplicates"})
    if options.data.get("merge_duplicates"):
        raise options.refuse("merge_duplicates", "a repeated key cannot be merged once it is sent")
    reader = options.section("value_parser", {"name", "args"})
    raw = reader.section("args").data.get("allow_non_json") or reader.data.get("name") != "json"
    if not raw or reader.section("args").data.get("string_delims"):
        raise options.refuse("value_parser", "strings between tags must be written without quotes")

    halves = [tag.partition("{value}") for tag in options.expand("tag_pattern")]
    openers = list(dict.fromkeys(opener for opener, _, _ in halves))
    closers = list(dict.fromkeys(closer for _, _, closer in halves if LOOKAHEAD not in closer))
    opened = all("{key}" in o and not o.lstrip().startswith("{key}") for o in openers)
    if not opened or len(closers) != 1 or not closers[0].strip():
        raise options.refuse("tag_pattern", "expected marker, `key`, marker, `value`, marker")
    return {
        "open": openers,
        "close": _spaced(closers, after="\n")[0],
        "close_optional": any(LOOKAHEAD in closer for _, _, closer in halves),
    }
