"""Checks that need no server."""

import os
from pathlib import Path
from typing import NamedTuple

from tokentape.schemas.base import Failure, OperatorError, Refusal
from tokentape.schemas.files import MAX_FILE_BYTES
from tokentape.schemas.jobs import Endpoint
from tokentape.streams.jobs.batch_lines import draft_of
from tokentape.streams.jobs.client.terminal import tell
from tokentape.streams.jobs.hosting import check_hosting
from tokentape.streams.jobs.lines import BadFile, InputFile, Line


class Checked(NamedTuple):
    endpoint: Endpoint | None
    good: int
    bad: int


def check_file(path: Path, shown: int = 10) -> Checked:
    """Names the first bad lines. Whether models and labels exist, only the server can say."""
    good, faults = 0, []
    try:
        with path.open("rb") as source:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise OperatorError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB: split it")
            for line in (file := InputFile(source)):
                if failure := line.failure or _failure(file.endpoint, line):
                    faults.append(f"{path}:{line.number}: {failure.message}")
                else:
                    good += 1
    except BadFile as error:
        raise OperatorError(f"{path}: {error}") from None
    except OSError as error:
        raise OperatorError(f"cannot read {path}: {error.strerror or error}") from None
    for fault in faults[:shown]:
        tell(fault)
    if len(faults) > shown:
        tell(f"{len(faults) - shown} more lines are bad: `tokentape batch check` lists them all.")
    return Checked(file.endpoint, good, len(faults))


def _failure(endpoint: Endpoint | None, line: Line) -> Failure | None:
    assert endpoint
    try:
        if draft_of(endpoint, line.body).mcp:
            check_hosting(line.body)
    except Refusal as refusal:
        return refusal.failure
    return None


def check_output(output: Path | None, source: Path | None = None) -> None:
    """Find out now, rather than after a night's work. With no output, results go in this folder."""
    if output is None:
        if not os.access(".", os.W_OK):
            raise OperatorError("cannot write in this folder: say where with --output")
        return
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise OperatorError(f"cannot write to {output}")
    if source and source.exists() and output.exists() and output.samefile(source):
        raise OperatorError(f"the results would overwrite the input, {source}")
