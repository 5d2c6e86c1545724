"""One response in memory: its deltas so far, their renderings, and who listens."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from tokentape.schemas.base import Failure, Json
from tokentape.schemas.deltas import Delta, Ending
from tokentape.streams.edge.link import Subscriber
from tokentape.streams.edge.render import RENDERERS, Dialect
from tokentape.streams.edge.render.base import Renderer

AT_REST = frozenset(("ended", "paused", "note"))
"""After these deltas a response has ended, or waits for its tools."""


class Subject(NamedTuple):
    """Something of a tenant's that can be followed."""

    tenant: str
    kind: str
    """`response_id`, `conversation`, `batch`, `tool_calls` or `all`."""
    name: str = ""


class Transcript:
    def __init__(self, request: Json) -> None:
        self.id: str = request["id"]
        self.request = request
        """The `Submit` of the first turn."""
        self.subjects = self._subjects()
        """What it is part of. Its conversation comes first."""
        self.request_offset: int | None = None
        """Where it stands in `requests`, if this edge has seen it there."""
        self.deltas: list[Delta] = []
        self.offsets: list[int] = []
        """For each delta, the `end` of its frame."""
        self.ending: Ending | None = None
        self.lost: Failure | None = None
        """Why it will never go on, though it has not ended."""
        self.listeners: dict[Subscriber, None] = {}
        self._renderers: dict[Dialect, Renderer] = {}

    @property
    def conversation(self) -> str:
        """A chain of responses with no name goes by the id of its first."""
        return self.request.get("conversation") or self.id

    @property
    def is_retrievable(self) -> bool:
        return not self.lost and (self.request["store"] or not self.ending)

    @property
    def is_at_rest(self) -> bool:
        return self.deltas[-1][0] in AT_REST

    @property
    def refusal(self) -> Failure | None:
        """Why the worker would not begin it."""
        if self.ending and self.deltas[0][3]["refused"]:
            return Failure.model_validate(self.ending["error"])
        return None

    def rendered(self, dialect: Dialect) -> Renderer:
        """A rendering that is kept up to date, and that all subscribers share."""
        if dialect not in self._renderers:
            renderer = RENDERERS[dialect](self.request)
            renderer.feed(self.deltas)
            self._renderers[dialect] = renderer
        return self._renderers[dialect]

    def events_at(self, dialect: Dialect, offset: int) -> range:
        """The numbers of the events that one frame gave."""
        counts = self.rendered(dialect).counts
        first, end = bisect_left(self.offsets, offset), bisect_right(self.offsets, offset)
        return range(counts[first - 1] if first else 0, counts[end - 1] if end else 0)

    def never_had(self, dialect: Dialect, cursor: int) -> bool:
        """Whether it ended before this cursor. Its own API may number a few events more."""
        dialects = (dialect,) if dialect == "deltas" else (dialect, self.request["api"])
        return bool(self.ending) and all(cursor >= len(self.rendered(d).events) for d in dialects)

    def adopt(self, request: Json) -> None:
        """Of two requests with one id, take the one that the log chose."""
        self.request = request
        self.subjects = self._subjects()

    def extend(self, first: int | None, deltas: list[Delta], offset: int) -> None:
        held = len(self.deltas)
        if self.ending:
            return
        if first != held and first is not None:
            if first > held:
                raise LookupError(f"{self.id}: expected delta {held}, got {first}")
            if not (deltas := deltas[held - first :]):  # Its record came first.
                return
        if not held:
            self.adopt(deltas[0][3]["request"])
        self.deltas += deltas
        self.offsets += [offset] * len(deltas)
        if deltas[-1][0] == "ended":
            self.ending = deltas[-1][3]
        for renderer in self._renderers.values():
            renderer.feed(deltas)
        for listener in list(self.listeners):
            listener.advance()

    def interrupt(self, failure: Failure) -> None:
        for listener in list(self.listeners):
            listener.fail(failure)

    def drop_renderings(self) -> None:
        """Only once it has ended: a subscriber's rendering would no longer grow."""
        self._renderers.clear()

    def _subjects(self) -> list[Subject]:
        tenant = self.request["tenant"]
        subjects = [
            Subject(tenant, "conversation", self.conversation),
            Subject(tenant, "tool_calls"),
            Subject(tenant, "all"),
        ]
        if batch := self.request.get("batch"):
            subjects.append(Subject(tenant, "batch", batch))
        return subjects
