"""The `requests` topic: what edges and the job runner ask of a worker."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from tokentape.schemas.base import Failure, Json, Value
from tokentape.schemas.chat import Chat

Api = Literal["chat", "responses", "messages"]


class BatchLine(Value):
    custom_id: str
    number: int
    """In the input file, from 1."""
    position: int
    """In the order in which its partition runs the batch, from 0."""


class LoopRules(Value):
    """What a tool loop may do. Fixed when it is accepted."""

    needs_approval: list[str] = []
    repeatable: list[str] = []
    """Tools that are read-only or idempotent."""
    max_turns: int
    max_seconds: int
    max_calls: int | None = None


class Submit(Value):
    """Generate one turn. Turn 0 starts a response; a later one continues a paused tool loop."""

    type: Literal["submit"] = "submit"
    id: str
    turn: int = 0
    at: int
    """When it was accepted, in milliseconds since the epoch, as are all times on the log."""
    tenant: str
    model: str
    api: Api
    chat: Chat
    salt: str
    """Random, for the audit's hash: a fold cannot make one."""
    conversation: str | None = None
    batch: str | None = None
    line: BatchLine | None = None
    background: bool = False
    """Background work is never cancelled for lack of subscribers."""
    store: bool = True
    """Whether the client may retrieve the response once it has ended."""
    archive: bool = True
    """Whether it gets a record. True if `store` is, and for a tool loop."""
    count_only: bool = False
    """Render and count the prompt, and generate nothing."""
    hosted: dict[str, str] = {}
    """Tools that the service has run, by name, with their runner's label. Makes it a tool loop."""
    rules: LoopRules | None = None
    """Set together with `hosted`."""
    absent_before: int | None = None
    """Set where the same turn may be sent twice. The sender vouches that no submit of it stands
    before this offset of `requests`; the worker looks at the rest, and the first one wins."""
    echo: Json = {}
    """What only the API's own rendering needs, such as metadata."""

    @property
    def key(self) -> bytes:
        return f"{self.id}/{self.turn}".encode()


class Outcome(Value):
    status: Literal["completed", "incomplete", "cancelled", "failed"]
    reason: str | None = None
    """Why it is incomplete or cancelled, such as `max_output_tokens` or `abandoned`."""
    error: Failure | None = None


class Close(Value):
    """End a response now: a cancel, a failure or the end of a tool loop. Repeats do nothing."""

    type: Literal["close"] = "close"
    id: str
    outcome: Outcome


class Note(Value):
    """A step in the life of a hosted call, made while its response is paused."""

    type: Literal["note"] = "note"
    id: str
    number: int
    """Counts a response's notes from 0. Only the next number is taken, so repeats do nothing."""
    call_id: str
    state: Literal[
        "approval_requested", "approved", "denied", "dispatched", "returned", "failed", "unknown"
    ]
    text: str | None = None
    """The tool's result or error, or the reason for a denial."""
    by: str | None = None
    """The runner, or whoever decided."""


class Watch(Value):
    """These foreground responses have a subscriber. A lease, since a dead edge says no goodbye."""

    type: Literal["watch"] = "watch"
    ids: list[str]


WATCH_SECONDS = 5.0
"""How often an edge renews its leases."""

Request = Submit | Close | Note | Watch
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="type")])
