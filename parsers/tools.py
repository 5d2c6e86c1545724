"""A request's tools, in the shape of Chat Completions."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from tokentape.parsers.json_types import parameter_types

Tools = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any] | None

MAX_FAULTS = 16
MAX_FAULT_TEXT = 300


def functions(tools: Tools | None) -> dict[str, Mapping[str, Any]]:
    """Each function's definition, by name."""
    return {
        tool["function"]["name"]: tool["function"] for tool in tools or () if "function" in tool
    }


class ToolTypes:
    """The little that a parser needs of the tools: their names and their parameters' types."""

    __slots__ = ("_functions", "_types")

    def __init__(self, tools: Tools | None, types: dict[str, dict[str, int]] | None = None) -> None:
        self._functions = functions(tools)
        self._types = types or {}

    def __contains__(self, name: str) -> bool:
        return name in self._functions or name in self._types

    def of(self, name: str) -> dict[str, int]:
        if name not in self._types:
            if name not in self._functions:
                return {}
            self._types[name] = parameter_types(self._functions[name].get("parameters"))
        return self._types[name]

    def to_data(self, *, with_parameters: bool) -> dict[str, dict[str, int]]:
        names = self._functions or self._types
        return {name: self.of(name) if with_parameters else {} for name in names}


def _unique_keys(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Readers disagree on which of two equal keys counts, so a check of one proves nothing."""
    value: dict[str, Any] = {}
    for key, member in members:
        if key in value:
            raise ValueError(f"the key {key!r} is repeated")
        value[key] = member
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _faults(function: Mapping[str, Any] | None, name: str, arguments: str) -> Iterator[str]:
    # jsonschema takes a tenth of a second to import, and most processes never check a call.
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    if function is None:
        yield f"no tool is named {name!r}"
        return
    try:
        value = json.loads(
            arguments, object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite
        )
    except (ValueError, RecursionError) as error:
        yield f"the arguments are not valid JSON: {error}"
        return
    if not isinstance(value, dict):
        yield "the arguments are not a JSON object"
        return
    schema = function.get("parameters") or {}
    try:
        # With a registry of its own, the validator fetches no remote reference.
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        for fault in validator.iter_errors(value):
            if fault.instance is not None or not _nullable(fault.schema):
                yield f"{fault.json_path}: {fault.message}"
    except Exception as error:  # A bad schema can fail in any way at all.
        yield f"the tool's schema cannot be applied: {error}"


def _nullable(schema: object) -> bool:
    """OpenAPI's keyword, which JSON Schema lacks and tools use all the same."""
    return isinstance(schema, dict) and schema.get("nullable") is True


def schema_faults(tools: Tools | None, name: str, arguments: str) -> list[str]:
    """Why a whole call breaks its tool's schema. The list is empty if it does not."""
    faults = islice(_faults(functions(tools).get(name), name, arguments), MAX_FAULTS)
    return [_abridged(fault) for fault in faults]


def _abridged(fault: str) -> str:
    """A message quotes the value in its middle, and says what is wrong at its end."""
    half = MAX_FAULT_TEXT // 2
    short = fault if len(fault) <= MAX_FAULT_TEXT else f"{fault[:half]} ... {fault[-half:]}"
    return short.encode(errors="replace").decode()
