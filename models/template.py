"""A turn's history as the checkpoint's chat template wants it, and the prompt that results."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from tokentape.models.vocabulary import Vocabulary
from tokentape.schemas.base import Json, Refusal
from tokentape.schemas.chat import Chat, Message, ToolCall

log = logging.getLogger(__name__)

_OWN_VARIABLES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    }
)
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "Probes.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "Any text."}},
            "required": ["text"],
        },
    },
}
_PROBE_HISTORY = [
    Message(role="user", content="probe_question"),
    Message(
        role="assistant",
        tool_calls=[
            ToolCall(id="call_0123456789", name="probe_tool", arguments='{"text": "probe_value"}')
        ],
    ),
    Message(role="tool", tool_call_id="call_0123456789", content="probe_result"),
]


@dataclass(frozen=True, slots=True)
class _CallStyle:
    """How a template wants earlier calls."""

    text_arguments: bool = False
    short_ids: bool = False
    null_content: bool = False


_CALL_STYLES = (
    _CallStyle(),
    _CallStyle(short_ids=True),  # Mistral
    _CallStyle(text_arguments=True),  # DeepSeek V3.1
    _CallStyle(text_arguments=True, null_content=True),  # DeepSeek R1
)


class ChatTemplate:
    """Templates drop what they do not know without a word, so each is probed for what it shows."""

    def __init__(self, source: str, variables: Json, vocabulary: Vocabulary) -> None:
        """`variables` are the tokenizer's named tokens. Raises `TemplateSyntaxError`."""
        self.source = source
        self.digest = sha256(source.encode()).hexdigest()
        self._variables = variables
        self._vocabulary = vocabulary
        self._roles: dict[str, str] = {}
        # A template for images as well may read only lists of parts.
        self._wants_parts = False
        self._wants_parts = not self._shows(["probe_question"], _PROBE_HISTORY[:1], None)
        self._wants_parts &= self._shows(["probe_question"], _PROBE_HISTORY[:1], None)
        self.shows_tools = self._shows(["probe_tool"], _PROBE_HISTORY[:1], None)
        self._call_style = next(
            (
                style
                for style in _CALL_STYLES
                if self._shows(["probe_value", "probe_result"], _PROBE_HISTORY, style)
            ),
            None,
        )
        # Some have no system role, and some leave it out unless the last message is the user's.
        rest = _PROBE_HISTORY if self._call_style else _PROBE_HISTORY[:1]
        for role, stand_in in (("system", "user"), ("developer", "system")):
            history = [Message.model_validate({"role": role, "content": "probe_rule"}), *rest]
            is_known = role == "system" or role in source
            if not (is_known and self._shows(["probe_rule"], history, self._call_style)):
                self._roles[role] = self._roles.get(stand_in, stand_in)

    def render(self, chat: Chat, tools: list[Json], switches: Json) -> str:
        """The prompt, with control-token spellings in the request's own text defused."""
        if taken := sorted(_OWN_VARIABLES.intersection(chat.template_kwargs)):
            raise Refusal(
                f"chat_template_kwargs cannot set {taken[0]!r}.", param="chat_template_kwargs"
            )
        if tools and not self.shows_tools:
            raise Refusal("This model's chat template has no place for tools.", param="tools")
        if self._call_style is None and any(
            m.tool_calls or m.role == "tool" for m in chat.messages
        ):
            raise Refusal(
                "This model's chat template has no place for tool calls or their results.",
                param="messages",
            )
        messages = self._messages(chat.messages, self._call_style)
        try:
            return self._fill(messages, tools, chat.template_kwargs | switches)
        except Exception as error:  # A template is a program, and may raise anything.
            raise Refusal(
                f"The model's chat template rejects this request: {error}", param="messages"
            ) from error

    def _shows(self, words: list[str], history: list[Message], style: _CallStyle | None) -> bool:
        try:
            prompt = self._fill(self._messages(history, style), [_PROBE_TOOL], {})
        except TemplateSyntaxError:
            raise
        except Exception as error:
            log.debug("The chat template rejects a probe in %s: %s", style, error)
            return False
        return all(word in prompt for word in words)

    def _fill(self, messages: list[Json], tools: list[Json], options: Json) -> str:
        defuse = self._vocabulary.defuse
        rendered = render_jinja_template(
            conversations=[defuse(messages)],
            tools=defuse(tools) or None,
            chat_template=self.source,
            add_generation_prompt=True,
            **(self._variables | defuse(options)),
        )
        return str(rendered[0][0])

    def _messages(self, history: list[Message], style: _CallStyle | None) -> list[Json]:
        style, after_rules = style or _CallStyle(), False
        called: dict[str | None, str] = {}
        entries: list[Json] = []
        for message in history:
            role = self._roles.get(message.role, message.role)
            joins = after_rules and entries[-1]["role"] == role
            after_rules = message.role in ("system", "developer")
            if joins:  # Most templates take one system message, and want users' turns to alternate.
                entries[-1]["content"] += f"\n\n{message.content or ''}"
                continue
            entry: Json = {"role": role, "content": message.content or ""}
            if message.reasoning:
                entry |= dict.fromkeys(
                    ("reasoning_content", "reasoning", "thinking"), message.reasoning
                )
            if message.tool_calls:
                called |= {call.id: call.name for call in message.tool_calls}
                entry["tool_calls"] = [_call(call, style) for call in message.tool_calls]
                if style.null_content and not message.content:
                    entry["content"] = None
            if message.tool_call_id is not None:
                entry["tool_call_id"] = _call_id(message.tool_call_id, style)
            if name := message.name or called.get(message.tool_call_id):
                entry["name"] = name
            entries.append(entry)
        for entry in entries if self._wants_parts else []:
            entry["content"] = [{"type": "text", "text": entry["content"] or ""}]
        return entries


def _call(call: ToolCall, style: _CallStyle) -> Json:
    text = call.arguments if call.arguments.strip() else "{}"
    arguments: Any = text
    if not style.text_arguments:
        # A call that was cut short stays text, so the model sees what it wrote.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(text)  # Not orjson, which rounds long integers.
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id, style), "type": "function", "function": function}


def _call_id(id_: str, style: _CallStyle) -> str:
    if not style.short_ids or (len(id_) == 9 and id_.isalnum()):
        return id_
    return sha256(id_.encode()).hexdigest()[:9]
