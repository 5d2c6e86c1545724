"""Judges a run afterwards, from what clients saw and what the log holds.

The truth is a clean fold of that run's own tape, since a second generation may sample differently.

    lost        a client's numbers skip, or an ended response has no whole record
    duplicated  a client got a number twice, or the tape opens a turn twice
    reordered   a client's numbers go back
    divergent   one number has two payloads, in a history, on `deltas` or in a record
    phantom     an event has no standing token behind it
    torn        a call is left open, or something follows the ending
    stuck       an accepted request never ends, or a client never sees its end
    leaked      state outlives its response
    restarted   a takeover did not go on from the last logged token
    wrong       a response does not say what its script says, or ends in another way
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from tests.chaos.scripts import Script, unmarked
from tokentape.schemas.records import PieceKey
from tokentape.schemas.tokens import Checkpoint
from tokentape.streams.processor.fold import TapeFold


class Anomaly(NamedTuple):
    kind: str
    response: str
    detail: str


@dataclass
class History:
    """What one client saw of one response, across all its reconnects."""

    response: str
    client: str
    start: int = 0
    events: list[tuple[int, Any]] = field(default_factory=list)


@dataclass
class Evidence:
    accepted: dict[str, Script | None] = field(default_factory=dict)
    """A response with no script may say anything, but must not fail."""
    histories: list[History] = field(default_factory=list)
    tapes: list[list] = field(default_factory=list)
    """The entries of each partition, as are `deltas` and `records`."""
    deltas: list[list] = field(default_factory=list)
    records: list[list] = field(default_factory=list)
    held: set[str] = field(default_factory=set)
    """Responses that some role still had state for, after all was quiet."""


def values(entries):
    """Each readable entry's offset and value."""
    for entry in entries:
        try:
            value = orjson.loads(entry.value or b"")
        except ValueError:
            continue
        if isinstance(value, dict) and len(value) > 1:
            yield entry.offset, value


def standing_frames(tape):
    """The claim rule, written again so that a fault in the service's own reader shows."""
    claim = None
    for offset, value in values(tape):
        if value["type"] == "claim":
            claim = offset
        elif value["claim"] == claim:
            yield offset, {**value, "since": Checkpoint(*value["since"])}


class Truth:
    def __init__(self, tapes):
        self.deltas = defaultdict(list)
        self.texts = defaultdict(list)
        """By response, turn and choice."""
        self.anomalies = []
        self.takeovers = Counter()
        self.taken_over_in_call = set()
        self.fruitless = Counter()
        """Takeovers since the response's last token."""
        self._opened = set()
        for tape in tapes:
            fold = TapeFold()
            for offset, frame in standing_frames(tape):
                for entry in frame["entries"]:
                    self._note(entry)
                groups = orjson.loads(orjson.dumps(fold.apply(frame, offset)))
                for response, _, deltas in groups:
                    self.deltas[response] += deltas

    def _note(self, entry):
        match entry:
            case [response, turn, choice, position, _, texts, _]:
                logged = self.texts[response, turn, choice]
                if position != len(logged):
                    detail = f"token {position} follows {len(logged)} tokens"
                    self.anomalies.append(Anomaly("restarted", response, detail))
                logged += texts
                self.fruitless[response] = 0
            case {"type": "opened", "request": {"id": response, "turn": turn}}:
                if (response, turn) in self._opened:
                    self.anomalies.append(Anomaly("duplicated", response, f"turn {turn} on tape"))
                self._opened.add((response, turn))
            case {"type": "resumed", "id": response}:
                self.fruitless[response] += 1
                self.takeovers[response] += entry["opened"]
                if _open_calls(self.deltas.get(response, ())):
                    self.taken_over_in_call.add(response)


def check(evidence, tell=list, truth=None):
    """Every anomaly. `tell` turns a response's deltas into the events that its clients get."""
    truth = truth or Truth(evidence.tapes)
    found = list(truth.anomalies)
    for response, deltas in truth.deltas.items():
        found += _torn(response, deltas)
    for response, script in evidence.accepted.items():
        found += _outcome(response, script, truth)
    told = {}
    for history in evidence.histories:
        if history.response not in told:
            deltas = truth.deltas.get(history.response)
            told[history.response] = tell(deltas) if deltas else []
        found += check_history(history, told[history.response])
    found += _published(evidence.deltas, truth)
    found += _archived(evidence.records, truth)
    found += [
        Anomaly("leaked", response, "its state is still held")
        for response in sorted(evidence.held)
        if _has_ended(truth.deltas.get(response))
    ]
    return found


