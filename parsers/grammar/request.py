"""What a request asks to have enforced, if anything."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import orjson

from tokentape.parsers.catalog import load_format
from tokentape.parsers.format import Format
from tokentape.parsers.grammar.lark import GrammarError, Lark
from tokentape.parsers.grammar.turn import Demands, Function, Turn
from tokentape.parsers.prompt import Opening, opening
from tokentape.parsers.tools import ToolChoice, Tools, functions


def build_grammar(
    format: str | Format,
    *,
    prompt: str = "",
    tools: Tools | None = None,
    tool_choice: ToolChoice = "auto",
    parallel_tool_calls: bool | None = True,
    response_format: Mapping[str, Any] | None = None,
    reasoning_budget: int | None = None,
    force_reasoning: bool = False,
    hold_shape: bool = True,
    special_tokens: Mapping[str, int],
) -> str | None:
    """A Lark grammar for one turn, or None if the request needs none.

    `special_tokens` holds the id of each token that llguidance treats as special, by spelling.
    """
    format = load_format(format)
    declared = functions(tools)
    callable_, must_call = _choose(format, declared, tool_choice)
    answer = _answer_schema(response_format)
    if force_reasoning and not format.has_reasoning:
        raise GrammarError(f"the format {format.name} has no reasoning to force")
    if reasoning_budget is not None and reasoning_budget < 0:
        raise GrammarError("the reasoning budget cannot be negative")
    budget = reasoning_budget if format.has_reasoning else None
    one_call = parallel_tool_calls is False
    if not (
        must_call
        or answer
        or force_reasoning
        or budget is not None
        or (hold_shape and format.always_constrain)
        or (declared and format.has_tools and (hold_shape or one_call or not callable_))
        or any(function.get("strict") for function in callable_)
    ):
        return None

    held = must_call or format.always_strict
    try:
        demands = Demands(
            tuple(
                Function(f["name"], orjson.dumps(f.get("parameters")), held, bool(f.get("strict")))
                for f in callable_
            ),
            bool(declared),
            must_call,
            one_call,
            answer and (orjson.dumps(answer[0]), answer[1]),
            budget,
            force_reasoning,
        )
    except orjson.JSONEncodeError as error:
        raise GrammarError(f"a schema cannot be enforced: {error}") from None
    markup = _markup(format)
    used = sorted(item for item in special_tokens.items() if item[0] in markup and item[0].strip())
    return _grammar(format, opening(format, prompt), demands, tuple(used))


@lru_cache(maxsize=64)
def _markup(format: Format) -> str:
    """Every string in the format, to pick its few special tokens out of a vocabulary's many."""
    return "\0".join(_strings(format.to_data()))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


@lru_cache(maxsize=128)
def _grammar(
    format: Format, start: Opening, demands: Demands, special_tokens: tuple[tuple[str, int], ...]
) -> str:
    lark = Lark(dict(special_tokens), loose_space=format.loose_space)
    return lark.finish(Turn(lark, format, start, demands).start())


def _choose(
    format: Format, declared: Mapping[str, Mapping[str, Any]], choice: ToolChoice
) -> tuple[list[Mapping[str, Any]], bool]:
    """The functions that may be called, and whether one must be."""
    mode, names = choice or "auto", list(declared)
    if isinstance(choice, Mapping):
        allowed = choice.get("allowed_tools") or {"mode": "required", "tools": [choice]}
        mode, names = allowed.get("mode", "auto"), list(functions(allowed.get("tools")))
    if mode not in ("none", "auto", "required"):
        raise GrammarError(f"tool_choice: {mode!r} is not none, auto, required or a function")
    if mode == "none":
        return [], False
    for name in names:
        if name not in declared:
            raise GrammarError(f"tool_choice names {name!r}, which is not among the tools")
    if mode == "required" and not names:
        raise GrammarError("tool_choice requires a call, but there is no tool to call")
    if names and not format.has_tools:
        raise GrammarError(f"the format {format.name} has no tool calls, so tools cannot be used")
    return [declared[name] for name in names], mode == "required"


def _answer_schema(response_format: Mapping[str, Any] | None) -> tuple[object, bool] | None:
    """The answer's schema, and whether all of it must be enforced."""
    kind = response_format.get("type") if response_format else "text"
    if response_format is None or kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}, True
    if kind != "json_schema":
        raise GrammarError(f"response_format: {kind!r} is not text, json_object or json_schema")
    settings = response_format.get("json_schema") or {}
    if not isinstance(schema := settings.get("schema", {}), dict):
        raise GrammarError("response_format: the schema must be an object")
    return schema, bool(settings.get("strict"))
