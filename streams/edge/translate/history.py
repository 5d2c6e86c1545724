"""A response as the start of the next one, and its input as Responses items."""

from collections.abc import Iterator, Sequence

from pydantic import TypeAdapter

from tokentape.schemas.api.responses import InputItem
from tokentape.schemas.base import Json
from tokentape.schemas.chat import Message
from tokentape.schemas.deltas import Delta
from tokentape.streams.edge.render import render
from tokentape.streams.edge.translate.responses import messages_of

_ITEMS: TypeAdapter[list[InputItem]] = TypeAdapter(list[InputItem])


def input_messages(request: Json) -> list[Message]:
    """The conversation that a request holds. Instructions apply to one response only."""
    skipped = 1 if request["echo"].get("instructions") else 0
    return [Message.model_validate(sent) for sent in request["chat"]["messages"][skipped:]]


def messages_after(deltas: Sequence[Delta]) -> list[Message]:
    """The conversation once this response is over: its first choice, less any cut call."""
    renderer = render(deltas, "responses")
    output = [
        item
        for item in renderer.reply()["output"]
        if "choice" not in item and not ("arguments" in item and item.get("status") == "incomplete")
    ]
    return input_messages(renderer.request) + messages_of(_ITEMS.validate_python(output))


def input_items(request: Json) -> list[Json]:
    stem = request["id"].removeprefix("resp_")
    items = (item for message in input_messages(request) for item in _items(message))
    return [
        {"id": f"in_{stem}_{number}", "status": "completed", **item}
        for number, item in enumerate(items)
    ]


def _items(message: Message) -> Iterator[Json]:
    text = message.content or ""
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": text}
    elif message.role != "assistant":
        content = [{"type": "input_text", "text": text}]
        yield {"type": "message", "role": message.role, "content": content}
    else:
        if message.reasoning:
            content = [{"type": "reasoning_text", "text": message.reasoning}]
            yield {"type": "reasoning", "summary": [], "content": content}
        if text:
            part = {"type": "output_text", "text": text, "annotations": []}
            yield {"type": "message", "role": "assistant", "content": [part]}
        for call in message.tool_calls:
            yield {"type": "function_call", "call_id": call.id, **call.model_dump(exclude={"id"})}