def check_history(history, events):
    def anomaly(kind, detail):
        return Anomaly(kind, history.response, f"{history.client}: {detail}")

    seen, highest = set(), history.start - 1
    for number, event in history.events:
        if number >= len(events):
            yield anomaly("phantom", f"event {number} of {len(events)}")
        elif event != events[number]:
            yield anomaly("divergent", f"event {number} is {event}, not {events[number]}")
        if number in seen:
            yield anomaly("duplicated", f"event {number}")
        elif number <= highest:
            yield anomaly("reordered", f"event {number} after {highest}")
        seen.add(number)
        highest = max(highest, number)
    if skipped := set(range(history.start, highest)) - seen:
        yield anomaly("lost", f"events {sorted(skipped)}")
    if highest < len(events) - 1:
        yield anomaly("stuck", f"got to event {highest} of {len(events)}")


def _has_ended(deltas):
    return bool(deltas) and deltas[-1][0] == "ended"


def _open_calls(deltas):
    calls = set()
    for kind, choice, index, _ in deltas:
        if kind == "call_start":
            calls.add((choice, index))
        elif kind == "call_end":
            calls.discard((choice, index))
    return calls


def _torn(response, deltas):
    if any(kind == "ended" for kind, *_ in deltas[:-1]):
        yield Anomaly("torn", response, "something follows the ending")
    if _has_ended(deltas) and _open_calls(deltas):
        yield Anomaly("torn", response, "a call is left open")


def _outcome(response, script, truth):
    if not _has_ended(deltas := truth.deltas.get(response)):
        yield Anomaly("stuck", response, "it never ends on the tape")
        return
    ending = deltas[-1][3]
    outcome = ending["error"]["code"] if "error" in ending else ending["status"]
    if script is None:
        if outcome not in ("completed", "incomplete"):
            yield Anomaly("wrong", response, f"it ends as {outcome}")
        return
    if outcome not in script.endings:
        yield Anomaly("wrong", response, f"it ends as {outcome}, not {sorted(script.endings)}")
    if outcome == "worker_crashed" and truth.fruitless[response] < 3:
        yield Anomaly("wrong", response, "it is blamed for crashes that the tape does not show")
    for turn, expected in enumerate(script.turns):
        for choice in range(script.choices):
            text = unmarked("".join(truth.texts.get((response, turn, choice), ())))
            if not (text == expected if outcome == "completed" else expected.startswith(text)):
                yield Anomaly("wrong", response, f"turn {turn} says {text!r}")


def _published(partitions, truth):
    """Repeats are fine on `deltas`, as long as they are the same."""
    published = defaultdict(dict)
    for entries in partitions:
        for _, frame in values(entries):
            for response, first, deltas in frame["groups"]:
                if first is not None:
                    published[response].update(enumerate(deltas, first))
                    yield from _compare(response, first, deltas, truth, "`deltas`")
    for response, deltas in published.items():
        yield from _torn(response, [deltas[number] for number in sorted(deltas)])


def _archived(partitions, truth):
    covered = defaultdict(set)
    for record in _records(partitions):
        response, first, deltas = record["id"], record["first"], record["deltas"]
        yield from _compare(response, first, deltas, truth, "its record")
        covered[response].update(range(first, first + len(deltas)))
        for choice, generation in enumerate(record["generations"]):
            turn = deltas[0][3]["request"]["turn"]
            if generation["texts"] != truth.texts.get((response, turn, choice), []):
                yield Anomaly("divergent", response, "its record has other tokens than the tape")
    for response, deltas in truth.deltas.items():
        is_due = _has_ended(deltas) and deltas[0][3]["request"]["archive"]
        if is_due and len(covered[response]) < len(deltas):
            yield Anomaly("lost", response, "it has no whole record")


def _records(partitions):
    pieces = {}
    for entry in (entry for entries in partitions for entry in entries if entry.value):
        key = PieceKey.decode(entry.key)
        pieces[key] = entry.value
        parts = [pieces.get(key._replace(piece=number)) for number in range(key.pieces)]
        if all(parts):
            yield orjson.loads(b"".join(parts))


def _compare(response, first, deltas, truth, where):
    expected = truth.deltas.get(response, [])[first : first + len(deltas)]
    if len(expected) < len(deltas):
        yield Anomaly("phantom", response, f"{where} has deltas from {first + len(expected)} on")
    if deltas[: len(expected)] != expected:
        yield Anomaly("divergent", response, f"{where} differs in the deltas from {first} on")
