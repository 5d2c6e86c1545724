"""`tokentape parse`: read a model's raw output offline."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import orjson
import typer

from tokentape.schemas.base import OperatorError
from tokentape.streams.cli.terminal import print_json

if TYPE_CHECKING:
    from tokentape.parsers import Message


def parse(
    format: Annotated[
        str, typer.Option(envvar="TOKENTAPE_FORMAT", help="A built-in format, or a format file.")
    ],
    file: Annotated[
        Path, typer.Argument(allow_dash=True, help="The raw output; - is standard input.")
    ] = Path("-"),
    tools: Annotated[
        Path | None,
        typer.Option(help="A JSON list of Chat Completions tools, or a request that has one."),
    ] = None,
    tool_choice: Annotated[
        Literal["auto", "none"], typer.Option(help="With none, call markup is content.")
    ] = "auto",
    prompt: Annotated[
        str, typer.Option(help="How the prompt ended, such as '<think>' if it opened reasoning.")
    ] = "",
    stop_reason: Annotated[
        Literal["stop", "length"], typer.Option(help="Whether the model ended the output.")
    ] = "stop",
    events: Annotated[
        bool, typer.Option("--events", help="Print each event as a line of JSON.")
    ] = False,
) -> None:
    """Parse raw model output into reasoning, content and tool calls."""
    from tokentape.parsers import FormatError, Parser, load_format, parse_message

    try:
        loaded = load_format(format)
    except FormatError as error:
        raise OperatorError(str(error)) from None
    # Without tools call markup would be content, which is never what this command is run for.
    declared = _read_tools(tools) if tools else [{"function": {"name": ""}}]
    options: dict[str, Any] = {"prompt": prompt, "tools": declared, "tool_choice": tool_choice}
    text = _read(file)
    if text.count("\r\n") == text.count("\n"):  # An editor's doing. A model's would be in a value.
        text = text.replace("\r\n", "\n")
    if events:
        parser = Parser(loaded, **options)
        for kind, index, piece in parser.feed(text) + parser.finish(stop_reason):
            print_json({"kind": kind, "index": index, "text": piece})
    else:
        message = parse_message(loaded, [text], stop_reason=stop_reason, **options)
        print_json(_as_json(message, checked=tools is not None), indent=2)


def _read(path: Path) -> str:
    try:
        raw = sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()
        return raw.decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise OperatorError(f"cannot read {path}: {error}") from None


def _read_tools(path: Path) -> list[dict[str, Any]]:
    try:
        data = orjson.loads(_read(path))
    except orjson.JSONDecodeError as error:
        raise OperatorError(f"{path} is not JSON: {error}") from None
    tools = data.get("tools") if isinstance(data, dict) else data
    if not isinstance(tools, list):
        raise OperatorError(f"{path} must hold a list of tools, or a request with `tools`")
    for position, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise OperatorError(f"{path}: tool {position} has no function.name")
    return tools


def _as_json(message: "Message", *, checked: bool) -> dict[str, Any]:
    return {
        "reasoning": message.reasoning,
        "content": message.content,
        "tool_calls": [
            {
                "id": call.id,
                "name": call.name,
                "arguments": call.arguments,
                "status": call.status,
                "marks": [mark for mark in call.marks if checked or mark != "undeclared"],
                "faults": call.faults,
                "unchecked_patterns": call.unchecked,
            }
            for call in message.calls
        ],
        "finish_reason": message.finish_reason,
    }
