"""A stretch of a tool loop between two requests for approval, as a response of its own."""

from tokentape.schemas.base import Json
from tokentape.streams.edge.render.base import Item, Step
from tokentape.streams.edge.render.responses import ResponsesRenderer, numbered


class LegRenderer(ResponsesRenderer):
    """Takes the response's deltas from its first, so its events keep the whole one's numbers."""

    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self._shown: dict[Item, int] = {}
        """Each with its position in this leg's output."""

    def begin_here(self) -> None:
        """Leave out all that was fed so far."""
        self._shown.clear()
        before, fields = len(self.events) - 2, {"response": self._response("in_progress")}
        self.events[:] = [
            *[b""] * before,
            numbered(before, "created", fields),
            numbered(before + 1, "in_progress", fields),
        ]

    def _piece(self, item: Item, text: str, logprobs: list[Json] | None) -> bytes:
        return super()._piece(item, text, logprobs) if item in self._shown else b""

    def _word(self, step: Step, item: Item) -> bytes:
        steps: list[Step] = [step]
        if item not in self._shown:
            if not self._is_due(step, item):
                return b""
            self._shown[item] = len(self._shown)
            if step != "item_added":
                is_whole = item.status != "incomplete"
                steps[:0] = ["item_added", "arguments_done"] if is_whole else ["item_added"]
        word = super()._word
        return b"".join(word(each, item) for each in steps)

    def _is_due(self, step: Step, item: Item) -> bool:
        """A call that needs approval belongs to the leg in which it is made or refused."""
        if item.kind != "call_args" or item.name not in self.request["rules"]["needs_approval"]:
            return True
        if step == "item_done":
            return item.approval is None
        return step in ("call_dispatched", "call_returned", "call_failed")

    def _address(self, item: Item) -> Json:
        return {**super()._address(item), "output_index": self._shown.get(item)}

    def _response(self, status: str) -> Json:
        return {**super()._response(status), "output": [*map(self._item, self._shown)]}


def one_by_one(events: list[bytes]) -> list[bytes]:
    """Under one number a leg may have no event, or several."""
    return [event + b"\n\n" for event in b"".join(events).split(b"\n\n")[:-1]]
