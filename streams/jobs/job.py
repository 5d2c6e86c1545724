"""One response that the job runner looks after, as a pure fold of its deltas."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokentape.schemas.deltas import Delta, Ending, Opening
from tokentape.schemas.ids import digest
from tokentape.schemas.requests import Note, Submit

SETTLED = frozenset({"denied", "returned", "failed"})
_HASHED_ID = re.compile(r"call_[0-9a-f]{24}")


@dataclass(slots=True)
class Call:
    id: str
    key: str
    """Names it to runners, tools and people. Some formats number their ids, so those repeat."""
    tool: str
    arguments: str = ""
    status: str = "truncated"
    note: Note | None = None
    """The last one."""
    runner: str | None = None
    attempt: int = 0
    """How often it was meant to run."""
    is_checked: bool = False

    @property
    def state(self) -> str | None:
        return self.note.state if self.note else None

    @property
    def is_unanswered(self) -> bool:
        """Whether its runner has yet to say what became of it."""
        note = self.note
        return self.state == "dispatched" or bool(note and note.state == "unknown" and not note.by)

    def take(self, note: Note) -> None:
        if note.state == "dispatched":
            # Handing it back to the runner that went silent on it is no new attempt.
            is_resumed = self.state == "unknown" and self.is_unanswered and note.by == self.runner
            self.attempt += not is_resumed
            self.runner = note.by
        self.note = note


@dataclass(slots=True)
class Job:
    id: str
    request: Submit = field(init=False)
    """The current turn's."""
    deadline: float = math.inf
    deltas: list[Delta] = field(default_factory=list)
    turn_start: int = 0
    """The number of the current turn's first delta."""
    calls: list[Call] = field(default_factory=list)
    """The current turn's."""
    earlier_calls: int = 0
    notes: int = 0
    output_tokens: int = 0
    token_limit: int | None = None
    is_paused: bool = False
    has_side_effects: bool = False
    """Whether a call that is not safe to repeat was dispatched."""
    ending: Ending | None = None

    def extend(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            kind, _, index, value = delta
            if kind == "opened":
                self._open(value)
            elif kind == "ended":
                self.ending, self.is_paused = value, False
            elif self.request.hosted:
                if kind == "call_start":
                    call_id = value["id"]
                    self.calls.append(Call(call_id, call_key(self.id, call_id), value["name"]))
                elif kind == "call_args":
                    self.calls[index].arguments += value
                elif kind == "call_end":
                    self.calls[index].status = value["status"]
                elif kind == "paused":
                    self.is_paused, self.output_tokens = True, value["usage"]["output"]
                elif kind == "note":
                    self._take(Note.model_validate(value))
            self.deltas.append(delta)

    def text(self, kind: str) -> str:
        """The current turn's content or reasoning."""
        return "".join(delta[3] for delta in self.deltas[self.turn_start :] if delta[0] == kind)

    def _open(self, opening: Opening) -> None:
        self.request = Submit.model_validate(opening["request"])
        if not self.deltas:
            if rules := self.request.rules:
                self.deadline = opening["at"] + rules.max_seconds * 1000
            self.token_limit = self.request.chat.sampling.max_tokens
        self.turn_start = len(self.deltas)
        self.earlier_calls += len(self.calls)
        self.calls, self.is_paused = [], False

    def _take(self, note: Note) -> None:
        self.notes += 1
        repeatable = self.request.rules.repeatable if self.request.rules else []
        for call in self.calls:
            if call.id == note.call_id:
                call.take(note)
                self.has_side_effects |= call.attempt > 0 and call.tool not in repeatable


def call_key(response_id: str, call_id: str) -> str:
    is_unique = _HASHED_ID.fullmatch(call_id)
    return call_id if is_unique else f"call_{digest(response_id, call_id)[:24]}"
