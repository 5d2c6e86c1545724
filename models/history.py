"""A turn's history and tools in the shape that a particular chat template can show."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import takewhile

from tokentape.schemas.base import Json
from tokentape.schemas.chat import Message, ToolCall

_INSTRUCTIONS = ("system", "developer")


@dataclass(frozen=True, slots=True)
class Needs:
    """What a template needs that the usual shape lacks. Each comment names a family that does."""

    content_parts: bool = False  # SmolVLM
    complete_tools: bool = False  # gpt-oss
    short_ids: bool = False  # Mistral
    text_arguments: bool = False  # DeepSeek V3.1
    null_content: bool = False  # DeepSeek R1
    object_arguments: bool = False  # Qwen3-Coder
    one_call_a_turn: bool = False  # Llama 3.1
    preamble_as_reasoning: bool = False  # gpt-oss
    alternating_turns: bool = False  # Gemma 3
    developer_as_system: bool = False  # Nearly all
    system_as_user: bool = False  # Gemma 2
    late_system_as_user: bool = False  # Qwen3.5


def shape_tools(tools: list[Json], needs: Needs) -> list[Json]:
    if not needs.complete_tools:
        return tools
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    shaped = []
    for tool in tools:
        missing = {name: value for name, value in blank.items() if name not in tool["function"]}
        shaped.append(tool | {"function": tool["function"] | missing})
    return shaped


def shape_history(history: list[Message], needs: Needs) -> list[Json]:
    called: dict[str | None, str] = {}
    entries: list[Json] = []
    is_late = after_instructions = False
    for message in _one_call_a_turn(history) if needs.one_call_a_turn else history:
        is_late |= message.role not in _INSTRUCTIONS
        role = _role(message, needs, is_late=is_late)
        may_join = after_instructions or (needs.alternating_turns and role == "user")
        after_instructions = message.role in _INSTRUCTIONS
        if may_join and entries and entries[-1]["role"] == role:
            entries[-1]["content"] += f"\n\n{message.content or ''}"
            continue
        called |= {call.id: call.name for call in message.tool_calls}
        entries.append({"role": role} | _fields(message, needs))
        if name := message.name or called.get(message.tool_call_id):
            entries[-1]["name"] = name
    if needs.content_parts:
        for entry in entries:
            entry["content"] = [{"type": "text", "text": entry["content"] or ""}]
    return entries


def _role(message: Message, needs: Needs, *, is_late: bool) -> str:
    if message.role not in _INSTRUCTIONS:
        return message.role
    if needs.system_as_user or (is_late and needs.late_system_as_user):
        return "user"
    return "system" if needs.developer_as_system else message.role


def _fields(message: Message, needs: Needs) -> Json:
    content, reasoning = message.content or "", message.reasoning
    if needs.preamble_as_reasoning and message.tool_calls and content and reasoning:
        content, reasoning = "", f"{reasoning}\n\n{content}"
    fields: Json = {"content": content}
    if reasoning:
        fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
    if message.tool_calls:
        fields["tool_calls"] = [_call(call, needs) for call in message.tool_calls]
        if needs.null_content and not content:
            fields["content"] = None
    if message.tool_call_id is not None:
        fields["tool_call_id"] = _call_id(message.tool_call_id, needs)
    return fields


def _one_call_a_turn(history: list[Message]) -> Iterator[Message]:
    """Calls that were made together, as if each had waited for the result of the one before."""
    place = 0
    while place < len(history):
        message, place = history[place], place + 1
        if len(message.tool_calls) < 2:
            yield message
            continue
        results = list(takewhile(lambda each: each.role == "tool", history[place:]))
        place += len(results)
        for call in message.tool_calls:
            yield message.model_copy(update={"tool_calls": [call]})
            message = Message(role="assistant")
            if result := next((each for each in results if each.tool_call_id == call.id), None):
                results.remove(result)
                yield result
        yield from results


def _call(call: ToolCall, needs: Needs) -> Json:
    text = call.arguments if call.arguments.strip() else "{}"
    arguments = text if needs.text_arguments else _arguments(text, needs)
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id, needs), "type": "function", "function": function}


def _arguments(text: str, needs: Needs) -> Json | str:
    """What is not an object, as when a call was cut short, stays text: the model wrote it so."""
    with suppress(ValueError, RecursionError):
        parsed = json.loads(text)  # Not orjson, which rounds long integers.
        json.dumps(parsed, ensure_ascii=False).encode()  # An escape may be half a character.
        if isinstance(parsed, dict):
            return parsed
    return {"arguments": text} if needs.object_arguments else text


def _call_id(id_: str, needs: Needs) -> str:
    if not needs.short_ids or (len(id_) == 9 and id_.isalnum()):
        return id_
    return sha256(id_.encode()).hexdigest()[:9]
