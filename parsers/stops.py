"""Stop strings, found in content however it is cut."""

from collections.abc import Iterable


class Stops:
    def __init__(self, strings: Iterable[str], held: str = "") -> None:
        self.strings = tuple(strings)
        self.held = held
        self.found: str | None = None
        self._initials = frozenset(string[0] for string in self.strings)

    def feed(self, piece: str) -> str:
        """The content that is certain to come before any stop string."""
        if not self.held and self._initials.isdisjoint(piece):
            return piece
        text = self.held + piece
        # The match that ends first wins, since that is the one that small pieces would meet.
        matches = [(at + len(s), at, s) for s in self.strings if (at := text.find(s)) >= 0]
        if matches:
            _, start, self.found = min(matches)
            self.held = ""
            return text[:start]
        start = min(_partial_start(text, string) for string in self.strings)
        self.held = text[start:]
        return text[:start]

    def release(self) -> str:
        held, self.held = self.held, ""
        return held


def _partial_start(text: str, string: str) -> int:
    start = text.find(string[0], max(len(text) - len(string) + 1, 0))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return len(text) if start < 0 else start
