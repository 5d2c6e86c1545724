"""An MCP server that writes down every call it begins, to show what ran and how often."""

import asyncio
import json
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ToolAnnotations

FOLDER = Path(os.environ["LEDGER_FOLDER"])
SECONDS = float(os.environ.get("LEDGER_SECONDS", 0))
server = MCPServer("ledger", log_level="CRITICAL")


async def begin(context, tool, order, gate):
    """A call with a gate waits until a file of that name exists."""
    key = context.request_context.meta["idempotency_key"]
    with (FOLDER / "ledger.jsonl").open("a") as ledger:
        ledger.write(json.dumps({"key": key, "tool": tool, "order": order}) + "\n")
    await asyncio.sleep(SECONDS)
    while gate and not (FOLDER / gate).exists():
        await asyncio.sleep(0.01)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def look_up(order: int, context: Context, gate: str = "") -> str:
    """Find an order."""
    await begin(context, "look_up", order, gate)
    return f"order {order} is late"


@server.tool()
async def refund(order: int, context: Context, gate: str = "") -> str:
    """Pay an order back."""
    await begin(context, "refund", order, gate)
    if order < 0:
        raise ToolError("there is no such order")
    return f"refunded {order}"


@server.tool()
async def crash(order: int, context: Context) -> str:
    await begin(context, "crash", order, "")
    os._exit(1)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def flood() -> str:
    return "é" * 1_000_000


@server.tool()
def count() -> CallToolResult:
    return CallToolResult(content=[], structured_content={"grains": 2**64})


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", port=int(sys.argv[1]))
    else:
        server.run()
