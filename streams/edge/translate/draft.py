"""What the three translations share."""

import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokentape.schemas.api.common import MAX_TOOLS, Function, Generation, JsonSchema, Part
from tokentape.schemas.base import Json, Refusal
from tokentape.schemas.chat import Chat, Sampling
from tokentape.schemas.requests import Api, Submit
from tokentape.streams.clock import now_ms

_SAMPLING_FIELDS = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
}


@dataclass(frozen=True, slots=True)
class Draft:
    """A valid request that has no id, tenant or model yet."""

    api: Api
    sent: Generation
    chat: Chat
    echo: Json = field(default_factory=dict)
    background: bool = False

    @property
    def model(self) -> str | None:
        return self.sent.model

    @property
    def mcp(self) -> list[Json]:
        return list(self.echo.get("mcp", ()))

    def check_generates(self) -> None:
        """Refuse what may be counted, but not answered."""
        last = self.chat.messages[-1]
        if self.api == "messages" and last.role == "assistant" and last.content:
            message = "messages: the last is the assistant's, and a reply cannot continue it."
            raise Refusal(message, code="unsupported_prefill", param="messages")

    @property
    def affinity(self) -> tuple[str, ...]:
        """What every turn of one conversation has in common, so that they meet one cache."""
        if named := self.sent.conversation or self.sent.prompt_cache_key:
            return (named,)
        return (next((m.content or "" for m in self.chat.messages if m.role == "user"), ""),)

    def submit(self, **fields: Any) -> Submit:
        """Takes `id`, `tenant`, `model`, and any other field of `Submit` to override."""
        defaults = {
            "at": now_ms(),
            "api": self.api,
            "chat": self.chat,
            "salt": secrets.token_hex(16),
            "conversation": self.sent.conversation,
            "background": self.background,
            "store": self.sent.store,
            "archive": self.sent.store or bool(self.mcp),
            "echo": self.echo,
        }
        return Submit.model_validate(defaults | fields)


def text_of(parts: Iterable[Part]) -> str:
    return "\n".join(part.text or part.refusal or "" for part in parts)


def sampling_of(sent: Generation, **fields: Any) -> Sampling:
    shared = sent.model_dump(include=_SAMPLING_FIELDS)
    if sent.top_k == -1:  # vLLM's way to say "no limit".
        shared["top_k"] = 0
    seed = secrets.randbits(63) if sent.seed is None else sent.seed % (1 << 63)
    return Sampling(seed=seed, **shared, **fields)


def reasoning_of(sent: Generation, effort: str | None, thinking: bool | None = None) -> Json:
    """The fields of a `Chat` that steer reasoning."""
    switch = sent.chat_template_kwargs.get("enable_thinking")
    if thinking is None and isinstance(switch, bool):
        thinking = switch
    if thinking is None and (effort == "none" or sent.reasoning_budget == 0):
        thinking = False
    return {
        "thinking": thinking,
        "reasoning_effort": effort,
        "reasoning_budget": sent.reasoning_budget or None,
        "template_kwargs": sent.chat_template_kwargs,
    }


def format_of(kind: object, schema: JsonSchema | None) -> Json | None:
    if kind == "json_schema" and schema:
        return {"type": kind, "json_schema": schema.model_dump(by_alias=True, exclude_none=True)}
    if kind not in ("text", "json_object"):
        raise Refusal("The output format must be text, json_object, or json_schema with a schema.")
    return None if kind == "text" else {"type": kind}


def tools_of(functions: Iterable[Function], choice: str | Json, *, has_mcp: bool = False) -> Json:
    """The `tools` and `tool_choice` of a `Chat`. The choice may have either OpenAI shape."""
    declared = [
        function.model_dump(include=set(Function.model_fields), exclude_none=True)
        for function in functions
    ]
    if len(declared) > MAX_TOOLS:
        raise Refusal(f"tools: there may be at most {MAX_TOOLS}.", param="tools")
    names = Counter(function["name"] for function in declared)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise Refusal(f"Two tools are named {repeated[0]!r}.", param="tools")

    def check(reference: object) -> str:
        name = _name_in(reference)
        if name not in names and not has_mcp:
            message = f"tool_choice names {name[:128]!r}, which is not among the tools."
            raise Refusal(message, param="tool_choice")
        return name

    mode: object = choice
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        if has_mcp:  # The runners' tools are added later, and would escape the list.
            message = "tool_choice cannot list tools beside `mcp` tools: use their allowed_tools."
            raise Refusal(message, param="tool_choice")
        allowed = choice.get("allowed_tools", choice)
        if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
            raise Refusal("tool_choice needs a list of allowed tools.", param="tool_choice")
        kept = {check(reference) for reference in allowed["tools"]}
        declared = [function for function in declared if function["name"] in kept]
        mode = allowed.get("mode", "auto")
    tools = [{"type": "function", "function": function} for function in declared]
    if isinstance(mode, dict):
        named = {"type": "function", "function": {"name": check(mode)}}
        return {"tools": tools, "tool_choice": named}
    if mode not in ("auto", "none", "required"):
        raise Refusal("tool_choice must be auto, none, required or a tool.", param="tool_choice")
    if mode == "required" and not (tools or has_mcp):
        raise Refusal("tool_choice asks for a call, but there are no tools.", param="tool_choice")
    return {"tools": tools, "tool_choice": mode}


def qualified(namespace: str | None, name: str) -> str:
    """What the model calls a function of a namespace. Not every format can write a dot."""
    return f"{namespace}__{name}" if namespace else name


def _name_in(reference: object) -> str:
    match reference:
        case {"namespace": str(namespace), "name": str(name)}:
            return qualified(namespace, name)
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise Refusal("tool_choice must name a function.", param="tool_choice")
