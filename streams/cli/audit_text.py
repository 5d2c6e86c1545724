"""The audit's replies, laid out for a terminal. All text goes through `_text`, never as markup."""

import json
import operator
from datetime import datetime
from itertools import takewhile
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokentape.schemas.audit import CallRow, ChoiceView, Difference, ResponseView, TurnView
from tokentape.schemas.base import Json
from tokentape.schemas.ledger import Checkpoint
from tokentape.streams.cli.terminal import printable

if TYPE_CHECKING:
    from tokentape.streams.audit.verify import Summary

_CELL_CHARACTERS = 200
_CONTEXT_CHARACTERS = 40
_PIPED_WIDTH = 160
_OUTCOME_STYLES = {
    "returned": "green",
    "approval_requested": "yellow",
    "unknown": "yellow",
    **dict.fromkeys(("failed", "denied", "truncated", "malformed"), "red"),
}


def _local_time(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_calls(calls: list[CallRow]) -> None:
    if not calls:
        print("No calls match.")
        return
    table = Table(show_lines=True, border_style="dim")
    table.add_column("Time, response, call", no_wrap=True)
    table.add_column("Tool and arguments", overflow="fold")
    table.add_column("Outcome", overflow="fold")
    for call in calls:
        span = "tokens {}:{}".format(*call["tokens"]) if call["tokens"] else ""
        table.add_row(
            _lines(
                _text(_local_time(call["at"])),
                _text(call["response_id"]),
                _text(call["call_id"], "dim"),
            ),
            _lines(_text(call["name"], "bold"), _cell(call["arguments"]), _text(span, "dim")),
            _lines(*_fate(call)),
        )
    _console().print(table)


def print_response(view: ResponseView) -> None:
    console, ending = _console(), view["ending"] or {"status": "in progress"}
    why = ending.get("error", {}).get("message") or ending.get("reason")
    _print_facts(
        console,
        {
            "Response": view["id"],
            "Accepted": _local_time(view["at"]),
            "API": view["api"],
            "Status": f"{ending['status']} ({why})" if why else ending["status"],
            "Batch": view["batch"],
            "Conversation": view["conversation"],
        },
    )
    for turn in view["turns"]:
        _print_turn(console, turn)
    if view["calls"]:
        _heading(console, "Calls")
        print_calls(view["calls"])


def print_differences(which: Json, differences: list[Difference]) -> None:
    console = _console()
    console.print(_text("{response_id}, turn {turn}, choice {choice}".format(**which), "bold"))
    for difference in differences:
        told, replayed = difference["told"], difference["replayed"]
        common = sum(takewhile(bool, map(operator.eq, told or "", replayed or "")))
        console.print(_text(f"  {difference['field']}"))
        for label, value, style in (("- told    ", told, "red"), ("+ replayed", replayed, "green")):
            console.print(_text(f"    {label} {_excerpt(value, common)}", style), soft_wrap=True)


def print_verified(summary: "Summary", last: Checkpoint) -> None:
    print(
        f"Verified: {count(summary.records, 'record')} and {count(summary.erasures, 'erasure')} "
        f"of tenant {printable(summary.tenant or '')}, signed {_local_time(last.at)}."
    )
    if last.unsealed:
        print(f"It lacks {count(last.unsealed, 'record')} that had not been sealed by then.")


def _print_turn(console: Console, turn: TurnView) -> None:
    if (prompting := turn["prompting"]) is None:
        return
    model, sampling = prompting["model"], prompting["sampling"]
    _heading(console, f"Turn {turn['turn']}")
    _print_facts(
        console,
        {
            "Model": f"{model['name']} ({model['engine']})",
            "Revision": model.get("revision"),
            "Template": model["template_digest"],
            "Format": prompting["format"]["name"],
            "Parser": f"version {prompting['parser_version']}",
            "Sampling": ", ".join(
                f"{name}={json.dumps(value)}"
                for name, value in sampling.items()
                if value not in ([], {})
            ),
            "Takeovers": ", ".join(map(_local_time, turn["takeovers"])) or "none",
        },
    )
    _heading(console, f"Prompt, {turn['prompt_tokens']} tokens")
    console.print(_text(prompting["prompt"]), soft_wrap=True)
    for number, choice in enumerate(turn["choices"]):
        _print_choice(console, choice, f" of choice {number}" if len(turn["choices"]) > 1 else "")


def _print_choice(console: Console, choice: ChoiceView, which: str) -> None:
    _heading(console, f"Raw output{which}, {len(choice['ids'])} tokens")
    tokens = [_text(text, "underline" if n % 2 else "") for n, text in enumerate(choice["texts"])]
    console.print(Text().join(tokens), soft_wrap=True)
    _heading(console, f"What clients were told{which}")
    told = choice["told"]
    facts = {"Reasoning": told["reasoning"], "Content": told["content"]}
    for index, call in enumerate(told["calls"]):
        facts[f"Call {index}"] = f"{call['name']} {call['arguments']} ({call['status']})"
    _print_facts(console, {**facts, "Finish": told["finish_reason"]})


def _fate(call: CallRow) -> list[Text]:
    lines = [_text(call["outcome"], _OUTCOME_STYLES.get(call["outcome"], ""))]
    if (approval := call["approval"]) and approval["state"] != "approval_requested":
        by = f" by {approval['by']}" if approval["by"] else ""
        reason = f": {approval['reason']}" if approval["reason"] else ""
        lines.append(_cell(f"{approval['state']}{by}{reason}"))
    if (result := call["result"]) and result["text"]:
        lines.append(_cell(result["text"]))
    for anomaly in call["anomalies"]:
        if anomaly["name"] != call["outcome"]:
            lines.append(
                _cell(": ".join(filter(None, (anomaly["name"], anomaly["detail"]))), "yellow")
            )
    return lines


def _excerpt(value: str | None, first_difference: int) -> str:
    if value is None:
        return "(absent)"
    start = max(0, first_difference - _CONTEXT_CHARACTERS)
    end = start + _CELL_CHARACTERS
    quoted = json.dumps(value[start:end], ensure_ascii=False)
    return f"{'...' if start else ''}{quoted}{'...' if end < len(value) else ''}"


def _print_facts(console: Console, facts: dict[str, str | None]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in facts.items():
        if value:
            grid.add_row(_text(name), _text(value))
    console.print(grid)


def _heading(console: Console, title: str) -> None:
    console.print(_text(f"\n{title}", "bold cyan"))


def _console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def _lines(*lines: Text) -> Text:
    return Text("\n").join(line for line in lines if line)


def _cell(text: str, style: str = "") -> Text:
    return _text(text if len(text) <= _CELL_CHARACTERS else f"{text[:_CELL_CHARACTERS]}...", style)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
