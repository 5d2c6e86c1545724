"""A request's tools, in the shape of Chat Completions."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokentape.parsers.json_types import parameter_types

Tools = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any] | None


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
