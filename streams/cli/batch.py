"""`tokentape batch`: run files of requests, and attend to their parked calls."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import ClientSettings
from tokentape.streams.cli.options import with_settings

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from tokentape.streams.jobs.client.batches import Batches

app = typer.Typer(help="Run files of requests, tool loops included.", no_args_is_help=True)

File = Annotated[Path, typer.Argument(help="Requests in OpenAI's batch format, as JSON Lines.")]
BatchId = Annotated[str, typer.Argument(metavar="BATCH")]
OfBatch = Annotated[str | None, typer.Option("--batch", help="Only the calls of this batch.")]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write here. Default: BATCH.jsonl.")
]
Window = Annotated[str, typer.Option(help="Expire what is not done by then.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the batch's id, and do not wait.")]
AsJson = Annotated[bool, typer.Option("--json", help="JSON Lines, for scripts.")]
PARKED = "Parked calls"


def _batches(settings: ClientSettings) -> "AbstractContextManager[Batches]":
    from tokentape.streams.jobs.client.batches import open_batches

    return open_batches(settings)


@app.command()
@with_settings
def run(
    settings: ClientSettings,
    file: File,
    output: Output = None,
    window: Window = "24h",
    detach: Detach = False,
) -> None:
    """Check, submit and watch a batch, then write its results. Exits 1 if any line failed."""
    from tokentape.streams.jobs.client.checking import check_file, check_output

    if not detach:
        check_output(output, file)
    checked = check_file(file)
    if checked.endpoint is None or not checked.good:
        raise OperatorError(f"{file} has no line that can run")
    with _batches(settings) as batches, file.open("rb") as content:
        batch_id = batches.submit(file.name, content, checked.endpoint, window)
        _see_through(batches, batch_id, output, detach)


@app.command()
def check(file: File) -> None:
    """Check a file without a server. Exits 1 if any line is bad."""
    from tokentape.streams.jobs.client.checking import check_file

    checked = check_file(file, shown=sys.maxsize)
    print(
        f"{checked.good} good and {checked.bad} bad lines, for {checked.endpoint or 'no endpoint'}"
    )
    raise typer.Exit(int(checked.bad > 0))


@app.command("list")
@with_settings
def list_batches(settings: ClientSettings, as_json: AsJson = False) -> None:
    """List batches, newest first."""
    from tokentape.streams.jobs.client.views import print_batches

    with _batches(settings) as batches:
        print_batches(list(batches.pages("/v1/batches")), as_json)


@app.command()
@with_settings
def watch(settings: ClientSettings, batch_id: BatchId) -> None:
    """Show a batch's progress until it ends. Exits 1 if any line failed."""
    from tokentape.streams.jobs.client.views import watch_batch

    with _batches(settings) as batches:
        raise typer.Exit(int(not watch_batch(batches, batch_id)))


@app.command()
@with_settings
def results(
    settings: ClientSettings,
    batch_id: BatchId,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: standard output.")
    ] = None,
) -> None:
    """Write a batch's results and errors as JSON Lines; for a running batch, those so far."""
    from tokentape.streams.jobs.client.checking import check_output

    with _batches(settings) as batches:
        if output:
            check_output(output)
            batches.save_results(batch_id, output)
        else:
            batches.print_results(batch_id)


@app.command()
@with_settings
def cancel(settings: ClientSettings, batch_id: BatchId) -> None:
    """Stop a batch. What is done is kept."""
    with _batches(settings) as batches:
        batch = batches.client.post(f"{batches.path(batch_id)}/cancel").json()
    print(batch["id"], batch["status"])


@app.command()
@with_settings
def retry(
    settings: ClientSettings,
    batch_id: BatchId,
    repeat_side_effects: Annotated[
        bool,
        typer.Option(
            "--repeat-side-effects", help="Also the lines that may have changed something already."
        ),
    ] = False,
    output: Output = None,
    window: Window = "24h",
    detach: Detach = False,
) -> None:
    """Run the failed lines of a finished batch again, as a new batch."""
    from tokentape.streams.jobs.client.checking import check_output

    if not detach:
        check_output(output)
    with _batches(settings) as batches:
        _see_through(batches, batches.retry(batch_id, window, repeat_side_effects), output, detach)


@app.command(rich_help_panel=PARKED)
@with_settings
def parked(settings: ClientSettings, batch_id: OfBatch = None, as_json: AsJson = False) -> None:
    """List the calls that wait for approval, or whose outcome is unknown."""
    from tokentape.streams.jobs.client.views import print_parked

    with _batches(settings) as batches:
        print_parked(batches.parked(batch_id), as_json)


@app.command(rich_help_panel=PARKED)
@with_settings
def approve(
    settings: ClientSettings,
    call_ids: Annotated[list[str] | None, typer.Argument(metavar="CALL...")] = None,
    batch_id: Annotated[
        str | None, typer.Option("--batch", help="Or all that wait in this batch now.")
    ] = None,
) -> None:
    """Let calls run."""
    if bool(call_ids) == bool(batch_id):
        raise OperatorError("give either call ids or --batch")
    with _batches(settings) as batches:
        call_ids = call_ids or [
            call["id"] for call in batches.parked(batch_id) if call["state"] == "approval_requested"
        ]
        raise typer.Exit(int(not batches.decide(call_ids, "approve")))


@app.command(rich_help_panel=PARKED)
@with_settings
def deny(
    settings: ClientSettings,
    call_ids: Annotated[list[str], typer.Argument(metavar="CALL...")],
    reason: Annotated[str | None, typer.Option(help="The model is told this.")] = None,
) -> None:
    """Refuse calls. Their jobs go on without them."""
    with _batches(settings) as batches:
        raise typer.Exit(int(not batches.decide(call_ids, "deny", reason=reason)))


@app.command(rich_help_panel=PARKED)
@with_settings
def resolve(
    settings: ClientSettings,
    call_id: Annotated[str, typer.Argument(metavar="CALL")],
    output: Annotated[str | None, typer.Option(help="It ran, and this is its result.")] = None,
    error: Annotated[str | None, typer.Option(help="It failed: tell the model this.")] = None,
    retry: Annotated[bool, typer.Option("--retry", help="It did not run: run it now.")] = False,
) -> None:
    """Say what became of a call whose runner died."""
    if (output is not None) + (error is not None) + retry != 1:
        raise OperatorError("give exactly one of --output, --error and --retry")
    with _batches(settings) as batches:
        is_clean = batches.decide([call_id], "resolve", output=output, error=error, retry=retry)
    raise typer.Exit(int(not is_clean))


def _see_through(batches: "Batches", batch_id: str, output: Path | None, detach: bool) -> None:
    from tokentape.streams.jobs.client.batches import patiently
    from tokentape.streams.jobs.client.terminal import tell
    from tokentape.streams.jobs.client.views import watch_batch

    print(batch_id, flush=True)
    if not detach:
        is_clean = watch_batch(batches, batch_id)
        target = output or Path(f"{batch_id}.jsonl")
        patiently(lambda: batches.save_results(batch_id, target))
        tell(f"The results are in {target}")
        raise typer.Exit(int(not is_clean))
