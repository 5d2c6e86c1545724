"""`tokentape tools`: offer an MCP server's tools to the service."""

import re
from typing import Annotated

import typer

from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import ClientSettings
from tokentape.streams.cli.options import with_settings


@with_settings
def tools(
    settings: ClientSettings,
    label: Annotated[str, typer.Option(help="The server_label by which requests ask for them.")],
    command: Annotated[
        list[str] | None, typer.Argument(help="After --, the command of a stdio MCP server.")
    ] = None,
    mcp_url: Annotated[str | None, typer.Option(help="Or the URL of a running MCP server.")] = None,
    mcp_token: Annotated[
        str | None, typer.Option(envvar="TOKENTAPE_MCP_TOKEN", help="Bearer token for --mcp-url.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Calls at once.")] = 16,
    call_seconds: Annotated[
        float, typer.Option(min=0.001, help="Give up on a call, as if the runner had died.")
    ] = 600,
) -> None:
    """Run an MCP server's tools for the service. They and their credentials stay here.

    Ctrl-C finishes the calls that are running first; a second one does not.
    """
    from tokentape.schemas.runners import NAME_PATTERN

    if not re.fullmatch(NAME_PATTERN, label):
        raise OperatorError("--label takes 1 to 64 letters, digits, hyphens and underscores")
    if bool(command) == bool(mcp_url):
        raise OperatorError("give either a command, after --, or --mcp-url")

    from tokentape.streams.jobs.runner.main import run_tools
    from tokentape.streams.jobs.runner.toolbox import Toolbox, http_server, stdio_server

    server = stdio_server(command) if command else http_server(mcp_url or "", mcp_token)
    run_tools(settings, label, Toolbox(server, call_seconds), concurrency)
