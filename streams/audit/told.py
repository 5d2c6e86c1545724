"""What clients were told: a turn's deltas, gathered into one message per choice."""

from collections import defaultdict
from collections.abc import Iterable

from tokentape.schemas.audit import Told, ToldCall
from tokentape.schemas.deltas import Delta


def told(deltas: Iterable[Delta], choices: int) -> list[Told]:
    messages = [
        Told(reasoning="", content="", calls=[], finish_reason=None) for _ in range(choices)
    ]
    texts: defaultdict[tuple[str, int, int], list[str]] = defaultdict(list)
    calls: dict[tuple[int, int], ToldCall] = {}
    for kind, choice, index, value in deltas:
        if kind in ("content", "reasoning"):
            texts[kind, choice, 0].append(value)
        elif kind == "call_args":
            texts[kind, choice, index].append(value)
        elif kind == "call_start":
            # A call is left open only when its response's state was lost.
            calls[choice, index] = {**value, "arguments": "", "status": "truncated"}  # type: ignore[typeddict-item]
            messages[choice]["calls"].append(calls[choice, index])
        elif kind == "call_end":
            calls[choice, index].update(value)
        elif kind == "stopped":
            messages[choice]["finish_reason"] = value["reason"]
    for choice, message in enumerate(messages):
        message["reasoning"] = "".join(texts["reasoning", choice, 0])
        message["content"] = "".join(texts["content", choice, 0])
    for (choice, index), call in calls.items():
        call["arguments"] = "".join(texts["call_args", choice, index])
    return messages
