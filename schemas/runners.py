"""What a tool runner and an edge say to each other, one JSON object per websocket message."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from tokentape.schemas.base import Json, Value

RUNNER_PATH = "/v1/tool_runners/connect"
HEARTBEAT_SECONDS = 2.0
MAX_RESULT_BYTES = 256 << 10
MAX_TOOLS = 1024
MAX_TOOL_NAME = 128
NAME_PATTERN = r"^[A-Za-z0-9_-]{1,64}$"

Outcome = Literal["returned", "failed", "lost"]
"""A lost call got no answer from the MCP server, so it may or may not have taken effect."""

RunnerState = Literal["ready", "draining", "left"]
"""One that left has had a result acknowledged for each call it started, and starts no more."""


class Tool(Value):
    name: str = Field(min_length=1, max_length=MAX_TOOL_NAME)
    description: str | None = None
    parameters: Json
    read_only: bool = False
    idempotent: bool = False


class Hello(Value):
    """The runner's first message, sent again whenever its tools change."""

    type: Literal["hello"] = "hello"
    runner: str = Field(pattern=NAME_PATTERN)
    """New with each process, since a process is what remembers the calls it ran."""
    label: str = Field(pattern=NAME_PATTERN)
    tools: list[Tool] = Field(max_length=MAX_TOOLS)
    capacity: int = Field(ge=1, le=4096)


class Heartbeat(Value):
    type: Literal["heartbeat"] = "heartbeat"
    state: RunnerState


class Report(Value):
    type: Literal["report"] = "report"
    call: str
    attempt: int = Field(ge=1)
    outcome: Outcome
    text: str = Field(max_length=MAX_RESULT_BYTES)


class Welcome(Value):
    """The runner's tools are on the log, so requests can name its label."""

    type: Literal["welcome"] = "welcome"


class Dispatch(Value):
    """May come any number of times. `attempt` goes up only when the call is meant to run again."""

    type: Literal["dispatch"] = "dispatch"
    call: str
    attempt: int
    tool: str
    arguments: str


class Receipt(Value):
    """The report is on the log."""

    type: Literal["receipt"] = "receipt"
    call: str
    attempt: int


FROM_RUNNER: TypeAdapter[Hello | Heartbeat | Report] = TypeAdapter(
    Annotated[Hello | Heartbeat | Report, Field(discriminator="type")]
)
FROM_EDGE: TypeAdapter[Welcome | Dispatch | Receipt] = TypeAdapter(
    Annotated[Welcome | Dispatch | Receipt, Field(discriminator="type")]
)
