"""The `mcp_approval_response` items of a request."""

from typing import Any

from pydantic import ValidationError

from tokentape.schemas.api.responses import McpAnswerItem
from tokentape.schemas.base import Json, Refusal
from tokentape.streams.edge.errors import invalid


def answers_in(body: Json) -> list[McpAnswerItem]:
    """Those that are news. One that comes before some of the loop's output is its history."""
    items = body.get("input")
    news: list[Any] = []
    for item in reversed(items) if isinstance(items, list) else ():
        match item:
            case {"type": "mcp_call"} | {"role": "assistant"}:
                break
            case dict():
                news.append(item)
    news.reverse()
    kinds = [item.get("type") or "message" for item in news]
    if "mcp_approval_response" not in kinds:
        return []
    # A client that sends the whole conversation each time also sends a function's output again.
    is_chained = body.get("previous_response_id") or body.get("conversation")
    asked_at = kinds.index("mcp_approval_request") if "mcp_approval_request" in kinds else 0
    if "message" in kinds[asked_at:] or (is_chained and "function_call_output" in kinds):
        raise Refusal(
            "input: send mcp_approval_response items by themselves, and the other items once "
            "the reply asks for no more approval.",
            param="input",
        )
    try:
        return [
            McpAnswerItem.model_validate(item)
            for item, kind in zip(news, kinds, strict=True)
            if kind == "mcp_approval_response"
        ]
    except ValidationError as error:
        raise invalid(error) from None


def refuse_answers(body: Json) -> None:
    if answers_in(body):
        raise Refusal(
            "An mcp_approval_response cannot be counted or batched. Send it to /v1/responses, or "
            "decide the call with `tokentape batch approve` or under /v1/parked_calls/.",
            code="unsupported_parameter",
            param="input",
        )
