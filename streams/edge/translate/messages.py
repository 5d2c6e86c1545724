"""From Anthropic's Messages."""

from collections.abc import Iterator

import orjson

from tokentape.schemas.api.common import Function, JsonSchema
from tokentape.schemas.api.messages import (
    MessagesRequest,
    MessagesTool,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    Turn,
)
from tokentape.schemas.base import Json, Refusal
from tokentape.schemas.chat import Chat, Message, ToolCall
from tokentape.streams.edge.translate.draft import (
    Draft,
    format_of,
    reasoning_of,
    sampling_of,
    text_of,
    tools_of,
)

_BILLING_BLOCK = "x-anthropic-billing-header"
"""Claude Code puts this first, with a value that changes each time and would spoil the cache."""


def from_messages(sent: MessagesRequest) -> Draft:
    system = text_of(p for p in sent.system if not (p.text or "").startswith(_BILLING_BLOCK))
    messages = [Message(role="system", content=system)] if system else []
    messages += (message for turn in sent.messages for message in _messages(turn))
    if not messages:
        raise Refusal("messages: there is nothing to respond to.", param="messages")
    choices: dict[str, str | Json] = {"any": "required", "tool": {"name": sent.tool_choice.name}}
    thinking = {"enabled": True, "disabled": False}.get(sent.thinking.type)
    reasoning = reasoning_of(sent, sent.output_config.effort, thinking)
    if thinking and sent.thinking.budget_tokens:
        reasoning["reasoning_budget"] = sent.thinking.budget_tokens
    wanted = sent.output_config.format or sent.output_format
    chat = Chat(
        messages=messages,
        sampling=sampling_of(sent, max_tokens=sent.max_tokens, stop=sent.stop_sequences),
        parallel_tool_calls=not sent.tool_choice.disable_parallel_tool_use,
        response_format=(
            format_of(wanted.type, JsonSchema(schema=wanted.schema_)) if wanted else None
        ),
        **tools_of(
            map(_function, sent.tools), choices.get(sent.tool_choice.type, sent.tool_choice.type)
        ),
        **reasoning,
    )
    return Draft("messages", sent, chat)


def _function(tool: MessagesTool) -> Function:
    examples = (f"Example input: {orjson.dumps(each).decode()}" for each in tool.input_examples)
    return Function(
        name=tool.name,
        description="\n".join(filter(None, (tool.description, *examples))) or None,
        parameters=tool.input_schema,
        strict=tool.strict,
    )


def _messages(turn: Turn) -> Iterator[Message]:
    texts, thoughts, calls = [], [], []
    for block in turn.content:
        match block:
            case TextBlock():
                texts.append(block.text)
            case ThinkingBlock():
                thoughts.append(block.thinking)
            case ToolUseBlock() if turn.role == "assistant":
                arguments = orjson.dumps(block.input).decode()
                calls.append(ToolCall(id=block.id, name=block.name, arguments=arguments))
            case ToolResultBlock() if turn.role != "assistant":
                has_failed = block.is_error or block.status == "failed"
                result = ("Error: " if has_failed else "") + text_of(block.content)
                yield Message(role="tool", content=result, tool_call_id=block.tool_use_id)
            case _:
                message = f"messages: a {block.type} block cannot have the role {turn.role}."
                raise Refusal(message, param="messages")
    if turn.role == "assistant":
        content, reasoning = "\n".join(texts) or None, "".join(thoughts) or None
        yield Message(role="assistant", content=content, reasoning=reasoning, tool_calls=calls)
    elif texts:
        yield Message(role=turn.role, content="\n".join(texts))
