"""`tokentape chat` and `tokentape tail`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tokentape.schemas.base import Json, OperatorError
from tokentape.schemas.settings import ClientSettings
from tokentape.streams.cli.options import with_settings
from tokentape.streams.cli.terminal import print_json
from tokentape.streams.cli.transcript import show

if TYPE_CHECKING:
    import httpx


@with_settings
def chat(
    settings: ClientSettings,
    prompt: Annotated[
        str | None, typer.Argument(help="Ask this and exit. Default: standard input.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(envvar="TOKENTAPE_MODEL", help="Default: the one being served.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Limit for each answer.")] = None,
) -> None:
    """Talk to a model. At a terminal, Ctrl-C stops an answer and Ctrl-D leaves."""
    from tokentape.streams.cli.client import connect, follow

    with connect(settings) as client:
        request: Json = {
            "model": model or _only_model(client),
            "instructions": system,
            "max_output_tokens": max_tokens,
            "background": True,
        }
        is_interactive = prompt is None and sys.stdin.isatty()
        for text in _typed_lines() if is_interactive else [prompt or _piped()]:
            response_id = client.post("/v1/responses", json={**request, "input": text}).json()["id"]
            try:
                show(follow(client, response_id))
                request["previous_response_id"] = response_id
            except KeyboardInterrupt:
                client.post(f"/v1/responses/{response_id}/cancel")
                if not is_interactive:
                    raise
                print()


@with_settings
def tail(
    settings: ClientSettings,
    response_id: Annotated[str, typer.Argument(metavar="ID", help="A response id.")],
    after: Annotated[int | None, typer.Option(min=0, help="Start after this event.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as JSON.")] = False,
) -> None:
    """Follow a response from its start, whether it is running or long over."""
    from tokentape.streams.cli.client import connect, follow

    with connect(settings) as client:
        events = follow(client, response_id, -1 if after is None else after)
        if as_json:
            for event in events:
                print_json(event)
        else:
            show(events)


def _only_model(client: "httpx.Client") -> str:
    match [model["id"] for model in client.get("/v1/models").json()["data"]]:
        case [model]:
            return str(model)
        case []:
            raise OperatorError("no model has a live worker yet")
        case models:
            raise OperatorError(f"choose a model with --model: {', '.join(models)}")


def _piped() -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig")


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            if line := input("> ").strip():
                yield line
        except EOFError:
            print()
            return
