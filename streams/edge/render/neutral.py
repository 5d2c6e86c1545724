"""The deltas themselves, one event each, for tools such as the console."""

from collections.abc import Iterable

from tokentape.schemas.base import Json
from tokentape.schemas.deltas import Delta
from tokentape.streams.edge.render.responses import ResponsesRenderer, sse


class NeutralRenderer(ResponsesRenderer):
    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self.events.clear()  # A queued response has no delta.

    def feed(self, deltas: Iterable[Delta]) -> None:
        for kind, choice, index, value in deltas:
            number = len(self.events)
            if kind == "opened":  # The salt is the audit's secret.
                value = {**value, "request": {**value["request"], "salt": None}}
            elif kind == "call_end":
                self.call_events.add(number)
            delta = (kind, choice, index, value)
            self.events.append(
                sse({"type": "response.delta", "delta": delta, "sequence_number": number})
            )
            self.counts.append(number + 1)
