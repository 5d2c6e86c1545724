"""`tokentape audit`: search, inspect, replay, export and erase what the service has recorded."""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from tokentape.schemas.audit import CallOutcome, CallRow
from tokentape.schemas.base import Json, OperatorError
from tokentape.schemas.records import Record
from tokentape.schemas.settings import ClientSettings
from tokentape.streams.cli.options import with_settings
from tokentape.streams.cli.terminal import printable

if TYPE_CHECKING:
    from tokentape.streams.audit.verify import Summary

app = typer.Typer(
    help="Search, inspect, replay, export and erase recorded responses.", no_args_is_help=True
)

_PAGE = 1000
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _moment(text: str) -> int:
    if age := re.fullmatch(r"(\d{1,9})([smhdw])", text):
        return max(0, int((time.time() - int(age[1]) * _UNIT_SECONDS[age[2]]) * 1000))
    with suppress(ValueError, OverflowError):
        return max(0, round(datetime.fromisoformat(text).timestamp() * 1000))
    raise typer.BadParameter(f"{text!r} is not a time such as 2h, 2027-01-31 or 2027-01-31T09:30Z")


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
        for call in _calls(settings, filters, limit or sys.maxsize):
            _print_json(call)
        return
    from tokentape.streams.cli.audit_text import print_calls

    limit = limit or 50
    found = list(_calls(settings, filters, limit + 1))
    print_calls(found[:limit])
    if len(found) > limit:
        print("There are more: narrow the search, or raise --limit.", file=sys.stderr)


@app.command()
@with_settings
def show(settings: ClientSettings, response_id: ResponseId, as_json: AsJson = False) -> None:
    """Show a response: its prompt, raw tokens, what clients were told, and every version."""
    from tokentape.streams.cli.audit_text import print_response
    from tokentape.streams.cli.client import connect

    with connect(settings) as client:
        view = client.get(_path(response_id)).json()
    (_print_json if as_json else print_response)(view)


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
    from tokentape.streams.cli.audit_text import print_differences

    period = _given(since=since, until=until)
    if bool(period) == (response_id is not None):
        raise typer.BadParameter("give either a response id, or --since or --until")
    replayed = differing = 0
    try:
        format_data = None if format is None else load_format(format).to_data()
        for record in _records(settings, response_id, period):
            for take in replaying.takes(record, format_data):
                found = replaying.replay(take)
                replayed, differing = replayed + 1, differing + bool(found)
                which = {
                    "response_id": record["id"],
                    "turn": take.request.turn,
                    "choice": take.choice,
                }
                if as_json:
                    _print_json({**which, "same": not found, "differences": found})
                elif found:
                    print_differences(which, found)
    except FormatError as error:
        raise OperatorError(str(error)) from None
    print(
        f"Replayed {_count(replayed, 'output')}: {replayed - differing:,} the same as clients "
        f"were told, {differing:,} different.",
        file=sys.stderr if as_json else sys.stdout,
    )
    raise typer.Exit(bool(differing))


@app.command()
@with_settings
def fixture(settings: ClientSettings, response_id: ResponseId) -> None:
    """Print a response as conformance cases, one line for each turn and choice."""
    from tokentape.streams.audit.fixture import cases

    found = [case for record in _records(settings, response_id, {}) for case in cases(record)]
    if not found:
        raise OperatorError(f"{response_id} generated nothing, so there is nothing to parse")
    for case in found:
        _print_json(case)


@app.command()
@with_settings
def export(settings: ClientSettings) -> None:
    """Write all records to standard output as JSON Lines, hash-chained and signed."""
    for line in _lines(settings, "/v1/audit/export", {}):
        sys.stdout.buffer.write(printable(line.decode()).encode() if sys.stdout.isatty() else line)


@app.command()
@with_settings
def key(settings: ClientSettings) -> None:
    """Print the public key that verifies exports. Keep it apart from them."""
    from tokentape.streams.cli.client import connect

    with connect(settings) as client:
        print(printable(client.get("/v1/audit/key").text), end="")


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

    keys, earlier, faults = public_keys(key), None, 0
    for path in filter(None, (extends, file)):
        verifier = Verifier(keys, earlier)
        for fault in verifier.faults(_file_lines(path)):
            faults += 1
            if as_json:
                _print_json({"file": str(path), "fault": fault})
            else:
                print(printable(f"{path}: {fault}"))
        if faults:
            raise OperatorError(f"{path} does not verify")
        earlier = verifier.summary.last
    _print_summary(verifier.summary, as_json)


@app.command()
@with_settings
def erase(settings: ClientSettings, response_id: ResponseId, as_json: AsJson = False) -> None:
    """Erase a response's content for good. Exports still verify, and show the erasure."""
    from tokentape.streams.cli.client import connect

    with connect(settings) as client:
        reply = client.delete(_path(response_id)).json()
    if as_json:
        _print_json(reply)
    else:
        print(f"Erased {printable(response_id)}.")


def _calls(settings: ClientSettings, filters: Json, limit: int) -> Iterator[CallRow]:
    from tokentape.streams.cli.client import connect

    with connect(settings) as client:
        while limit > 0:
            page = client.get(
                "/v1/audit/calls", params={**filters, "limit": min(limit, _PAGE)}
            ).json()
            yield from page["data"]
            limit -= len(page["data"])
            if page["next"] is None:
                return
            filters = {**filters, "after": page["next"]}


def _records(settings: ClientSettings, response_id: str | None, period: Json) -> Iterator[Record]:
    import orjson

    path = "/v1/audit/records" if response_id is None else f"{_path(response_id)}/records"
    return map(orjson.loads, _lines(settings, path, period))


def _lines(settings: ClientSettings, path: str, params: Json) -> Iterator[bytes]:
    from tokentape.streams.cli.client import connect

    with connect(settings) as client, client.stream("GET", path, params=params) as reply:
        pending: list[bytes] = []
        for chunk in reply.iter_bytes():
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                yield b"".join([*pending, end, b"\n"])
                pending.clear()
            pending.append(rest)


def _file_lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from file
    except OSError as error:
        raise OperatorError(f"cannot read {path}: {error.strerror}") from None


def _print_summary(summary: "Summary", as_json: bool) -> None:
    from tokentape.streams.cli.audit_text import local_time

    assert summary.last
    if as_json:
        counts = {"records": summary.records, "erasures": summary.erasures}
        _print_json(
            {"verified": True, "tenant": summary.tenant, **counts, **summary.last.to_json()}
        )
        return
    print(
        f"Verified: {_count(summary.records, 'record')} and {_count(summary.erasures, 'erasure')} "
        f"of tenant {printable(summary.tenant or '')}, signed {local_time(summary.last.at)}."
    )
    if unsealed := summary.last.unsealed:
        print(f"It lacks {_count(unsealed, 'record')} that had not been sealed by then.")


def _path(response_id: str) -> str:
    from tokentape.schemas.ids import place_of

    if not place_of(response_id):
        raise OperatorError(f"{response_id!r} is not a response id")
    return f"/v1/audit/responses/{response_id}"


def _given(**options: Any) -> Json:
    return {name: value for name, value in options.items() if value is not None}


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _print_json(value: Any) -> None:
    # All but ASCII is escaped, so this too is safe on a terminal.
    print(json.dumps(value))
