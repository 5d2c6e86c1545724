"""The fold from deltas to numbered steps, which the three APIs share.

The steps are the events of the Responses API, the most detailed of the three. The others word the
same steps in their own way, or say nothing for some, so one number is a cursor in all of them.
An ending that takes several events numbers them on from the last step.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tokentape.schemas.base import Failure, Json
from tokentape.schemas.deltas import CallStart, Delta, Ending, Stop, Usage

Step = Literal[
    "item_added",
    "part_added",
    "text_done",
    "part_done",
    "arguments_done",
    "call_dispatched",
    "call_returned",
    "call_failed",
    "item_done",
]


@dataclass(slots=True, eq=False)
class Item:
    """A stretch of reasoning or content, a call, or a request to approve one."""

    kind: str
    """The kind of the deltas that extend it, or `approval`."""
    choice: int
    position: int
    status: str = "in_progress"
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    call_index: int = 0
    label: str | None = None
    """The runner's label, if the service runs this call."""
    result: str | None = None
    approval: int | None = None
    """The position of the item that asked to approve this call."""
    template: bytes = b""
    """The event for one more piece, with holes for the text and the number."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Renderer(ABC):
    def __init__(self, request: Json) -> None:
        self.request = request
        self.events: list[bytes] = []
        """Server-sent events by sequence number. Empty where this API has nothing to say."""
        self.counts: list[int] = []
        """For each delta, how many events there were after it."""
        self.call_events: set[int] = set()
        """The events that show a call in its final state."""
        self.items: list[Item] = []
        self.stops: dict[int, Stop] = {}
        self.usage = Usage(input=0, cached=0, output=0, reasoning=0)
        self.ending: Ending | None = None
        self._open: dict[int, Item] = {}
        self._hosted: dict[str, Item] = {}
        self._logprobs: dict[int, list[Json]] = {}
        """By choice, those that wait for the next piece of text."""

    @abstractmethod
    def reply(self) -> Json:
        """The whole response, for a client that does not stream."""

    @abstractmethod
    def interruption(self, failure: Failure, cursor: int) -> bytes:
        """The event that makes an SDK raise, when a stream cannot go on after `cursor`."""

    @abstractmethod
    def _begin(self) -> list[bytes]:
        """What brings the events to two."""

    @abstractmethod
    def _piece(self, item: Item, text: str, logprobs: list[Json] | None) -> bytes: ...

    @abstractmethod
    def _word(self, step: Step, item: Item) -> bytes: ...

    @abstractmethod
    def _end(self) -> list[bytes]: ...

    def feed(self, deltas: Iterable[Delta]) -> None:
        events = self.events
        for kind, choice, index, value in deltas:
            item = self._open.get(choice)
            if item is not None and item.kind == kind and not self._logprobs:
                item.pieces.append(value)
                events.append(self._piece(item, value, None))
            else:
                self._apply(kind, choice, index, value)
            self.counts.append(len(events))

    @property
    def failure(self) -> Failure | None:
        """Why the response did not run to its end, if it did not."""
        if self.ending is None or self.ending["status"] in ("completed", "incomplete"):
            return None
        if error := self.ending.get("error"):
            return Failure.model_validate(error)
        if self.ending["status"] == "cancelled":
            return Failure(status=409, code="cancelled", message="The response was cancelled.")
        return Failure(status=500, code="server_error", message="The response failed.")

    def has_cut_call(self, choice: int) -> bool:
        """Whether the client was handed a call that it must not run."""
        return any(
            item.kind == "call_args" and item.status == "incomplete" and item.label is None
            for item in self.items
            if item.choice == choice
        )

    def stop_reason(self, choice: int) -> str:
        """`length` is the only warning of a cut call that Chat and Messages clients heed."""
        if choice not in self.stops or self.has_cut_call(choice):
            return "length"
        return self.stops[choice]["reason"]

    def _apply(self, kind: str, choice: int, index: int, value: Any) -> None:
        match kind:
            case "reasoning" | "content" | "call_args":
                self._extend(kind, choice, value)
            case "logprobs":
                self._logprobs.setdefault(choice, []).extend(value)
            case "call_start" if value["name"]:  # One cut before its name is for the audit alone.
                self._start_call(choice, index, value)
            case "call_end":
                self._close(choice, whole=value["status"] == "complete")
            case "stopped":
                self.stops[choice] = value
                self._close(choice, whole=value["reason"] != "length")
            case "opened" if not self.counts:
                self.request = value["request"]
                self.usage["input"] = value["prompt_tokens"]
                self.events += self._begin()
            case "paused":
                self.usage = value["usage"]
                self._logprobs.clear()
            case "note":
                self._note(value)
            case "ended":
                self._finish(value)

    def _emit(self, item: Item, *steps: Step) -> None:
        for step in steps:
            if step == "item_done" and item.call_id:
                self.call_events.add(len(self.events))
            self.events.append(self._word(step, item))

    def _add(self, kind: str, choice: int) -> Item:
        self._close(choice, whole=True)
        item = self._open[choice] = Item(kind, choice, len(self.items))
        self.items.append(item)
        return item

    def _extend(self, kind: str, choice: int, text: str) -> None:
        item = self._open.get(choice)
        if item is None or item.kind != kind:
            item = self._add(kind, choice)
            self._emit(item, "item_added", "part_added")
        logprobs = self._logprobs.pop(choice, None)
        item.pieces.append(text)
        item.logprobs += logprobs or ()
        self.events.append(self._piece(item, text, logprobs))

    def _start_call(self, choice: int, index: int, call: CallStart) -> None:
        item = self._add("call_args", choice)
        item.call_id, item.name, item.call_index = call["id"], call["name"], index
        item.label = self.request.get("hosted", {}).get(item.name)
        self._emit(item, "item_added")

    def _close(self, choice: int, *, whole: bool) -> None:
        item = self._open.pop(choice, None)
        if item is None:
            return
        if item.kind != "call_args":
            self._emit(item, "text_done", "part_done")
        elif whole:
            self._emit(item, "arguments_done")
            if item.label is not None:
                self._hosted[item.call_id] = item
                return
        self._settle(item, "completed" if whole else "incomplete")

    def _settle(self, item: Item, status: str) -> None:
        item.status = status
        self._emit(item, "item_done")

    def _note(self, note: Json) -> None:
        call = self._hosted.get(note["call_id"])
        if call is None:
            return
        match note["state"]:
            case "approval_requested":
                call.approval = len(self.items)
                asking = replace(call, kind="approval", position=call.approval)
                self.items.append(asking)
                self._emit(asking, "item_added", "item_done")
            case "dispatched":
                call.status = "calling"
                self._emit(call, "call_dispatched")
            case "returned" | "failed" | "denied":
                del self._hosted[call.call_id]
                call.result = note_text(note)
                returned = note["state"] == "returned"
                self._emit(call, "call_returned" if returned else "call_failed")
                self._settle(call, "completed" if returned else "failed")

    def _finish(self, ending: Ending) -> None:
        for choice in list(self._open):
            self._close(choice, whole=False)
        for call in self._hosted.values():
            self._settle(call, "incomplete")
        self.ending, self.usage = ending, ending["usage"]
        self.events += self._end()


def note_text(note: Json) -> str:
    """What a hosted call came to."""
    text: str = note.get("text") or ""
    return f"The call was denied. {text}".strip() if note["state"] == "denied" else text


def literal(data: bytes) -> bytes:
    """These bytes, for use in a `%` template."""
    return data.replace(b"%", b"%%")
