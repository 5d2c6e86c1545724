"""The checkpoint's chat template: finding out what it needs, and rendering a prompt with it.

Templates drop what they do not know without a word, so each is probed for what it shows.
"""

import logging
import re
from dataclasses import replace
from hashlib import sha256

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from tokentape.models.history import Needs, shape_history, shape_tools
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
_TOOL = {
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
_BARE_TOOL = {"type": "function", "function": {"name": "probe_tool"}}
_MUST_SHOW = re.compile(r"shown_[a-z]+")
"""A probe passes if each such word in it reaches the prompt."""


class ChatTemplate:
    def __init__(self, source: str, variables: Json, vocabulary: Vocabulary) -> None:
        """`variables` are the tokenizer's named tokens. Raises `TemplateSyntaxError`."""
        self.source = source
        self.digest = sha256(source.encode()).hexdigest()
        self._variables = variables
        self._vocabulary = vocabulary
        # A template prints any role that it is given, but the model knows only those it names.
        self._needs = Needs(developer_as_system="developer" not in source)

        question = _says("user", "Why?")
        self._adapt([_says("user", "shown_question")], ["content_parts"])
        self.shows_tools = "probe_tool" in (self._probe([question], self._needs, _TOOL) or "")
        self._adapt([question], ["complete_tools"], tool=_BARE_TOOL)

        value = '{"text": "shown_value"}'
        exchange = [question, *_calls(value)]
        styles = ["short_ids"], ["text_arguments"], ["text_arguments", "null_content"]
        self._shows_calls = self._adapt(exchange, *styles)
        self._adapt([question, *_calls(value[:-2])], ["object_arguments"])
        self._adapt([question, *_calls(value, '{"text": "shown_other"}')], ["one_call_a_turn"])
        self._adapt([question, *_calls(value, thought="Hm.")], ["preamble_as_reasoning"])

        rule, late = _says("system", "shown_rule"), _says("system", "shown_late")
        self._adapt([question, _says("user", "shown_question")], ["alternating_turns"])
        # Some leave instructions out unless the last message is the user's.
        rest = exchange if self._shows_calls else [question]
        self._adapt([rule, *rest], ["system_as_user"])
        self._adapt([rule, _says("developer", "shown_advice"), *rest], ["developer_as_system"])
        answer = _says("assistant", "So.")
        self._adapt([rule, question, answer, late, question], ["late_system_as_user"])
        self._adapt([rule, question, late], ["late_system_as_user"])

    def render(self, chat: Chat, tools: list[Json], switches: Json) -> str:
        """The prompt, with control-token spellings in the request's own text defused."""
        if taken := sorted(_OWN_VARIABLES.intersection(chat.template_kwargs)):
            raise Refusal(
                f"chat_template_kwargs cannot set {taken[0]!r}.", param="chat_template_kwargs"
            )
        if tools and not self.shows_tools:
            raise Refusal("This model's chat template has no place for tools.", param="tools")
        if not self._shows_calls and any(m.tool_calls or m.role == "tool" for m in chat.messages):
            raise Refusal(
                "This model's chat template has no place for tool calls or their results.",
                param="messages",
            )
        try:
            return self._fill(chat.messages, tools, self._needs, chat.template_kwargs | switches)
        except Exception as error:  # A template is a program, and may raise anything.
            raise Refusal(
                f"The model's chat template rejects this request: {error}", param="messages"
            ) from error

    def _adapt(self, history: list[Message], *remedies: list[str], tool: Json = _TOOL) -> bool:
        """Take on the first remedy with which the history is shown, unless it is shown as it is."""
        words = _MUST_SHOW.findall(repr(history))
        for remedy in ([], *remedies):
            needs = replace(self._needs, **dict.fromkeys(remedy, True))
            prompt = self._probe(history, needs, tool)
            if prompt is not None and all(word in prompt for word in words):
                self._needs = needs
                return True
        return False

    def _probe(self, history: list[Message], needs: Needs, tool: Json) -> str | None:
        try:
            return self._fill(history, [tool], needs, {})
        except TemplateSyntaxError:
            raise
        except Exception as error:
            log.debug("The chat template rejects a probe with %s: %s", needs, error)
            return None

    def _fill(self, history: list[Message], tools: list[Json], needs: Needs, options: Json) -> str:
        defuse = self._vocabulary.defuse
        rendered = render_jinja_template(
            conversations=[defuse(shape_history(history, needs))],
            tools=defuse(shape_tools(tools, needs)) or None,
            chat_template=self.source,
            add_generation_prompt=True,
            **(self._variables | defuse(options)),
        )
        return self._vocabulary.unescape(rendered[0][0])


def _says(role: str, content: str) -> Message:
    return Message.model_validate({"role": role, "content": content})


def _calls(*arguments: str, thought: str | None = None) -> list[Message]:
    """A turn that makes these calls, and their results."""
    calls = [
        ToolCall(id=f"call_012345678{number}", name="probe_tool", arguments=text)
        for number, text in enumerate(arguments)
    ]
    results = [Message(role="tool", tool_call_id=call.id, content="shown_result") for call in calls]
    turn = Message(role="assistant", content=thought, reasoning=thought, tool_calls=calls)
    return [turn, *results]
