"""From the Responses API."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tokentape.schemas.api.common import Function, JsonSchema
from tokentape.schemas.api.responses import (
    CallItem,
    CallOutputItem,
    FunctionTool,
    InputItem,
    McpCallItem,
    McpTool,
    MessageItem,
    Namespace,
    ReasoningItem,
    ResponsesRequest,
    Tool,
)
from tokentape.schemas.base import Refusal
from tokentape.schemas.chat import Chat, Message, ToolCall
from tokentape.streams.edge.translate.draft import (
    Draft,
    format_of,
    qualified,
    reasoning_of,
    sampling_of,
    text_of,
    tools_of,
)


def from_responses(sent: ResponsesRequest, history: Sequence[Message]) -> Draft:
    if sent.background and not sent.store:
        raise Refusal("A background response must be stored.", param="store")
    messages = [Message(role="system", content=sent.instructions)] if sent.instructions else []
    messages += [*history, *messages_of(sent.input)]
    if not messages:
        raise Refusal("input: there is nothing to respond to.", param="input")
    _check_outputs(messages)
    mcp = [tool.model_dump(exclude_none=True) for tool in sent.tools if isinstance(tool, McpTool)]
    kind = sent.text.format.get("type")
    schema = JsonSchema.model_validate(sent.text.format) if kind == "json_schema" else None
    wants_logprobs = sent.top_logprobs or "message.output_text.logprobs" in sent.include
    chat = Chat(
        messages=messages,
        sampling=sampling_of(
            sent,
            max_tokens=sent.max_output_tokens,
            stop=sent.stop,
            logprobs=sent.top_logprobs if wants_logprobs else None,
        ),
        parallel_tool_calls=sent.parallel_tool_calls,
        response_format=format_of(kind, schema),
        **tools_of(_functions(sent.tools), sent.tool_choice, has_mcp=bool(mcp)),
        **reasoning_of(sent, sent.reasoning.effort),
    )
    echo = {
        "instructions": bool(sent.instructions),
        "previous_response_id": sent.previous_response_id,
        "metadata": sent.metadata,
        "mcp": mcp,
        "namespaced": {
            qualified(group.name, tool.name): {"namespace": group.name, "name": tool.name}
            for group in sent.tools
            if isinstance(group, Namespace)
            for tool in group.tools
        },
    }
    used = {name: value for name, value in echo.items() if value}
    return Draft("responses", sent, chat, used, sent.background)


def _functions(tools: list[Tool]) -> Iterator[Function]:
    for tool in tools:
        if isinstance(tool, FunctionTool):
            yield tool
        elif isinstance(tool, Namespace):
            for position, member in enumerate(tool.tools):
                # Said once: a namespace may be described at length, and have many functions.
                texts = (None if position else tool.description, member.description)
                description = "\n\n".join(filter(None, texts)) or None
                name = qualified(tool.name, member.name)
                yield member.model_copy(update={"name": name, "description": description})


@dataclass(slots=True)
class _AssistantTurn:
    """The items in a row that a chat template knows as one message."""

    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """Of hosted calls, which carry their own."""

    def messages(self) -> list[Message]:
        if not (any(self.reasoning) or self.content or self.calls):
            return []
        said = Message(
            role="assistant",
            reasoning="".join(self.reasoning) or None,
            content="".join(self.content) or None,
            tool_calls=self.calls,
        )
        return [said, *self.results]


def messages_of(items: Iterable[InputItem]) -> list[Message]:
    messages: list[Message] = []
    turn = _AssistantTurn()

    def end_turn() -> None:
        nonlocal turn
        messages.extend(turn.messages())
        turn = _AssistantTurn()

    for item in items:
        if turn.results and isinstance(item, MessageItem | ReasoningItem):
            end_turn()
        match item:
            case MessageItem(role="assistant"):
                if turn.content and not turn.calls:
                    end_turn()
                turn.content.append(text_of(item.content))
            case ReasoningItem():
                turn.reasoning.append(text_of(item.content or item.summary))
            case CallItem():
                name, arguments = qualified(item.namespace, item.name), item.arguments or "{}"
                turn.calls.append(ToolCall(id=item.call_id, name=name, arguments=arguments))
            case McpCallItem():
                turn.calls.append(ToolCall(id=item.id, name=item.name, arguments=item.arguments))
                turn.results.append(_result(item.id, item.name, _outcome(item)))
            case CallOutputItem():
                end_turn()
                messages.append(_result(item.call_id, None, text_of(item.output)))
            case MessageItem():
                end_turn()
                messages.append(Message(role=item.role, content=text_of(item.content)))
    end_turn()
    return messages


def _result(call_id: str, name: str | None, text: str) -> Message:
    return Message(role="tool", content=text, tool_call_id=call_id, name=name)


def _outcome(call: McpCallItem) -> str:
    error = call.error
    if isinstance(error, dict):
        error = str(error.get("content") or error.get("message"))
    return f"Error: {error}" if error else call.output or ""


def _check_outputs(messages: list[Message]) -> None:
    calls = {call.id for message in messages for call in message.tool_calls}
    for message in messages:
        if message.role == "tool" and message.tool_call_id not in calls:
            call_id = (message.tool_call_id or "")[:128]
            raise Refusal(f"input: there is an output for {call_id!r}, but no call.", param="input")
