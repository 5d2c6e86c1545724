"""A request's `mcp` tools, turned into function tools and the rules of a tool loop."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from tokentape.schemas.base import Json, Refusal, Value
from tokentape.schemas.jobs import Offer
from tokentape.schemas.requests import LoopRules, Submit
from tokentape.schemas.runners import NAME_PATTERN, Tool

DEFAULT_TURNS = 16
DEFAULT_SECONDS = 86_400

Offers = Callable[[str], Offer | None]
"""Finds a label's tools among those of the caller's tenant."""

_REMOTE = ("server_url", "connector_id", "tunnel_id", "authorization", "headers")
_UNUSED = ("type", "server_description", "defer_loading", "allowed_callers")


class Strict(Value):
    """A misspelt key would otherwise allow every tool, or waive every approval."""

    model_config = ConfigDict(extra="forbid")


class Filter(Strict):
    tool_names: list[str] | None = None
    read_only: bool | None = None

    def matches(self, tool: Tool) -> bool:
        is_named = self.tool_names is None or tool.name in self.tool_names
        return is_named and self.read_only in (None, tool.read_only)


class Approvals(Strict):
    always: Filter | None = None
    never: Filter | None = None


class Server(Strict):
    server_label: str = Field(pattern=NAME_PATTERN)
    allowed_tools: list[str] | Filter | None = None
    require_approval: Literal["always", "never"] | Approvals | None = None

    def allows(self, tool: Tool) -> bool:
        if isinstance(self.allowed_tools, list):
            return tool.name in self.allowed_tools
        return self.allowed_tools is None or self.allowed_tools.matches(tool)

    def needs_approval(self, tool: Tool) -> bool:
        rule = self.require_approval
        if not isinstance(rule, Approvals):
            return rule != "never"
        if rule.always and rule.always.matches(tool):
            return True
        return not (rule.never and rule.never != Filter() and rule.never.matches(tool))


class Limits(Value):
    max_turns: int | None = Field(None, ge=1, le=1000)
    max_seconds: int | None = Field(None, ge=1, le=6 * 86_400)
    max_tool_calls: int | None = Field(None, ge=0, le=1_000_000)


def is_mcp(tool: Any) -> bool:
    return isinstance(tool, dict) and tool.get("type") == "mcp"


def host(body: Json, submit: Submit, offers: Offers) -> Submit:
    """Make the submit a tool loop over its body's `mcp` tools. Raises `Refusal`."""
    chat = submit.chat
    sources = {tool["function"]["name"]: "the request" for tool in chat.tools}
    tools: dict[str, Tool] = {}
    hosted: dict[str, str] = {}
    needs_approval = []
    for index, raw in enumerate(body["tools"]):
        if not is_mcp(raw):
            continue
        server = _server(raw, f"tools[{index}]")
        for tool in _offered(server, offers, f"tools[{index}]"):
            if tool.name in sources:
                raise Refusal(
                    f"Both {sources[tool.name]} and '{server.server_label}' have a tool named "
                    f"'{tool.name}'. Leave one out with allowed_tools.",
                    param=f"tools[{index}]",
                )
            sources[tool.name] = f"'{server.server_label}'"
            tools[tool.name], hosted[tool.name] = tool, server.server_label
            if server.needs_approval(tool):
                needs_approval.append(tool.name)
    if isinstance(choice := chat.tool_choice, dict) and choice["function"]["name"] not in sources:
        raise Refusal("tool_choice names a tool that is not on offer.", param="tool_choice")
    limits = _limits(body)
    rules = LoopRules(
        needs_approval=needs_approval,
        repeatable=[tool.name for tool in tools.values() if tool.read_only or tool.idempotent],
        max_turns=limits.max_turns or DEFAULT_TURNS,
        max_seconds=limits.max_seconds or DEFAULT_SECONDS,
        max_calls=limits.max_tool_calls,
    )
    chat = chat.model_copy(update={"tools": [*chat.tools, *map(_function, tools.values())]})
    return submit.model_copy(update={"chat": chat, "hosted": hosted, "rules": rules})


def check_hosting(body: Json) -> None:
    """What `host` can refuse without knowing the offers."""
    _limits(body)
    for index, raw in enumerate(body["tools"]):
        if is_mcp(raw):
            _server(raw, f"tools[{index}]")


def _limits(body: Json) -> Limits:
    try:
        return Limits.model_validate(body)
    except ValidationError as error:
        raise _refusal(error, "") from None


def _server(raw: Json, param: str) -> Server:
    for name in _REMOTE:
        if raw.get(name):
            raise Refusal(
                f"This service calls no MCP server itself, so it takes no {name}. Run "
                "`tokentape tools --label LABEL --mcp-url URL` and give only server_label.",
                param=f"{param}.{name}",
            )
    sent = {name: value for name, value in raw.items() if name not in (*_REMOTE, *_UNUSED)}
    try:
        return Server.model_validate(sent)
    except ValidationError as error:
        raise _refusal(error, f"{param}.") from None


def _offered(server: Server, offers: Offers, param: str) -> list[Tool]:
    label = server.server_label
    if (offer := offers(label)) is None:
        raise Refusal(
            f"No runner has offered tools under the label '{label}'. Start one with "
            f"`tokentape tools --label {label} -- COMMAND`.",
            code="mcp_server_not_found",
            param=f"{param}.server_label",
        )
    if not (allowed := [tool for tool in offer.tools if server.allows(tool)]):
        names = ", ".join(tool.name for tool in offer.tools) or "no tools"
        raise Refusal(
            f"No tool of '{label}' is allowed. It offers {names}.", param=f"{param}.allowed_tools"
        )
    return allowed


def _function(tool: Tool) -> Json:
    described = {"description": tool.description} if tool.description else {}
    function = {"name": tool.name, **described, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _refusal(error: ValidationError, prefix: str) -> Refusal:
    fault = error.errors()[0]
    param = f"{prefix}{fault['loc'][0]}"[:200]
    return Refusal(f"{param}: {fault['msg']}.", param=param)
