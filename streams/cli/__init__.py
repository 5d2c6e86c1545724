"""The `tokentape` command. Commands import what they need when they run, so `--help` is quick."""

import sys

import typer

from tokentape.schemas.base import OperatorError
from tokentape.streams.cli import audit, batch, kafka, parse, roles, talk, tools
from tokentape.streams.cli.terminal import printable

app = typer.Typer(
    help="An LLM server that logs every token: streams survive crashes, calls can be audited.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for role in (roles.serve, roles.worker, roles.processor, roles.edge, kafka.kafka):
    app.command(rich_help_panel="Run")(role)
for client in (talk.chat, talk.tail, parse.parse):
    app.command(rich_help_panel="Use")(client)
app.add_typer(batch.app, name="batch", rich_help_panel="Use")
app.command(rich_help_panel="Use")(tools.tools)
app.add_typer(audit.app, name="audit", rich_help_panel="Use")


def main() -> None:
    try:
        app(prog_name="tokentape")
    except OperatorError as error:
        print(f"tokentape: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
