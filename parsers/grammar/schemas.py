"""JSON schemas, prepared for llguidance or taken apart for the syntaxes that are not JSON."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import orjson
from llguidance import LLMatcher

from tokentape.parsers.grammar.lark import GrammarError
from tokentape.parsers.json_types import (
    BY_NAME,
    INTEGER,
    Schema,
    allowed_types,
    branches,
    resolve,
    value_type,
)

MAX_DEPTH = 64
MAX_ALTERNATIVES = 1024

_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions", "$schema"}
_ONLY_IN_JSON = {
    *("not", "if", "contains", "prefixItems", "uniqueItems", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
}


def _subschemas(root: Schema) -> Iterator[dict[str, Any]]:
    pending = [root]
    while pending:
        if isinstance(schema := pending.pop(), dict):
            yield schema
            pending += branches(schema, "allOf", "anyOf", "oneOf", "prefixItems")
            pending += [schema.get("items"), schema.get("additionalProperties")]
            for keyword in ("properties", "$defs", "definitions"):
                if isinstance(members := schema.get(keyword), dict):
                    pending += members.values()


def closed(schema: Schema) -> Schema:
    """A copy whose objects take only the keys they declare, unless they say otherwise.

    JSON Schema allows any further key by default, and a model that may invent keys may never stop.
    """
    copy = orjson.loads(orjson.dumps(schema))
    parts = list(_subschemas(copy))
    for part in parts:  # An object that is put together from parts has keys that no one part lists.
        combined = len(branches(part, "allOf")) > 1
        if combined or ("properties" in part and any(key in part for key in _COMBINERS)):
            return copy
    for part in parts:
        properties = part.get("properties")
        listed = isinstance(properties, dict) and bool(properties or part is copy)
        required = branches(part, "required")
        if listed and all(str(key) in part["properties"] for key in required):
            part.setdefault("additionalProperties", False)
    return copy


def json_rule(schema: Schema, root: Schema, *, strict: bool, compact: bool = False) -> str:
    """The body of a rule for JSON with fixed white space, which leaves the most tokens forced."""
    gap = " ?" if compact else " "
    options = {
        "whitespace_flexible": False,
        "item_separator": "," + gap,
        "key_separator": ":" + gap,
        "lenient": not strict,
    }
    text = orjson.dumps({**schema, "x-guidance": options})
    if schema is not root and b'"$ref":"#' in text:
        text = orjson.dumps({**schema, "$defs": {"root": root}, "x-guidance": options})
        text = text.replace(b'"$ref":"#', b'"$ref":"#/$defs/root')
    body = f"%json {text.decode()}"
    check(f"start: {body}")
    return body


def check(grammar: str) -> None:
    if fault := _fault(grammar):
        raise GrammarError(fault)


@lru_cache(maxsize=512)
def _fault(grammar: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0].partition("\n")[0] if failed else ""


def _merged(first: dict[str, Any], second: Schema) -> dict[str, Any]:
    """Both schemas at once."""
    if second is False or second is None:
        raise GrammarError("a part of the schema is false, or is a $ref that leads nowhere")
    result = dict(first)
    for keyword, value in second.items() if isinstance(second, dict) else ():
        if keyword not in result or keyword in _NOTES or result[keyword] == value:
            result[keyword] = value
        elif keyword == "required":
            result[keyword] = branches(first, keyword) + branches(second, keyword)
        elif keyword == "properties" and isinstance(value, dict):
            ours = first[keyword]
            both = {k: {"allOf": [ours[k], v]} if k in ours else v for k, v in value.items()}
            result[keyword] = ours | both
        elif keyword in _COMBINERS:
            result["allOf"] = [*branches(result, "allOf"), {keyword: value}]
        else:
            raise GrammarError(f"two values of {keyword} cannot be combined in this format")
    return result


def alternatives(schema: Schema, root: Schema, *, strict: bool) -> list[dict[str, Any]]:
    """The schema as a choice among schemas that each have a `const` or a single `type`."""
    found: list[dict[str, Any]] = []
    pending = [(schema, 0)]
    while pending:
        part, depth = pending.pop()
        if depth > MAX_DEPTH or len(found) + len(pending) > MAX_ALTERNATIVES:
            raise GrammarError("the schema refers to itself without end, or has too many branches")
        if part is False:
            continue
        part = part if isinstance(part, dict) else {}
        keyword = next((keyword for keyword in _COMBINERS if keyword in part), None)
        if keyword is None:
            found += _by_type(part, strict)
            continue
        rest = {key: value for key, value in part.items() if key != keyword}
        if keyword in ("anyOf", "oneOf"):
            pending += [(_merged(rest, b), depth + 1) for b in reversed(branches(part, keyword))]
            continue
        for other in [resolve(part[keyword], root)] if keyword == "$ref" else part[keyword]:
            rest = _merged(rest, other)
        pending.append((rest, depth + 1))
    return found


def _by_type(schema: dict[str, Any], strict: bool) -> list[dict[str, Any]]:
    if strict and (refused := sorted(key for key in _ONLY_IN_JSON if schema.get(key))):
        raise GrammarError(f"{refused[0]} cannot be enforced in this format")
    types = allowed_types(schema, None)
    if "const" in schema or "enum" in schema:
        values = [schema["const"]] if "const" in schema else branches(schema, "enum")
        return [{"const": value} for value in values if value_type(value) & types]
    names = [name for name, mask in BY_NAME.items() if mask & types == mask]
    if "number" in names and types & INTEGER:
        names.remove("integer")
    return [schema | {"type": name} for name in names]
