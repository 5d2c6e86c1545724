"""A request's tools, in the shape of Chat Completions."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import orjson

from tokentape.parsers.json_types import parameter_types
from tokentape.parsers.packing import pack, unpack

Tools = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any] | None


def functions(tools: Tools | None) -> dict[str, Mapping[str, Any]]:
    """Each function's definition, by name."""
    return {
        tool["function"]["name"]: tool["function"] for tool in tools or () if "function" in tool
    }


def wants_json(response_format: Mapping[str, Any] | None) -> bool:
    return response_format is not None and response_format.get("type", "text") != "text"


class ToolTypes:
    """The little that a parser needs of the tools: their names and their parameters' types."""

    __slots__ = ("_functions", "_packed", "_types")

    def __init__(self, tools: Tools | None) -> None:
        self._functions = functions(tools)
        self._types: dict[str, dict[str, int]] = {}
        self._packed = ""

    def __contains__(self, name: str) -> bool:
        return name in self._functions or name in self._types

    def of(self, name: str) -> dict[str, int]:
        if name not in self._types:
            if name not in self._functions:
                return {}
            self._types[name] = parameter_types(self._functions[name].get("parameters"))
        return self._types[name]

    def pack(self, *, with_parameters: bool) -> str:
        if not self._packed:
            types = {name: self.of(name) if with_parameters else {} for name in self._functions}
            self._packed = pack(orjson.dumps(types))
        return self._packed

    @classmethod
    def unpack(cls, packed: str) -> Self:
        self = cls(None)
        self._types, self._packed = orjson.loads(unpack(packed)), packed
        return self
