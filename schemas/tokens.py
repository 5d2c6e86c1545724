"""The `tokens` topic, or tape: what workers generated. Everything else is derived from it.

A value is a `Claim` or a `Frame`. Frames and runs are on the path of every token, so they are
plain dicts and lists; the rarer entries are validated.
"""

from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from pydantic import Field, TypeAdapter

from tokentape.schemas.base import Failure, Json, Value
from tokentape.schemas.chat import Prompting
from tokentape.schemas.requests import Close, Note, Submit


class Opened(Value):
    """A worker took up a turn. With no prompting, it was refused or only counted."""

    type: Literal["opened"] = "opened"
    request: Submit
    prompt_tokens: int = 0
    prompting: Prompting | None = None
    refusal: Failure | None = None


Run = tuple[str, int, int, int, list[int], list[str], list[Json] | None]
"""Response id, turn, choice, position of the first token, ids, their texts, their logprobs."""


class Stopped(Value):
    """One choice of a turn has no more tokens."""

    type: Literal["stopped"] = "stopped"
    id: str
    turn: int
    choice: int
    tokens: int
    """How many it has, so that a lost run at the end is noticed."""
    reason: Literal["stop", "length"]
    stop_token: int | None = None
    cached_tokens: int = 0


class Resumed(Value):
    """A worker is about to touch a response that another left. If it dies, this is the trace."""

    type: Literal["resumed"] = "resumed"
    id: str
    opened: bool = True
    """False for a request that was still waiting."""


Event = Opened | Stopped | Resumed | Close | Note
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])


class Checkpoint(NamedTuple):
    """A place from which the tape can be read with nothing before it."""

    offset: int = 0
    claim: int = -1
    """The claim that stands there."""
    requests: int = 0
    """The next offset of `requests` that the tape does not reflect there."""


class Claim(TypedDict):
    """A worker takes over the partition. Frames of earlier claims that follow it are void."""

    type: Literal["claim"]
    at: int
    worker: str


class Frame(TypedDict):
    """What one step added to a partition. One with no entries is a tick."""

    type: Literal["frame"]
    at: int
    claim: int
    """The offset of its writer's claim."""
    requests: int
    """The tape reflects every request before this offset, and none from it on."""
    since: Checkpoint
    """No response that is still open was opened before this. A takeover reads from here."""
    entries: list[Any]
    """Runs as arrays and events as objects, in order."""


TICK_SECONDS = 1.0
