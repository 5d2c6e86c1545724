"""A recorded turn as a case for the parser's conformance suite."""

import json

from tokentape.parsers import format_names, load_format
from tokentape.schemas.base import Json
from tokentape.schemas.records import Record
from tokentape.streams.audit.replay import Take, takes


def cases(record: Record) -> list[Json]:
    """One case for each choice. Each expects what clients were told, right or wrong."""
    stop_strings = {
        choice: value["stop_string"]
        for kind, choice, _, value in record["deltas"]
        if kind == "stopped"
    }
    return [_case(take, stop_strings.get(take.choice)) for take in takes(record)]


def _case(take: Take, stop_string: str | None) -> Json:
    request, told = take.request, take.told
    chunks, stop = take.generation["texts"], take.generation["reason"] or "length"
    if stop_string:  # A case has no stop strings, so it ends where this one began.
        chunks, stop = _before(stop_string, take), "stop"
    return {
        "id": f"{request.id}/{request.turn}/{take.choice}",
        "kind": "recorded",
        "format": _name_or_data(take.prompting.format),
        "prompt": take.prompting.prompt,
        "tools": request.chat.tools,
        "tool_choice": request.chat.tool_choice,
        "response_format": request.chat.response_format,
        "output": "".join(chunks),
        "chunks": chunks,
        "stop": stop,
        "exact": not stop_string,
        "expect": {
            "reasoning": told["reasoning"],
            "content": told["content"],
            "tool_calls": [
                {"name": call["name"], "arguments": json.loads(call["arguments"])}
                for call in told["calls"]
                if call["status"] == "complete"
            ],
            "finish_reason": told["finish_reason"],
        },
    }


def _before(stop_string: str, take: Take) -> list[str]:
    """The tokens up to the stop string that ended the turn. The engine may have run on past it."""
    parser, chunks = take.parser(), []
    for text in take.generation["texts"]:
        chunks.append(text)
        parser.feed(text)
        if parser.stopped_by:
            break
    excess = len(stop_string + "".join(chunks).rpartition(stop_string)[2])
    while excess > 0 and chunks:
        last = chunks.pop()
        if kept := last[:-excess]:
            chunks.append(kept)
        excess -= len(last)
    return chunks


def _name_or_data(format: Json) -> str | Json:
    """A built-in format goes by name, so that a fix to it reaches the case."""
    name = format["name"]
    is_built_in = name in format_names() and load_format(name).to_data() == format
    return str(name) if is_built_in else format
