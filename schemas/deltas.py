"""The `deltas` topic: numbered events, neutral between the three APIs.

A delta is `(kind, choice, index, value)`, where `index` numbers a turn's calls from 0:

    kind        value
    opened      Opening            a turn begins; turn 0 is a response's first delta
    logprobs    list of entries    of the tokens behind the deltas that follow
    reasoning   text
    content     text
    call_start  CallStart
    call_args   a piece of JSON
    call_end    CallEnd            always follows its call_start, whatever cuts the call
    stopped     Stop               a choice is over
    paused      Pause              a tool loop waits for its tools
    note        a `Note`           only while paused
    ended       Ending             a response's last delta

Only when a response's state is lost does `ended` come, as `failed`, with calls still open.
"""

from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from tokentape.schemas.base import Json
from tokentape.schemas.tokens import Checkpoint

Delta = tuple[str, int, int, Any]
"""A list once it has been through JSON."""


class Usage(TypedDict):
    """Summed over choices and turns. A turn's prompt counts once."""

    input: int
    cached: int
    output: int
    reasoning: int


class Opening(TypedDict):
    at: int
    request: Json
    """The `Submit`."""
    prompt_tokens: int
    refused: bool
    """If so, the `ended` that says why comes next, in the same group."""


class CallStart(TypedDict):
    id: str
    name: str


class CallEnd(TypedDict):
    status: Literal["complete", "truncated", "malformed"]
    tokens: tuple[int, int]
    marks: list[str]


class Stop(TypedDict):
    reason: Literal["stop", "tool_calls", "length"]
    """A cancelled or failed choice says `length`: it was cut."""
    stop_string: str | None


class Pause(TypedDict):
    at: int
    usage: Usage


class Ending(TypedDict):
    at: int
    status: Literal["completed", "incomplete", "cancelled", "failed"]
    reason: NotRequired[str]
    error: NotRequired[Json]
    """A `Failure`."""
    usage: Usage
    while_paused: bool


Group = tuple[str, int | None, list[Delta]]
"""Response id, the number of the first delta, and the deltas.

The number is None for a lone `ended` from a processor that cannot know it: it follows whatever
was published, and is to be ignored if the response has ended already.
"""


class Mark(NamedTuple):
    """How far the archiver is. What `deltas` holds before this is also in `records`."""

    deltas: int = 0
    tape: Checkpoint = Checkpoint()
    records: int = 0
    """Those records stand before this offset."""

    @classmethod
    def of(cls, data: Any) -> "Mark":
        deltas, tape, records = data
        return cls(deltas, Checkpoint(*tape), records)


class DeltaFrame(TypedDict):
    """The deltas of one tape frame. It may be published again, so read with `DeltaReader`."""

    start: int
    end: int
    """It covers the tape offsets from `start` up to, not including, `end`."""
    at: int
    """The tape frame's time. Ticks come through, so a recent one shows a live pipeline."""
    requests: int
    """Every request before this offset is reflected by this frame or an earlier one."""
    mark: Mark
    groups: list[Group]
