"""A whole message, put together from a parser's events."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokentape.parsers.format import Format
from tokentape.parsers.parser import Parser
from tokentape.parsers.tools import Tools
from tokentape.parsers.validation import schema_faults, unchecked_patterns


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str
    status: str
    tokens: tuple[int, int]
    marks: tuple[str, ...]
    faults: tuple[str, ...]  # Why it is marked `breaks_schema`, if it is.
    unchecked: tuple[str, ...]  # The patterns that the schema check had to pass over.


@dataclass(frozen=True, slots=True)
class Message:
    reasoning: str
    content: str
    calls: tuple[Call, ...]
    finish_reason: str
    stopped_by: str | None
    reasoning_tokens: int


def parse_message(
    format: str | Format,
    pieces: Iterable[str],
    *,
    stop_reason: str = "stop",
    tools: Tools | None = None,
    **parser_options: Any,
) -> Message:
    """Parse a finished output, given as the text of each token, and check its calls."""
    parser = Parser(format, tools=tools, **parser_options)
    events = [event for piece in pieces for event in parser.feed(piece)]
    texts: dict[tuple[str, int], list[str]] = {}
    for kind, index, text in events + parser.finish(stop_reason):
        texts.setdefault((kind, index), []).append(text)

    def joined(kind: str, index: int = 0) -> str:
        return "".join(texts.get((kind, index), ()))

    def call(index: int) -> Call:
        name, arguments, status = (
            joined(k, index) for k in ("call_start", "call_args", "call_end")
        )
        call_id, tokens, marks = parser.call(index)
        checked = status == "complete" and "undeclared" not in marks
        faults = tuple(schema_faults(tools, name, arguments) if checked else ())
        marks += ("breaks_schema",) if faults else ()
        unchecked = tuple(unchecked_patterns(tools, name) if checked else ())
        return Call(call_id, name, arguments, status, tokens, marks, faults, unchecked)

    return Message(
        joined("reasoning"),
        joined("content"),
        tuple(call(index) for kind, index in texts if kind == "call_start"),
        parser.finish_reason or stop_reason,
        parser.stopped_by,
        parser.reasoning_tokens,
    )
