"""Call markup inside reasoning, held back until it shows what it is.

If reasoning goes on or closes, the markup was a draft and is released as reasoning. If the model
stops right after it, it forgot to close its reasoning, and meant the calls.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

MAX_DRAFT = 1 << 20


class Reader(Protocol):
    """A parser that starts in content."""

    def feed(self, piece: str) -> list[tuple[str, int, str]]: ...
    def finish(self, reason: str) -> list[tuple[str, int, str]]: ...
    def declares(self, name: str) -> bool: ...
    def token_range(self, index: int) -> tuple[int, int]: ...
    @property
    def held(self) -> str: ...
    @property
    def in_malformed_call(self) -> bool: ...


class DraftedCall(NamedTuple):
    name: str
    arguments: str
    tokens: tuple[int, int]


class Draft:
    """The reader takes one character at a time, so its verdict cannot depend on the pieces."""

    def __init__(
        self, make_reader: Callable[[], Reader], pieces: Iterable[tuple[int, str]] = ()
    ) -> None:
        self._make_reader = make_reader
        self._reset()
        for token, text in pieces:
            self.feed(text, token)

    def _reset(self) -> None:
        self._reader = self._make_reader()
        self._characters: list[str] = []
        self._tokens: list[int] = []
        self._calls: list[tuple[str, list[str]]] = []

    def __bool__(self) -> bool:
        return bool(self._characters)

    @property
    def text(self) -> str:
        return "".join(self._characters)

    def pieces(self) -> Iterator[tuple[int, str]]:
        start = 0
        for end in range(1, len(self._tokens) + 1):
            if end == len(self._tokens) or self._tokens[end] != self._tokens[start]:
                yield self._tokens[start], "".join(self._characters[start:end])
                start = end

    def feed(self, text: str, token: int) -> str:
        """Take more reasoning, and return what has turned out to be no call."""
        released = ""
        for position, character in enumerate(text):
            self._characters.append(character)
            self._tokens.append(token)
            if self._accept(self._reader.feed(character)) and len(self._tokens) <= MAX_DRAFT:
                continue
            released += self._give_up()
            if not self:
                return released + text[position + 1 :]
        return released

    def _give_up(self) -> str:
        """Release everything but what may be the start of another call."""
        kept = self._reader.held.lstrip() if len(self._tokens) <= MAX_DRAFT else ""
        cut = max(len(self._tokens) - len(kept), 1)
        text, tokens = self.text, self._tokens
        self._reset()
        return text[:cut] + self.feed(text[cut:], tokens[cut]) if text[cut:] else text

    def _accept(self, events: list[tuple[str, int, str]]) -> bool:
        for kind, _, text in events:
            if kind == "call_start" and self._reader.declares(text):
                self._calls.append((text, []))
            elif kind == "call_args":
                self._calls[-1][1].append(text)
            elif not (text == "complete" if kind == "call_end" else text.isspace()):
                return False
        return not self._reader.in_malformed_call

    def calls(self) -> list[DraftedCall]:
        """The calls that the draft stands for, now that the model has stopped."""
        if not self._accept(self._reader.finish("stop")):
            return []
        calls = []
        for index, (name, arguments) in enumerate(self._calls):
            start, end = self._reader.token_range(index)
            tokens = self._tokens[start], self._tokens[end - 1] + 1
            calls.append(DraftedCall(name, "".join(arguments), tokens))
        return calls
