"""The `tokentape` command. Commands import what they need when they run, so `--help` is quick."""

import errno
import sys
from contextlib import suppress
from typing import NoReturn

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

for command in (roles.serve, roles.worker, roles.processor, roles.edge, kafka.kafka):
    app.command(rich_help_panel="Run")(command)
for command in (talk.chat, talk.tail, parse.parse):
    app.command(rich_help_panel="Use")(command)
app.add_typer(batch.app, name="batch", rich_help_panel="Use")
app.command(rich_help_panel="Use")(tools.tools)
app.add_typer(audit.app, name="audit", rich_help_panel="Use")


def main() -> None:
    try:
        app(prog_name="tokentape")
    except OperatorError as error:
        _fail(str(error))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        with suppress(OSError):
            sys.stdout.close()  # Or Python tries the same write again as it exits.
        _fail(f"cannot write: {error.strerror}")


def _fail(message: str) -> NoReturn:
    print(f"tokentape: {printable(message)}", file=sys.stderr)
    sys.exit(1)
