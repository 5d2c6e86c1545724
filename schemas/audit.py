"""Requests and replies of the audit's HTTP API. Times are milliseconds since the epoch."""

from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import BaseModel, ConfigDict, Field, field_validator

from tokentape.schemas.base import Json

CallOutcome = Literal[
    "unanswered",
    "returned",
    "failed",
    "approval_requested",
    "approved",
    "denied",
    "dispatched",
    "unknown",
    "truncated",
    "malformed",
]

LATEST_TIME = (1 << 43) - 1
"""In the year 2248. The index keeps times in 43 bits."""

_Time = Annotated[int, Field(ge=0, le=LATEST_TIME)]


class Period(BaseModel):
    # A misspelt filter that was ignored would give a wrong answer.
    model_config = ConfigDict(frozen=True, extra="forbid")

    since: _Time | None = None
    until: _Time | None = None
    """Not included."""


class PageQuery(Period):
    limit: int = Field(50, ge=1, le=1000)
    after: int | None = Field(None, ge=0, lt=1 << 63)
    """The `next` of the page before."""


class CallQuery(PageQuery):
    """A call must pass every filter that is set."""

    tool: str | None = None
    arg: list[str] = Field([], max_length=16)
    """Each is `key=value`. A nested key is written `order.id`."""
    response: str | None = None
    batch: str | None = None
    conversation: str | None = None
    outcome: CallOutcome | None = None
    anomaly: str | None = None
    """The name of one, or `any`."""

    @field_validator("arg")
    @classmethod
    def _are_pairs(cls, pairs: list[str]) -> list[str]:
        for pair in pairs:
            if "=" not in pair:
                raise ValueError(f"{pair!r} is not key=value")
        return pairs


class Approval(TypedDict):
    state: Literal["approval_requested", "approved", "denied"]
    by: str | None
    reason: str | None


class Result(TypedDict):
    state: Literal["returned", "failed"]
    text: str | None
    by: str | None
    """The runner or person behind a hosted call's result."""
    response_id: str
    """The response that holds it: a later one, where a client ran the tool."""


class Anomaly(TypedDict):
    name: str
    detail: str | None


class CallRow(TypedDict):
    response_id: str
    call_id: str
    at: int
    """When its turn was accepted."""
    model: str
    batch: str | None
    conversation: str | None
    turn: int
    choice: int
    name: str
    arguments: str
    tokens: tuple[int, int] | None
    outcome: CallOutcome
    anomalies: list[Anomaly]
    approval: Approval | None
    result: Result | None


class ResponseRow(TypedDict):
    id: str
    at: int
    model: str
    api: str
    status: str
    """`in_progress` for a tool loop that has not ended."""
    calls: int
    tokens: int
    preview: str
    """The start of the last user message."""


class ToldCall(TypedDict):
    id: NotRequired[str]
    name: str
    arguments: str
    status: Literal["complete", "truncated", "malformed"]
    tokens: NotRequired[tuple[int, int]]
    marks: NotRequired[list[str]]


class Told(TypedDict):
    """One choice of one turn as a message."""

    reasoning: str
    content: str
    calls: list[ToldCall]
    finish_reason: str | None


class Difference(TypedDict):
    field: str
    told: str | None
    replayed: str | None


class Trace(TypedDict):
    """One choice through today's parser."""

    became: list[str]
    """For each token: `reasoning`, `content`, `call`, `broken_call` or `markup`."""
    events: list[tuple[int, str, int, str]]
    """The position of the token that released it, then the parser's kind, index and text."""
    differences: list[Difference]


class ChoiceView(TypedDict):
    ids: list[int]
    texts: list[str]
    stop: str | None
    """Why the engine stopped: `stop`, `length`, or None if the response was closed first."""
    told: Told
    trace: NotRequired[Trace]


class TurnView(TypedDict):
    turn: int
    at: int
    messages: list[Json]
    tools: list[Json]
    tool_choice: str | Json
    prompting: Json | None
    """The `Prompting`, less the prompt's ids. None if the turn was refused."""
    prompt_tokens: int
    takeovers: list[int]
    choices: list[ChoiceView]


class ResponseView(TypedDict):
    id: str
    at: int
    model: str
    api: str
    batch: str | None
    conversation: str | None
    ending: Json | None
    """None while a tool loop goes on."""
    turns: list[TurnView]
    calls: list[CallRow]
