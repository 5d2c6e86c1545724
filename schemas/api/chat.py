"""The body of `POST /v1/chat/completions`."""

from typing import Annotated, Literal

from pydantic import Field

from tokentape.schemas.api.common import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_TOOLS,
    Effort,
    Function,
    Generation,
    JsonSchema,
    Many,
    Metadata,
    Parts,
    Sent,
    StopStrings,
    TokenCount,
    TopLogprobs,
)
from tokentape.schemas.base import Json

_TEXT_ONLY = "This service takes and gives text only."


class CalledFunction(Sent):
    name: str
    arguments: str = "{}"


class MadeCall(Sent):
    id: str
    function: CalledFunction


class ChatMessage(Sent):
    REFUSED = {"function_call": "Use `tool_calls`.", "audio": _TEXT_ONLY}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[MadeCall] = []
    tool_call_id: str | None = None
    name: str | None = None


class ChatTool(Sent):
    type: Literal["function"] = "function"
    function: Function


class ResponseFormat(Sent):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Sent):
    include_usage: bool = False


class ChatRequest(Generation):
    REFUSED = Generation.REFUSED | {
        "functions": "Use `tools`.",
        "function_call": "Use `tool_choice`.",
        "audio": _TEXT_ONLY,
        "web_search_options": "Give the model a function that searches.",
    }

    messages: Many[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Many[ChatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    modalities: Many[Literal["text"]] = []
    response_format: ResponseFormat | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: StopStrings = []
    logit_bias: dict[
        Annotated[int, Field(ge=0, lt=1 << 31)], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=1024, fail_fast=True)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_effort: Effort | None = None
    stream_options: StreamOptions = StreamOptions()
    metadata: Metadata = {}
