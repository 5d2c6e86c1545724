"""A shop's MCP server: one tool that reads, and one with a side effect.

tokentape tools --label shop -- python examples/shop/server.py
"""

import sys

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

ORDERS = {
    881: {"item": "kettle", "price": 35, "status": "delivered on Monday"},
    882: {"item": "lamp", "price": 60, "status": "on its way, and arrives on Friday"},
    883: {"item": "backpack", "price": 80, "status": "being packed in the warehouse"},
    884: {"item": "keyboard", "price": 45, "status": "delivered on Tuesday"},
}

server = MCPServer("shop", log_level="WARNING")


def find(order_number: int) -> dict:
    if order_number not in ORDERS:
        raise ToolError(f"There is no order {order_number}.")
    return ORDERS[order_number]


# The hint lets tokentape make the call again if a runner dies during it.
@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def track_order(order_number: int) -> str:
    """Find out where an order is."""
    order = find(order_number)
    return f"The {order['item']} of order {order_number} is {order['status']}."


@server.tool()
def refund_order(order_number: int, context: Context) -> str:
    """Refund an order."""
    order = find(order_number)
    # A real shop would pass this key on to its payment provider.
    key = context.request_context.meta["idempotency_key"]
    print(f"paid back {order['price']} euros for order {order_number} ({key})", file=sys.stderr)
    return f"Order {order_number} has been refunded: {order['price']} euros."


if __name__ == "__main__":
    server.run()
