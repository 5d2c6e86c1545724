"""OpenAI's way to approve: the reply ends at the question, and a new request brings the answer.

The response itself stays open, with its one history. Each request is shown one leg of it. Legs
follow from the deltas alone, so a request that is sent again gets the same reply, from any edge.
"""

from collections import Counter
from typing import Any, NamedTuple

from tokentape.schemas.base import Failure
from tokentape.schemas.deltas import Delta, Ending, Usage
from tokentape.streams.edge.link import Link
from tokentape.streams.edge.render.leg import LegRenderer
from tokentape.streams.edge.transcript import Transcript

_AT_REST = {"approval_requested", "denied", "returned", "failed"}


class Stop(NamedTuple):
    """The first moment of a turn at which nothing but approval can move the loop on."""

    deltas: int
    """How many stand before it."""
    calls: frozenset[str]
    """The turn's hosted calls."""
    waiting: frozenset[str]
    at: int
    usage: Usage


class StopFinder:
    def __init__(self) -> None:
        self._count = 0
        self._hosted: dict[str, str] = {}
        self._states: dict[str, str | None] = {}
        self._pause: Any = None

    def take(self, delta: Delta) -> Stop | None:
        kind, _, _, value = delta
        self._count += 1
        if kind == "opened":
            self._hosted, self._states = value["request"]["hosted"], {}
        elif kind == "call_start" and value["name"] in self._hosted:
            self._states[value["id"]] = None
        elif kind == "paused":
            self._pause = value
        elif kind == "note" and value["call_id"] in self._states:
            self._states[value["call_id"]] = value["state"]
            return self._stop()
        return None

    def _stop(self) -> Stop | None:
        states, pause = self._states, self._pause
        waiting = frozenset(call for call in states if states[call] == "approval_requested")
        if not waiting or not _AT_REST.issuperset(states.values()):
            return None
        self._states = {}
        return Stop(self._count, frozenset(states), waiting, pause["at"], pause["usage"])


class Leg(Transcript):
    """Follows the whole response, from its start or from a stop, up to its next stop or its end."""

    def __init__(self, whole: Transcript, link: Link, after: Stop | None = None) -> None:
        super().__init__(whole.request)
        self.whole, self._link, self._stops = whole, link, StopFinder()
        self._used_before: Any = after.usage if after else {}
        renderer = self._renderers["responses"] = LegRenderer(whole.request)
        if after:
            self.extend(0, whole.deltas[: after.deltas], 0)
            renderer.begin_here()
            for delta in self.deltas:
                self._stops.take(delta)
        whole.listeners[self] = None
        link.subscribers.add(self)
        if whole.lost:
            self.fail(whole.lost)
        elif link.is_closed:
            self.stop()
        else:
            self.advance()

    def advance(self) -> None:
        deltas: list[Delta] = []
        for delta in self.whole.deltas[len(self.deltas) :]:
            deltas.append(self._ended(delta[3]) if delta[0] == "ended" else delta)
            if stop := self._stops.take(delta):
                ending = Ending(at=stop.at, status="completed", usage=stop.usage, while_paused=True)
                deltas.append(self._ended(ending))
                break
        if deltas:
            self.extend(len(self.deltas), deltas, 0)
        if self.ending:
            self.stop()

    def fail(self, failure: Failure) -> None:
        self.lost = failure
        self.interrupt(failure)
        self.stop()

    def stop(self) -> None:
        self.whole.listeners.pop(self, None)
        self._link.subscribers.discard(self)

    def _ended(self, ending: Ending) -> Delta:
        """The usage of a response's legs adds up to its own."""
        used: Counter[str] = Counter(dict(ending["usage"]))
        used.subtract(self._used_before)
        return ("ended", 0, 0, {**ending, "usage": dict(used)})
