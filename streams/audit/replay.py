"""Parses recorded tokens again. It needs no model, runs no tool and changes nothing."""

from collections.abc import Iterator
from typing import NamedTuple

from tokentape.parsers import Event, Parser
from tokentape.schemas.audit import Difference, Told, ToldCall
from tokentape.schemas.base import Json
from tokentape.schemas.chat import Prompting
from tokentape.schemas.records import Generation, Record
from tokentape.schemas.requests import Submit
from tokentape.streams.audit.pieces import request_of
from tokentape.streams.audit.told import told
from tokentape.streams.turns import turn_parser


class Take(NamedTuple):
    """One choice of one turn: what a parser needs, and what the parser of the day said."""

    request: Submit
    prompting: Prompting
    choice: int
    generation: Generation
    told: Told

    def parser(self) -> Parser:
        return turn_parser(self.request, self.prompting, self.choice)

    def finish(self, parser: Parser) -> list[Event]:
        return parser.finish(self.generation["reason"] or "length")


def takes(record: Record, format: Json | None = None) -> list[Take]:
    """`format` stands in for the one that the turn was parsed with."""
    request, pinned = request_of(record), record["prompting"]
    if request is None or pinned is None:
        return []
    submit = Submit.model_validate(request)
    prompting = Prompting.model_validate(
        {**pinned, "prompt_ids": [], "format": format or pinned["format"]}
    )
    messages = told(record["deltas"], len(record["generations"]))
    return [
        Take(submit, prompting, choice, generation, messages[choice])
        for choice, generation in enumerate(record["generations"])
    ]


def replay(take: Take) -> list[Difference]:
    parser, events = take.parser(), []
    for text in take.generation["texts"]:
        events += parser.feed(text)
    events += take.finish(parser)
    return differences(take.told, gathered(events, parser.finish_reason))


def gathered(events: list[Event], finish_reason: str | None) -> Told:
    def text_of(wanted: str) -> str:
        return "".join([text for kind, _, text in events if kind == wanted])

    parts: dict[int, list[str]] = {}
    for kind, index, text in events:
        if kind in ("call_start", "call_args", "call_end"):
            parts.setdefault(index, []).append(text)
    calls = [
        ToldCall(name=name, arguments="".join(arguments), status=status)  # type: ignore[typeddict-item]
        for name, *arguments, status in parts.values()
    ]
    return Told(
        reasoning=text_of("reasoning"),
        content=text_of("content"),
        calls=calls,
        finish_reason=finish_reason,
    )


def differences(then: Told, now: Told) -> list[Difference]:
    old, new = dict(_fields(then)), dict(_fields(now))
    return [
        Difference(field=field, told=old.get(field), replayed=new.get(field))
        for field in old | new
        if old.get(field) != new.get(field)
    ]


def _fields(message: Told) -> Iterator[tuple[str, str | None]]:
    yield "reasoning", message["reasoning"]
    yield "content", message["content"]
    for index, call in enumerate(message["calls"]):
        yield f"calls[{index}].name", call["name"]
        yield f"calls[{index}].arguments", call["arguments"]
        yield f"calls[{index}].status", call["status"]
    yield "finish_reason", message["finish_reason"]
