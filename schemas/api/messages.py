"""The body of Anthropic's `POST /v1/messages`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tokentape.schemas.api.common import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Effort,
    Generation,
    Many,
    Parts,
    Sent,
    StopStrings,
    TokenCount,
    ToolName,
    as_text_part,
)
from tokentape.schemas.base import Json


class TextBlock(Sent):
    type: Literal["text"]
    text: str


class ThinkingBlock(Sent):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Sent):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolResultBlock(Sent):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(Sent):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], Field(max_length=MAX_MESSAGES), BeforeValidator(as_text_part)]


class MessagesTool(Sent):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    input_examples: Many[Json] = []
    strict: bool | None = None


class ToolChoice(Sent):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Sent):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "adaptive"
    budget_tokens: TokenCount | None = None


class OutputFormat(Sent):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Sent):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(Generation):
    REFUSED = Generation.REFUSED | {
        "mcp_servers": "Tool loops run through /v1/responses.",
        "container": "This service runs no code.",
        "compaction": "Ask the model for a summary.",
        "thread": "Send the whole conversation in `messages`.",
        "resumption": "A dropped stream resumes by its cursor.",
        "response_format": "Use `output_config.format`.",
        "stop": "Use `stop_sequences`.",
    }

    messages: Many[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Parts = []
    tools: Many[MessagesTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """What `output_config.format` was called in its beta."""
    max_tokens: TokenCount | None = None
    stop_sequences: StopStrings = []
