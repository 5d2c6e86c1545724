"""The body of `POST /v1/responses`, and the queries of the routes below it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokentape.schemas.api.common import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Effort,
    Function,
    Generation,
    Metadata,
    Name,
    Parts,
    Sent,
    StopStrings,
    TokenCount,
    TopLogprobs,
)
from tokentape.schemas.base import Json


class MessageItem(Sent):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningItem(Sent):
    type: Literal["reasoning"]
    content: Parts = []
    summary: Parts = []


class CallItem(Sent):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Sent):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts


class McpCallItem(Sent):
    type: Literal["mcp_call"]
    id: str
    name: str
    arguments: str
    output: str | None = None
    error: str | Json | None = None


class McpAsideItem(Sent):
    """Comes back with a tool loop's output, and tells the model nothing."""

    type: Literal["mcp_list_tools", "mcp_approval_request"]


def _typed(item: Any) -> Any:
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem | McpCallItem | McpAsideItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class FunctionTool(Function):
    type: Literal["function"]


class McpTool(Sent):
    """Only these fields are kept, so credentials meant for another server stay off the log."""

    type: Literal["mcp"]
    server_label: Name
    allowed_tools: list[str] | Json | None = None
    require_approval: str | Json | None = None


class Text(Sent):
    format: Json = {"type": "text"}


class Reasoning(Sent):
    effort: Effort | None = None


class ResponsesRequest(Generation):
    input: Annotated[
        list[InputItem], Field(max_length=MAX_MESSAGES), BeforeValidator(_as_items)
    ] = []
    instructions: str | None = None
    previous_response_id: Name | None = None
    background: bool = False
    tools: list[Annotated[FunctionTool | McpTool, Field(discriminator="type")]] = Field(
        [], max_length=MAX_TOOLS
    )
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: TokenCount | None = None
    stop: StopStrings = []
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    metadata: Metadata = {}
    prompt: Json | None = None


class RetrieveQuery(Sent):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1)
    snapshot: bool = False
    caught_up: bool = False


class ItemsQuery(Sent):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
