"""Showing a response's events to a person as they come."""

import sys
from collections.abc import Iterable

import typer

from tokentape.schemas.base import Json, OperatorError
from tokentape.streams.cli.terminal import printable


def show(events: Iterable[Json]) -> None:
    """The answer and calls go to standard output; reasoning and remarks to standard error."""
    is_mid_line = False
    for event in events:
        item = event.get("item", {})
        is_call = item.get("type") in ("function_call", "mcp_call")
        match event["type"].removeprefix("response."):
            case "reasoning_text.delta":
                _write(event["delta"], aside=True)
            case "output_text.delta":
                _write(event["delta"])
                is_mid_line = True
            case "output_item.added" if is_call:
                _write(f"{item['name']} ", colour="cyan")
            case "function_call_arguments.delta" | "mcp_call_arguments.delta":
                _write(event["delta"], colour="cyan")
                is_mid_line = True
            case "output_item.done":
                _write("\n", aside=not is_mid_line)
                is_mid_line = False
                if result := item.get("output") or item.get("error"):
                    _write(f"-> {result}\n", aside=True)
            case "incomplete" | "failed":
                _report_early_end(event["response"])


def _report_early_end(response: Json) -> None:
    if response["status"] == "failed":
        raise OperatorError(response["error"]["message"])
    reason = (response.get("incomplete_details") or {}).get("reason") or response["status"]
    _write(f"[stopped early: {reason}]\n", aside=True)


def _write(text: str, *, aside: bool = False, colour: str | None = None) -> None:
    stream = sys.stderr if aside else sys.stdout
    typer.secho(printable(text), file=stream, nl=False, dim=aside or None, fg=colour)
