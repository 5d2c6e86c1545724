"""`tokentape audit`: search, inspect, replay, export and erase what the service has recorded."""

import re
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from tokentape.schemas.audit import LATEST_TIME, CallOutcome
from tokentape.schemas.base import Json, OperatorError
from tokentape.schemas.settings import ClientSettings
from tokentape.streams.cli.options import with_settings
from tokentape.streams.cli.terminal import print_json, printable

app = typer.Typer(
    help="Search, inspect, replay, export and erase recorded responses.", no_args_is_help=True
)

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _moment(text: str) -> int:
    try:
        if age := re.fullmatch(r"(\d{1,9})([smhdw])", text):
            seconds = time.time() - int(age[1]) * _UNIT_SECONDS[age[2]]
        else:
            seconds = datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        examples = "2h, 2027-01-31 or 2027-01-31T09:30Z"
        raise typer.BadParameter(f"{text!r} is not a time such as {examples}") from None
    return min(max(0, round(seconds * 1000)), LATEST_TIME)


ResponseId = Annotated[str, typer.Argument(metavar="ID", help="A response id, resp_...")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON Lines, for scripts.")]
Since = Annotated[
    int | None,
    typer.Option(
        parser=_moment, metavar="TIME", help="From this time: an age (2h, 7d) or ISO 8601."
    ),
]
Until = Annotated[
    int | None, typer.Option(parser=_moment, metavar="TIME", help="Before this time.")
]


@app.command()
@with_settings
def calls(
    settings: ClientSettings,
    tool: Annotated[str | None, typer.Option(help="The tool's name.")] = None,
    arg: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An argument, such as order.id=881. Repeatable."),
    ] = None,
    since: Since = None,
    until: Until = None,
    response: Annotated[str | None, typer.Option(help="A response id.")] = None,
    batch: Annotated[str | None, typer.Option(help="A batch id.")] = None,
    conversation: Annotated[str | None, typer.Option(help="A conversation id.")] = None,
    outcome: Annotated[str | None, typer.Option(help=", ".join(get_args(CallOutcome)))] = None,
    anomaly: Annotated[
        str | None, typer.Option(help="any, or a name such as breaks_schema or undeclared.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, help="The most calls to list. Default: 50; all with --json."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List tool calls, newest first."""
    from tokentape.streams.cli import audit_api, audit_text

    filters = _given(
        tool=tool,
        arg=arg,
        since=since,
        until=until,
        response=response,
        batch=batch,
        conversation=conversation,
        outcome=outcome,
        anomaly=anomaly,
    )
    if as_json:
        for call in audit_api.calls(settings, filters, limit or sys.maxsize):
            print_json(call)
        return
    limit = limit or 50
    found = list(audit_api.calls(settings, filters, limit + 1))
    audit_text.print_calls(found[:limit])
    if len(found) > limit:
        print("There are more: narrow the search, or raise --limit.", file=sys.stderr)


@app.command()
@with_settings
def show(settings: ClientSettings, response_id: ResponseId, as_json: AsJson = False) -> None:
    """Show a response: its prompt, raw tokens, what clients were told, and every version."""
    from tokentape.streams.cli import audit_api, audit_text

    view = audit_api.response(settings, "GET", response_id)
    (print_json if as_json else audit_text.print_response)(view)


@app.command()
@with_settings
def replay(
    settings: ClientSettings,
    response_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A response id.")
    ] = None,
    since: Since = None,
    until: Until = None,
    format: Annotated[
        str | None, typer.Option(help="A format's name or file. Default: the one that was used.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Parse recorded tokens again. Exits with 1 if that differs from what clients were told."""
    from tokentape.parsers import FormatError, load_format
    from tokentape.streams.audit import replay as replaying
    from tokentape.streams.cli import audit_api, audit_text

    period = _given(since=since, until=until)
    if bool(period) == (response_id is not None):
        raise typer.BadParameter("give either a response id, or --since or --until")
    replayed = differing = 0
    try:
        format_data = None if format is None else load_format(format).to_data()
        for record in audit_api.records(settings, response_id, period):
            for take in replaying.takes(record, format_data):
                found = replaying.replay(take)
                replayed, differing = replayed + 1, differing + bool(found)
                which = {
                    "response_id": record["id"],
                    "turn": take.request.turn,
                    "choice": take.choice,
                }
                if as_json:
                    print_json({**which, "same": not found, "differences": found})
                elif found:
                    audit_text.print_differences(which, found)
    except FormatError as error:
        raise OperatorError(str(error)) from None
    print(
        f"Replayed {audit_text.count(replayed, 'output')}: {replayed - differing:,} the same as "
        f"clients were told, {differing:,} different.",
        file=sys.stderr if as_json else sys.stdout,
    )
    raise typer.Exit(bool(differing))


@app.command()
@with_settings
def fixture(settings: ClientSettings, response_id: ResponseId) -> None:
    """Print a response as conformance cases, one line for each turn and choice."""
    from tokentape.streams.audit.fixture import cases
    from tokentape.streams.cli import audit_api

    records = audit_api.records(settings, response_id, {})
    found = [case for record in records for case in cases(record)]
    if not found:
        raise OperatorError(f"{response_id} generated nothing, so there is nothing to parse")
    for case in found:
        print_json(case)


@app.command()
@with_settings
def export(settings: ClientSettings) -> None:
    """Write all records to standard output as JSON Lines, hash-chained and signed."""
    from tokentape.streams.cli import audit_api

    _print_lines(audit_api.lines(settings, "/v1/audit/export"))


@app.command()
@with_settings
def key(settings: ClientSettings) -> None:
    """Print the public key that verifies exports. Keep it apart from them."""
    from tokentape.streams.cli import audit_api

    _print_lines(audit_api.lines(settings, "/v1/audit/key"))


@app.command()
def verify(
    file: Annotated[Path, typer.Argument(help="What `audit export` wrote.")],
    key: Annotated[Path, typer.Option(metavar="FILE", help="What `audit key` wrote.")],
    extends: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An earlier export, whose history this one must keep."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check an export, offline. Exits with 1 and names each fault if it was changed."""
    from tokentape.streams.audit.keys import public_keys
    from tokentape.streams.audit.verify import Verifier
    from tokentape.streams.cli import audit_text

    keys, earlier, faults = public_keys(key), None, 0
    for path in filter(None, (extends, file)):
        verifier = Verifier(keys, earlier)
        for fault in verifier.faults(_file_lines(path)):
            faults += 1
            if as_json:
                print_json({"file": str(path), "fault": fault})
            else:
                print(printable(f"{path}: {fault}"))
        if faults:
            raise OperatorError(f"{path} does not verify")
        earlier = verifier.summary.last
    summary = verifier.summary
    assert summary.last
    if as_json:
        counts = {"records": summary.records, "erasures": summary.erasures}
        print_json({"verified": True, "tenant": summary.tenant, **counts, **summary.last.to_json()})
    else:
        audit_text.print_verified(summary, summary.last)


@app.command()
@with_settings
def erase(settings: ClientSettings, response_id: ResponseId, as_json: AsJson = False) -> None:
    """Erase a response's content for good. Exports still verify, and show the erasure."""
    from tokentape.streams.cli import audit_api

    reply = audit_api.response(settings, "DELETE", response_id)
    if as_json:
        print_json(reply)
    else:
        print(f"Erased {response_id}.")


def _print_lines(lines: Iterator[bytes]) -> None:
    """Byte for byte, unless a terminal would get them."""
    if sys.stdout.isatty():
        lines = (printable(line.decode()).encode() for line in lines)
    sys.stdout.buffer.writelines(lines)
    sys.stdout.buffer.flush()


def _file_lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from file
    except OSError as error:
        raise OperatorError(f"cannot read {path}: {error.strerror}") from None


def _given(**options: Any) -> Json:
    return {name: value for name, value in options.items() if value is not None}
