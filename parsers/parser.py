"""The incremental parser: one request's side of the machine."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import orjson

from tokentape.parsers import machine as op
from tokentape.parsers.buffers import EncodedArguments, TrialValue, UnnamedCall
from tokentape.parsers.catalog import load_format
from tokentape.parsers.drafts import Draft
from tokentape.parsers.format import Format
from tokentape.parsers.json_types import ANY, chosen_types
from tokentape.parsers.machine import ARGUMENTS, CONTENT, REASONING, Operation, State
from tokentape.parsers.packing import pack_format, unpack_format
from tokentape.parsers.patterns import CUT, MORE, STOPPED
from tokentape.parsers.prompt import opening
from tokentape.parsers.rules import machine_for
from tokentape.parsers.stops import Stops
from tokentape.parsers.tools import ToolChoice, Tools, ToolTypes, wants_json

PARSER_VERSION = 1

_SLICE = 512  # A long piece is read in slices, which keeps the work linear.
_START_MODES = {"start": "between", "after_reasoning": "between", "reasoning": "opened_reasoning"}

Event = tuple[str, int, str]


class CallFacts(NamedTuple):
    id: str
    tokens: tuple[int, int]  # The first token, and one past the last.
    marks: tuple[str, ...]


@dataclass(slots=True)
class _Call:
    name: str
    start: int
    end: int | None
    marks: list[str]


class Parser:
    """Turns a model's raw output into reasoning, content and tool calls, piece by piece.

    Events are `(kind, index, text)`. However the text is cut, and wherever the parser is saved
    and restored, they add up to the same message. Each `feed` counts as one token.
    """

    __slots__ = (
        "_call_count",
        "_call_seed",
        "_calls",
        "_direct",
        "_draft",
        "_encoded",
        "_fed",
        "_first_call",
        "_format",
        "_has_complete_call",
        "_index",
        "_json_answer",
        "_keys",
        "_machine",
        "_node",
        "_reads_calls",
        "_reasoned",
        "_reasoning_since",
        "_stops",
        "_tools",
        "_trial",
        "_unnamed",
        "finish_reason",
        "stopped_by",
    )

    def __init__(
        self,
        format: str | Format,
        *,
        prompt: str = "",
        tools: Tools | None = None,
        tool_choice: ToolChoice = "auto",
        response_format: Mapping[str, Any] | None = None,
        stop: str | Iterable[str] | None = (),
        call_seed: str = "",
        first_call: int = 0,
    ) -> None:
        self._format = format = load_format(format)
        self._reads_calls = bool(tools) and tool_choice != "none"
        self._json_answer = wants_json(response_format)
        self._machine = machine_for(format, self._reads_calls, self._json_answer)
        place, region, framing = opening(format, prompt)
        mode = _START_MODES.get(place, place)
        self._node = self._machine.node(State(mode, region, framing=framing))
        self._tools = ToolTypes(tools if self._reads_calls else None)
        strings = [stop] if isinstance(stop, str) else stop or ()
        self._stops = Stops(kept) if (kept := [string for string in strings if string]) else None
        self._call_seed, self._first_call = call_seed, first_call

        self._fed = self._reasoned = self._call_count = 0
        self._reasoning_since = 0 if place == "reasoning" else None
        self._calls: dict[int, _Call] = {}
        self._keys: list[str] = []  # The declared parameters that the open call has given.
        self._has_complete_call = False
        self._draft: Draft | None = None
        self._unnamed: UnnamedCall | None = None
        self._encoded: EncodedArguments | None = None
        self._trial: TrialValue | None = None
        self._direct, self._index = "", 0  # Text of this kind needs no attention from here.
        self.finish_reason: str | None = None
        self.stopped_by: str | None = None

    def feed(self, piece: str) -> list[Event]:
        self._fed += 1
        try:
            self._node, kind, text, operations = self._node[piece]
        except KeyError:
            return self._feed_unseen(piece)
        if kind is self._direct:
            return [(kind, self._index, text)]
        return self._apply(operations, []) if operations else []

    def finish(self, reason: str) -> list[Event]:
        """End the output: "stop" if the model ended it, "length" if something else did."""
        if reason not in ("stop", "length"):
            raise ValueError(f'the reason must be "stop" or "length", not {reason!r}')
        if self.finish_reason:
            return []
        sentinel = STOPPED if reason == "stop" else CUT
        self._node, _, _, operations = self._machine.finish(self._node, sentinel)
        events = self._apply(operations, [], sentinel)
        if self._draft and reason == "stop":
            self._promote(self._draft, events)
        self._end_reasoning(self._fed, events)
        self._release_content(events)
        self._node = self._machine.node(State("stopped"))
        if reason == "length" and self.stopped_by is None:
            self.finish_reason = "length"
        else:
            self.finish_reason = "tool_calls" if self._has_complete_call else "stop"
        return events

    @property
    def reasoning_tokens(self) -> int:
        """How many tokens were reasoning so far, its markers included."""
        since = self._reasoning_since
        return self._reasoned + (0 if since is None else self._fed - since)

    def call(self, index: int) -> CallFacts:
        """What is known of a call. A snapshot keeps this for the latest call only."""
        call = self._calls[index]
        number = self._first_call + index
        digest = hashlib.sha256(f"{self._call_seed}:{number}".encode()).hexdigest()
        call_id = self._format.call_id.replace("{hash}", digest[:24])
        call_id = call_id.replace("{id}", _alphanumeric(digest)).replace("{n}", str(number))
        call_id = call_id.replace("{name}", call.name)
        return CallFacts(call_id, self.token_range(index), tuple(call.marks))

    def token_range(self, index: int) -> tuple[int, int]:
        call = self._calls[index]
        return call.start, self._fed if call.end is None else call.end

    def declares(self, name: str) -> bool:
        return name in self._tools

    @property
    def held(self) -> str:
        """The text that waits to be told from a marker."""
        state: State = self._node[None]
        return state.held

    @property
    def in_malformed_call(self) -> bool:
        state: State = self._node[None]
        return state.mode == "malformed"

    def snapshot(self) -> bytes:
        typed = any(form.parameter for form in self._format.calls)
        latest = self._call_count - 1
        fields = {
            "version": PARSER_VERSION,
            "format": pack_format(self._format),
            "json_answer": self._json_answer or None,
            "state": tuple(self._node[None]),
            "tools": self._tools.pack(with_parameters=typed) if self._reads_calls else None,
            "counts": (self._fed, self._reasoned, self._reasoning_since, self._call_count),
            "ids": (self._call_seed, self._first_call),
            "call": self._calls.get(latest),
            "keys": self._keys or None,
            "complete": self._has_complete_call or None,
            "stops": self._stops and (self._stops.strings, self._stops.held),
            "draft": list(self._draft.pieces()) if self._draft else None,
            "unnamed": self._unnamed and self._unnamed.to_data(),
            "encoded": self._encoded and self._encoded.to_data(),
            "trial": self._trial and self._trial.to_data(),
            "stopped_by": self.stopped_by,
            "finish_reason": self.finish_reason,
        }
        return orjson.dumps({key: value for key, value in fields.items() if value is not None})

    @classmethod
    def restore(cls, snapshot: bytes) -> Self:
        saved = orjson.loads(snapshot)
        if (version := saved.get("version")) != PARSER_VERSION:
            raise ValueError(f"the snapshot is of parser version {version}, not {PARSER_VERSION}")
        self = cls(unpack_format(saved["format"]))
        self._json_answer = saved.get("json_answer", False)
        *state, ages = saved["state"]
        tools = ToolTypes.unpack(saved["tools"]) if "tools" in saved else None
        self._resume(State._make([*state, tuple(ages)]), tools)
        self._fed, self._reasoned, self._reasoning_since, self._call_count = saved["counts"]
        self._call_seed, self._first_call = saved["ids"]
        if "call" in saved:
            self._calls[self._call_count - 1] = _Call(**saved["call"])
        self._keys = saved.get("keys", [])
        self._has_complete_call = saved.get("complete", False)
        self._stops = Stops(*saved["stops"]) if "stops" in saved else None
        self._draft = Draft(self._content_reader, saved["draft"]) if "draft" in saved else None
        self._unnamed = UnnamedCall(*saved["unnamed"]) if "unnamed" in saved else None
        self._encoded = EncodedArguments(*saved["encoded"]) if "encoded" in saved else None
        self._trial = TrialValue(*saved["trial"]) if "trial" in saved else None
        self.stopped_by, self.finish_reason = saved.get("stopped_by"), saved.get("finish_reason")
        return self

    def _resume(self, state: State, tools: ToolTypes | None) -> None:
        if tools is not None:
            self._tools, self._reads_calls = tools, True
        self._machine = machine_for(self._format, self._reads_calls, self._json_answer)
        self._node = self._machine.node(state)

    def _content_reader(self) -> "Parser":
        reader = Parser(self._format)
        reader._resume(State("content"), self._tools)
        return reader

    def _feed_unseen(self, piece: str) -> list[Event]:
        self._node, _, _, operations = self._machine.next_token(self._node, piece[:_SLICE])
        events = self._apply(operations, [])
        for start in range(_SLICE, len(piece), _SLICE):
            step = self._machine.same_token(self._node, piece[start : start + _SLICE])
            self._node = step[0]
            self._apply(step[3], events)
        return events

    def _apply(
        self, operations: tuple[Operation, ...], events: list[Event], sentinel: str = MORE
    ) -> list[Event]:
        while True:
            answer = None
            for code, text, number in operations:
                if code is ARGUMENTS and self._unnamed is None:
                    self._direct = code
                    self._index = index = self._call_count - 1
                    events.append((code, index, text))
                elif code is CONTENT:
                    self._content(text, events)
                elif code is REASONING:
                    self._reasoning(text, self._fed - 1, events)
                elif code is op.START:
                    self._start_call(text, self._fed - 1 - number, events)
                elif code is op.END and self._unnamed is None:
                    self._end_call(text, self._fed - number, events)
                elif code is op.ASK_TYPES:
                    answer = self._types_of(text, number)
                else:
                    answer = self._apply_rare(code, text, number, events)
                if self.stopped_by is not None:
                    self._node = self._machine.node(State("stopped"))
                    return events
            if answer is None:
                return events
            self._node, _, _, operations = self._machine.answer(self._node, answer, sentinel)

    def _apply_rare(self, code: str, text: str, number: int, events: list[Event]) -> int | None:
        if code is op.THINK:
            self._reasoning_since = self._fed - 1 - number
        elif code is op.THOUGHT:
            self._end_reasoning(self._fed - number, events)
        elif code is op.DRAFT:
            self._draft, self._direct = self._draft or Draft(self._content_reader), ""
            self._reasoning(text, self._fed - 1 - number, events)
        elif code is op.ASK_KEY:
            return int(text in self._open_call_types() and text not in self._keys)
        elif code is op.ASK_TOOL:
            return int(text in self._tools)
        elif code is op.ENCODED:
            self._encoded = self._encoded or EncodedArguments()
            self._encoded.add(text)
        elif code is op.ASK_DECODED:
            return self._decode_arguments(events)
        elif code is op.TRIAL or code is op.TRIED:
            self._try_value(code, text, number, events)
        elif code is op.UNNAMED:
            self._unnamed, self._direct = UnnamedCall(self._fed - 1 - number), ""
        elif self._unnamed:
            self._apply_unnamed(self._unnamed, code, text, number, events)
        return None

    def _reasoning(self, text: str, token: int, events: list[Event]) -> None:
        if self._draft is None:
            self._direct, self._index = REASONING, 0
        else:
            text = self._draft.feed(text, token)
            self._draft = self._draft or None
        if text:
            events.append((REASONING, 0, text))

    def _end_reasoning(self, end: int, events: list[Event]) -> None:
        if self._draft:
            events.append((REASONING, 0, self._draft.text))
            self._draft = None
        if self._reasoning_since is not None:
            self._reasoned += end - self._reasoning_since
            self._reasoning_since = None

    def _promote(self, draft: Draft, events: list[Event]) -> None:
        for name, arguments, (start, end) in draft.calls():
            self._draft = None
            self._end_reasoning(start, events)
            self._start_call(name, start, events)
            self._calls[self._call_count - 1].marks.append("in_unclosed_reasoning")
            events.append((ARGUMENTS, self._call_count - 1, arguments))
            self._end_call("complete", end, events)

    def _content(self, text: str, events: list[Event]) -> None:
        if self._stops is None:
            self._direct, self._index = CONTENT, 0
        else:
            text = self._stops.feed(text)
            self.stopped_by = self._stops.found
        if text:
            events.append((CONTENT, 0, text))

    def _release_content(self, events: list[Event]) -> None:
        if self._stops and self._stops.held:
            events.append((CONTENT, 0, self._stops.release()))

    def _start_call(self, name: str, token: int, events: list[Event]) -> None:
        if self._stops:
            self._release_content(events)
        index, is_undeclared = self._call_count, name and name not in self._tools
        self._calls[index] = _Call(name, token, None, ["undeclared"] if is_undeclared else [])
        self._call_count, self._direct = index + 1, ""
        events.append(("call_start", index, name))

    def _end_call(self, status: str, end: int, events: list[Event]) -> None:
        index = self._call_count - 1
        call = self._calls[index]
        if "too_long" in call.marks:
            status = "malformed"
        call.end = end
        if status == "complete":
            self._has_complete_call = True
        else:
            call.marks.append(status)
        self._keys, self._trial, self._encoded = [], None, None
        events.append(("call_end", index, status))

    def _open_call_types(self) -> dict[str, int]:
        return self._tools.of(self._calls[self._call_count - 1].name)

    def _types_of(self, key: str, hint: int) -> int:
        types = self._open_call_types()
        if key not in types:
            return chosen_types(types.get("", ANY), hint)
        if key not in self._keys:
            self._keys.append(key)
        return chosen_types(types[key], hint)

    def _decode_arguments(self, events: list[Event]) -> int:
        arguments, self._encoded = (self._encoded or EncodedArguments()).decode(), None
        if arguments:
            self._apply(((ARGUMENTS, arguments, 0),), events)
        return int(arguments is not None)

    def _try_value(self, code: str, text: str, types: int, events: list[Event]) -> None:
        trial = self._trial or TrialValue()
        self._trial = trial if code is op.TRIAL else None
        if json := trial.add(text) if code is op.TRIAL else trial.end(types):
            events.append((ARGUMENTS, self._call_count - 1, json))

    def _apply_unnamed(
        self, call: UnnamedCall, code: str, text: str, age: int, events: list[Event]
    ) -> None:
        if code is op.RAW or code is ARGUMENTS:
            call.add(text, raw=code is op.RAW)
            return
        self._unnamed = self._encoded = None
        if call.too_long:
            self._start_call(text if code is op.NAME else "", call.token, events)
            self._calls[self._call_count - 1].marks.append("too_long")
            if code is op.END:
                self._end_call(text, self._fed - age, events)
        elif code is op.NAME:
            self._start_call(text, call.token, events)
            events.append((ARGUMENTS, self._call_count - 1, call.arguments))
        elif text == "truncated":
            self._start_call("", call.token, events)
            self._end_call(text, self._fed, events)
        else:
            self._content(call.raw, events)


def _alphanumeric(digest: str) -> str:
    """Nine letters and digits, which is all that Mistral's templates accept."""
    alphabet = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
    return "".join(alphabet[byte % len(alphabet)] for byte in bytes.fromhex(digest[:18]))
