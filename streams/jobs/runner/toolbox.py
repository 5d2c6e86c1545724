"""The user's MCP server, kept running."""

import asyncio
import json
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from mcp import Client, StdioServerParameters, types
from mcp.client.oauth import BearerAuth
from mcp.shared.exceptions import (
    ConnectionClosedError,
    MCPError,
    RequestTimeoutError,
    SessionNotFoundError,
)

from tokentape.schemas.base import OperatorError
from tokentape.schemas.runners import MAX_RESULT_BYTES, MAX_TOOL_NAME, MAX_TOOLS, Outcome, Tool
from tokentape.streams.cli.terminal import printable

logger = logging.getLogger(__name__)

START_SECONDS = 120.0
CHECK_SECONDS = 5.0
RESTART_SECONDS = 1.0
_CUT = "\n[The rest of this result was too long, and is left out.]"
_BROKEN = (ConnectionClosedError, SessionNotFoundError)


def stdio_server(command: Sequence[str]) -> Callable[[], Client]:
    # The server needs the user's credentials, and has no use for ours.
    env = {name: value for name, value in os.environ.items() if not name.startswith("TOKENTAPE_")}
    server = StdioServerParameters(command=command[0], args=list(command[1:]), env=env)
    return lambda: Client(server, validate_tool_results=False, cache=None)


def http_server(url: str, token: str | None) -> Callable[[], Client]:
    return lambda: Client(
        url,
        auth=BearerAuth(token) if token else None,
        keep_open_on_network_error=True,
        validate_tool_results=False,
        cache=None,
    )


class Toolbox:
    def __init__(self, connect: Callable[[], Client], call_seconds: float) -> None:
        self._connect, self._call_seconds = connect, call_seconds
        self._client: Client | None = None
        self._broke = asyncio.Event()
        self.is_up = asyncio.Event()
        self.tools: list[Tool] = []

    async def run(self) -> None:
        """Until cancelled. A server that never started is an error; one that did is restarted."""
        while True:
            try:
                await self._serve()
                cause = "it closed the connection"
            except Exception as error:  # The transports raise all kinds, alone and in groups.
                cause = _describe(error)
            if self._client is None:
                raise OperatorError(f"cannot start the MCP server: {cause}")
            logger.warning("starting the MCP server again: %s", printable(cause))
            await asyncio.sleep(RESTART_SECONDS)

    async def call(self, call_id: str, tool: str, arguments: str) -> tuple[Outcome, str]:
        """Only while `is_up`."""
        client = self._client
        assert client
        try:
            result = await client.call_tool(
                tool,
                json.loads(arguments),  # orjson would round an integer of over 64 bits.
                read_timeout_seconds=self._call_seconds,
                meta=cast(types.RequestParamsMeta, {"idempotency_key": call_id}),
            )
            return "failed" if result.is_error else "returned", _limited(_text_of(result))
        except RequestTimeoutError:
            return "lost", f"The tool did not answer within {self._call_seconds:g} s."
        except _BROKEN:
            if client is self._client:
                self.is_up.clear()
                self._broke.set()
            return "lost", "The connection to the MCP server closed during the call."
        except MCPError as error:
            # Over HTTP, this is also how a proxy's 502 or 504 shows, and the call may be running.
            is_doubtful = error.code == types.INTERNAL_ERROR and isinstance(client.server, str)
            return "lost" if is_doubtful else "failed", _limited(error.message)
        except Exception as error:
            return "lost", _limited(f"The answer could not be read: {_describe(error)}")

    async def _serve(self) -> None:
        try:
            async with asyncio.timeout(START_SECONDS) as starting, self._connect() as client:
                self.tools = await _list_tools(client)
                starting.reschedule(None)
                self._client = client
                self._broke.clear()
                self.is_up.set()
                await self._watch(client)
        finally:
            self.is_up.clear()

    async def _watch(self, client: Client) -> None:
        """Listing the tools finds both new ones and a server that died while it was idle."""
        try:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._broke.wait(), CHECK_SECONDS)
                    return
                with suppress(TimeoutError):  # A busy server is not a dead one.
                    self.tools = await asyncio.wait_for(_list_tools(client), CHECK_SECONDS)
        finally:
            self.is_up.clear()


async def _list_tools(client: Client) -> list[Tool]:
    tools, cursor = [], None
    while True:
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            if not 0 < len(tool.name) <= MAX_TOOL_NAME:
                raise ValueError(f"the tool name {tool.name!r} is not 1 to {MAX_TOOL_NAME} long")
            hints = tool.annotations or types.ToolAnnotations()
            tools.append(
                Tool(
                    name=tool.name,
                    description=tool.description,
                    parameters=tool.input_schema,
                    read_only=bool(hints.read_only_hint),
                    idempotent=bool(hints.idempotent_hint),
                )
            )
        if len(tools) > MAX_TOOLS:
            raise ValueError(f"it has more than {MAX_TOOLS:,} tools")
        if (cursor := page.next_cursor) is None:
            return tools


def _text_of(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False, separators=(",", ":"))
    texts = []
    for block in result.content:
        part = block.resource if isinstance(block, types.EmbeddedResource) else block
        if isinstance(part, types.TextContent | types.TextResourceContents):
            texts.append(part.text)
        elif isinstance(part, types.ResourceLink):
            texts.append(str(part.uri))
        else:
            texts.append(f"[{block.type} left out: the model reads only text]")
    return "\n".join(texts)


def _limited(text: str) -> str:
    data = text.encode(errors="replace")
    if len(data) <= MAX_RESULT_BYTES:
        return data.decode()
    return data[: MAX_RESULT_BYTES - len(_CUT)].decode(errors="ignore") + _CUT


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
