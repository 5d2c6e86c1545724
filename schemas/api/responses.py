"""The body of `POST /v1/responses`, and the queries of the routes below it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from tokentape.schemas.api.common import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Cursor,
    Effort,
    Function,
    Generation,
    Many,
    Metadata,
    Name,
    Parts,
    Sent,
    StopStrings,
    TokenCount,
    ToolName,
    TopLogprobs,
)
from tokentape.schemas.base import Json
from tokentape.schemas.runners import MAX_RESULT_BYTES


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
    namespace: str | None = None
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

    type: Literal["mcp_list_tools", "mcp_approval_request", "mcp_approval_response"]


class McpAnswerItem(Sent):
    """An `mcp_approval_response` that has yet to take effect."""

    approval_request_id: str
    approve: StrictBool
    reason: str | None = Field(None, max_length=MAX_RESULT_BYTES)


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


class Namespace(Sent):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: Many[FunctionTool] = Field(max_length=MAX_TOOLS)


class OfflineSearch(Sent):
    """Codex always offers a search of cached pages. There are none, so the model is not told."""

    type: Literal["web_search"]
    external_web_access: bool = True

    @model_validator(mode="after")
    def _only_offline(self) -> "OfflineSearch":
        if self.external_web_access:
            raise ValueError('this service cannot search. In Codex, set web_search = "disabled"')
        return self


class McpTool(Sent):
    """Only these fields are kept, so credentials meant for another server stay off the log."""

    type: Literal["mcp"]
    server_label: Name
    allowed_tools: Many[str] | Json | None = None
    require_approval: str | Json | None = None


Tool = Annotated[FunctionTool | Namespace | McpTool | OfflineSearch, Field(discriminator="type")]


class Text(Sent):
    format: Json = {"type": "text"}


class Reasoning(Sent):
    effort: Effort | None = None


class ResponsesRequest(Generation):
    REFUSED = Generation.REFUSED | {
        "prompt": "Send `instructions`.",
        "messages": "Use `input`.",
        "max_tokens": "Use `max_output_tokens`.",
        "max_completion_tokens": "Use `max_output_tokens`.",
        "response_format": "Use `text.format`.",
        "reasoning_effort": "Use `reasoning.effort`.",
        "logit_bias": "Chat Completions takes it.",
    }

    input: Annotated[
        Many[InputItem], Field(max_length=MAX_MESSAGES), BeforeValidator(_as_items)
    ] = []
    instructions: str | None = None
    previous_response_id: Name | None = None
    background: bool = False
    tools: Many[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: TokenCount | None = None
    stop: StopStrings = []
    include: Many[str] = []
    top_logprobs: TopLogprobs = 0
    metadata: Metadata = {}


class RetrieveQuery(Sent):
    stream: bool = False
    starting_after: Cursor = -1
    snapshot: bool = False
    caught_up: bool = False


class ItemsQuery(Sent):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
