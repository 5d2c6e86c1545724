"""OpenAI's Chat Completions API.

Many clients of it read nothing but `data:` lines, so the cursor is a field of each chunk.
"""

import re
from collections.abc import Iterable, Iterator

from orjson import dumps

from tokentape.schemas.base import Failure, Json
from tokentape.streams.edge.errors import error_body, refusal
from tokentape.streams.edge.render.base import Item, Renderer, Step, literal

_CURSOR = re.compile(rb'"sequence_number":(\d+)}\n')


def with_ids(events: Iterable[bytes]) -> Iterator[bytes]:
    """The chunks with `id:` lines too, without which an EventSource would start over for ever."""
    return (_CURSOR.sub(rb"\g<0>id: \1\n", event) for event in events)


class ChatRenderer(Renderer):
    def reply(self) -> Json:
        if self.failure:
            raise refusal(self.failure)
        return {
            **self._head("chat.completion"),
            "choices": [self._choice(choice) for choice in self._choices],
            "usage": self._usage(),
        }

    def interruption(self, failure: Failure, cursor: int) -> bytes:
        return b"data: %s\n\n" % dumps({**error_body(failure, "chat"), "sequence_number": cursor})

    @property
    def _choices(self) -> range:
        return range(self.request["chat"]["choices"])

    @property
    def _reasoning_field(self) -> str:
        return str(self.request["echo"].get("reasoning_field", "reasoning"))

    def _begin(self) -> list[bytes]:
        first, *others = [_entry(choice, {"role": "assistant"}) for choice in self._choices]
        return [self._chunk(0, [first]), self._chunk(1, others) if others else b""]

    def _piece(self, item: Item, text: str, logprobs: list[Json] | None) -> bytes:
        if logprobs:
            entry = _entry(item.choice, self._delta(item, text), logprobs)
            return self._chunk(len(self.events), [entry])
        return item.template % (dumps(text), len(self.events))

    def _word(self, step: Step, item: Item) -> bytes:
        if step != "item_added":
            return b""
        entry = _entry(item.choice, self._delta(item, ""))
        chunk = dumps({**self._head("chat.completion.chunk"), "choices": [entry]})
        before, _, after = literal(chunk[:-1]).rpartition(b'""')
        item.template = b'data: %s%%b%s,"sequence_number":%%d}\n\n' % (before, after)
        if item.kind != "call_args":
            return b""
        entry["delta"] = {"tool_calls": [{"index": item.call_index, **_call(item)}]}
        return self._chunk(len(self.events), [entry])

    def _end(self) -> list[bytes]:
        number = len(self.events)
        if self.failure:
            return [self.interruption(self.failure, number)]
        # A chunk for each, since some clients only look at `choices[0]`.
        last = [
            self._chunk(number + n, [_entry(n, {}, self._logprobs.get(n), self.stop_reason(n))])
            for n in self._choices
        ]
        if self.request["echo"].get("include_usage"):
            last.append(self._chunk(number + len(last), [], usage=self._usage()))
        last[-1] += b"data: [DONE]\n\n"
        return last

    def _chunk(self, number: int, choices: list[Json], **fields: object) -> bytes:
        chunk = {**self._head("chat.completion.chunk"), "choices": choices, **fields}
        return b"data: %s\n\n" % dumps({**chunk, "sequence_number": number})

    def _head(self, kind: str) -> Json:
        request = self.request
        created = request["at"] // 1000
        return {"id": request["id"], "object": kind, "created": created, "model": request["model"]}

    def _delta(self, item: Item, text: str) -> Json:
        if item.kind == "call_args":
            return {"tool_calls": [{"index": item.call_index, "function": {"arguments": text}}]}
        return {self._reasoning_field if item.kind == "reasoning" else "content": text}

    def _choice(self, choice: int) -> Json:
        items = [item for item in self.items if item.choice == choice]
        calls = [_call(item) for item in items if item.kind == "call_args"]
        content = "".join(item.text for item in items if item.kind == "content")
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning := "".join(item.text for item in items if item.kind == "reasoning"):
            message[self._reasoning_field] = reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = [entry for item in items for entry in item.logprobs]
        logprobs += self._logprobs.get(choice, ())
        return {
            "index": choice,
            "message": message,
            "logprobs": {"content": logprobs} if logprobs else None,
            "finish_reason": self.stop_reason(choice),
        }

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage["input"],
            "completion_tokens": usage["output"],
            "total_tokens": usage["input"] + usage["output"],
            "prompt_tokens_details": {"cached_tokens": usage["cached"]},
            "completion_tokens_details": {"reasoning_tokens": usage["reasoning"]},
        }


def _entry(
    choice: int, delta: Json, logprobs: list[Json] | None = None, reason: str | None = None
) -> Json:
    entry = {"index": choice, "delta": delta, "finish_reason": reason}
    return {**entry, "logprobs": {"content": logprobs}} if logprobs else entry


def _call(item: Item) -> Json:
    function = {"name": item.name, "arguments": item.text}
    return {"id": item.call_id, "type": "function", "function": function}
