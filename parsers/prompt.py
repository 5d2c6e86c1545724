"""Where a prompt leaves the model: before its reasoning, inside it, or past it."""

from functools import lru_cache
from typing import Literal, NamedTuple

from tokentape.parsers.format import Format
from tokentape.parsers.templates import trailing

_SHORT_TAIL = 96


class Opening(NamedTuple):
    place: Literal["start", "reasoning", "after_reasoning", "content", "answer"]
    region: int = 0  # Which of the format's reasoning regions is open.
    framing: str = ""  # What the prompt left unwritten of its last marker's white space.


def opening(format: Format, prompt: str) -> Opening:
    """Only the assistant's own turn counts: a marker inside a user's message opens nothing."""
    if not format.reasoning and not format.content:
        return Opening("start")
    start = -1
    for header in map(str.rstrip, format.turn_start):
        if (found := prompt.rfind(header, max(start - len(header), 0))) >= 0:
            start = max(start, found + len(header))
    if start < 0:
        return _short_opening(format, prompt[-_SHORT_TAIL:], False)
    read = _short_opening if len(prompt) - start <= _SHORT_TAIL else _opening
    return read(format, prompt[start:], True)


def _unwritten(template: str, tail: str) -> str:
    return trailing(template).removeprefix(trailing(tail))


def _opening(format: Format, tail: str, whole_turn: bool) -> Opening:
    last = tail.rstrip()
    for index, region in enumerate(format.reasoning):
        for opener in region.open:
            if last.endswith(opener.strip()):
                return Opening("reasoning", index, _unwritten(opener, tail))
        for closer in region.close:
            if last.endswith(closer.strip()):
                return Opening("after_reasoning", 0, _unwritten(closer, tail))

    # What is left is a turn that the client began for the model to continue, or none.
    is_over = any(end in tail for end in format.turn_end)  # The new turn has no header we know.
    turn = tail.strip() if whole_turn and not is_over else ""
    for index, region in enumerate(format.reasoning):
        opened = any(turn.startswith(opener.strip()) for opener in region.open)
        if opened and not any(closer.strip() in turn for closer in region.close):
            return Opening("reasoning", index)
    if format.content and format.content.close:
        openers = [opener.strip() for opener in format.content.open]
        if any(opener in turn or last.endswith(opener) for opener in openers):
            return Opening("answer")
    return Opening("content" if turn else "start")


_short_opening = lru_cache(maxsize=1024)(_opening)
