"""Anthropic's Messages API."""

from orjson import Fragment, dumps

from tokentape.schemas.base import Failure, Json
from tokentape.schemas.ids import digest
from tokentape.streams.edge.errors import error_body, refusal
from tokentape.streams.edge.render.base import Item, Renderer, Step
from tokentape.streams.edge.render.responses import sse

_DELTAS = {
    "reasoning": (b"thinking_delta", b"thinking"),
    "content": (b"text_delta", b"text"),
    "call_args": (b"input_json_delta", b"partial_json"),
}
_PIECE = (
    b'id: %%d\nevent: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    b'"delta":{"type":"%s","%s":%%b},"sequence_number":%%d}\n\n'
)
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}


class MessagesRenderer(Renderer):
    def reply(self) -> Json:
        if self.failure:
            raise refusal(self.failure)
        return {**self._message(), **self._stop()}

    def interruption(self, failure: Failure, cursor: int) -> bytes:
        return sse({**error_body(failure, "messages"), "sequence_number": cursor})

    def _begin(self) -> list[bytes]:
        return [self._numbered("message_start", message=self._message()), b""]

    def _piece(self, item: Item, text: str, logprobs: list[Json] | None) -> bytes:
        number = len(self.events)
        return item.template % (number, dumps(text), number)

    def _word(self, step: Step, item: Item) -> bytes:
        index = item.position
        if step == "item_added":
            item.template = _PIECE % (index, *_DELTAS[item.kind])
            return self._numbered("content_block_start", index=index, content_block=_block(item))
        if step == "text_done" and item.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _block(item)["signature"]}
            return self._numbered("content_block_delta", index=index, delta=delta)
        return self._numbered("content_block_stop", index=index) if step == "item_done" else b""

    def _end(self) -> list[bytes]:
        number = len(self.events)
        if self.failure:
            return [b"id: %d\n" % number + self.interruption(self.failure, number)]
        return [
            self._numbered("message_delta", delta=self._stop(), usage=self._usage()),
            self._numbered("message_stop", ahead=1),
        ]

    def _numbered(self, kind: str, ahead: int = 0, **fields: object) -> bytes:
        number = len(self.events) + ahead
        return b"id: %d\n" % number + sse({"type": kind, **fields, "sequence_number": number})

    def _message(self) -> Json:
        return {
            "id": self.request["id"],
            "type": "message",
            "role": "assistant",
            "model": self.request["model"],
            "content": [_block(item) for item in self.items],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        reason = self.stop_reason(0)
        if reason == "stop" and (stop_string := self.stops[0]["stop_string"]):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage["input"] - self.usage["cached"],
            "cache_read_input_tokens": self.usage["cached"],
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage["output"],
        }


def _block(item: Item) -> Json:
    text = item.text
    if item.kind == "content":
        return {"type": "text", "text": text}
    if item.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and digest(text)}
    return {"type": "tool_use", "id": item.call_id, "name": item.name, "input": _input(item)}


def _input(call: Item) -> Fragment | Json:
    """A cut call shows no arguments at all, so that what there is of them cannot pass as whole."""
    return Fragment(call.text) if call.status == "completed" and call.pieces else {}
