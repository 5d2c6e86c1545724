"""Batches and parked calls, for people."""

import sys
import time
from collections.abc import Sequence
from datetime import datetime

import typer
from rich import progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tokentape.schemas.base import Json, OperatorError
from tokentape.streams.cli.terminal import print_json, printable
from tokentape.streams.jobs.client.batches import FINISHED, Batches, patiently
from tokentape.streams.jobs.client.terminal import tell

POLL_SECONDS = 0.5
LOG_SECONDS = 10.0
"""How often progress is told where there is no terminal to draw on."""
_FOLDED = ("created", "job", "what")
_PIPE_WIDTH = 200


def watch_batch(batches: Batches, batch_id: str) -> bool:
    """Wait for the batch's end, and say whether every line succeeded."""
    batch = batches.get(batch_id)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left  {task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        speed_estimate_period=120,
    )
    bar.disable = not bar.console.is_terminal
    task = bar.add_task("", total=batch["request_counts"]["total"], completed=_done(batch))
    tell_at = time.monotonic() + LOG_SECONDS
    try:
        with bar:
            while batch["status"] not in FINISHED:
                bar.update(task, completed=_done(batch), description=_remarks(batch))
                if bar.disable and time.monotonic() > tell_at:
                    tell_at += LOG_SECONDS
                    tell(f"{_summary(batch)} {_remarks(batch)}".rstrip())
                time.sleep(POLL_SECONDS)
                batch = patiently(lambda: batches.get(batch_id))
    except KeyboardInterrupt:
        tell(f"The batch goes on. `tokentape batch watch|results|cancel {batch_id}` reach it.")
        raise typer.Exit(130) from None
    if batch["errors"]:
        raise OperatorError(batch["errors"]["data"][0]["message"])
    tell(_summary(batch))
    return batch["status"] == "completed" and not batch["request_counts"]["failed"]


def _done(batch: Json) -> int:
    return int(batch["request_counts"]["completed"] + batch["request_counts"]["failed"])


def _remarks(batch: Json) -> str:
    failed, parked = batch["request_counts"]["failed"], batch["parked_calls"]
    remarks = [
        f"{failed} failed" if failed else "",
        f"{parked} calls wait for you: `tokentape batch parked`" if parked else "",
    ]
    return ", ".join(filter(None, remarks))


def _summary(batch: Json) -> str:
    counts, usage = batch["request_counts"], batch["usage"]
    return (
        f"{batch['status']}: {counts['completed']} of {counts['total']} lines done, "
        f"{counts['failed']} failed; "
        f"{usage['input_tokens']} tokens in, {usage['output_tokens']} out."
    )


def print_batches(batches: list[Json], as_json: bool) -> None:
    rows = [
        (
            batch["id"],
            batch["status"],
            f"{batch['request_counts']['completed']}/{batch['request_counts']['total']}",
            batch["request_counts"]["failed"],
            batch["parked_calls"],
            f"{datetime.fromtimestamp(batch['created_at']):%b %d %H:%M}",
        )
        for batch in batches
    ]
    _print(batches, ("batch", "status", "done", "failed", "parked", "created"), rows, as_json)


def print_parked(calls: list[Json], as_json: bool) -> None:
    rows = [
        (
            call["id"],
            "approval" if call["state"] == "approval_requested" else "unknown",
            call["custom_id"] or call["response_id"],
            f"{call['server_label']}: {call['name']} {call['arguments']}",
        )
        for call in calls
    ]
    _print(calls, ("call", "parked for", "job", "what"), rows, as_json)


def _print(
    items: list[Json], heads: Sequence[str], rows: Sequence[Sequence[object]], as_json: bool
) -> None:
    if as_json:
        for item in items:
            print_json(item)
    elif not items:
        tell("There are none.")
    else:
        # An id is there to be copied, and nobody should approve arguments that are cut off.
        columns = (Column(head, no_wrap=head not in _FOLDED, overflow="fold") for head in heads)
        table = Table(*columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*(Text(printable(str(cell))) for cell in row))
        Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table)
