"""Which call a client's tool result answers.

Most formats' call ids are unique. Some only count, as Kimi's `functions.NAME:0` does, and every
conversation repeats those. Such a call is also known by its arguments and the messages before it,
which the turn that brings the result repeats.
"""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b

import orjson

from tokentape.schemas.base import Json


class Handles:
    """Gives a call the same handle in the turn that made it and in any turn that answers it."""

    def __init__(self, request: Json, prompting: Json | None) -> None:
        pattern = prompting["format"].get("call_id", "{hash}") if prompting else "{hash}"
        self._tenant: str = request["tenant"]
        self._ids_repeat = "{hash}" not in pattern and "{id}" not in pattern
        self._history = blake2b()
        self.results: dict[bytes, str | None] = {}
        """The text of each result in the request, by its call's handle."""
        for handle, text in self._read(request["chat"]["messages"]):
            self.results.setdefault(handle, text)

    def of(self, call_id: str, arguments: str) -> bytes:
        """The handle of a call that follows the request's messages."""
        known_by = [self._tenant, call_id]
        if self._ids_repeat:
            known_by += [self._history.hexdigest(), _respelt(arguments)]
        return blake2b(orjson.dumps(known_by), digest_size=16).digest()

    def _read(self, messages: list[Json]) -> Iterator[tuple[bytes, str | None]]:
        made: dict[str, bytes] = {}
        for message in messages:
            if message["role"] == "tool" and (call_id := message.get("tool_call_id")):
                yield made.get(call_id) or self.of(call_id, ""), message.get("content")
            if self._ids_repeat:
                for call in message["tool_calls"]:
                    made[call["id"]] = self.of(call["id"], call["arguments"])
                self._history.update(orjson.dumps([message["role"], message.get("content") or ""]))


def _respelt(arguments: str) -> str:
    """A client may parse a call's arguments, and send them back in a spelling of its own."""
    with suppress(ValueError, TypeError):
        return orjson.dumps(orjson.loads(arguments), option=orjson.OPT_SORT_KEYS).decode()
    return arguments
