"""The two kinds of arguments that cannot stream until more of them is known."""

import orjson

from tokentape.parsers.json_types import value_type
from tokentape.parsers.rules.literals import escaped

MAX_UNNAMED = 1 << 20
MAX_TRIAL = 1 << 16


class UnnamedCall:
    """A call that gives its arguments first. Until its name comes, it may be only content."""

    def __init__(self, token: int, size: int = 0, raw: str = "", arguments: str = "") -> None:
        self.token, self._size, self._raw, self._arguments = token, size, [raw], [arguments]

    @property
    def too_long(self) -> bool:
        return self._size > MAX_UNNAMED

    @property
    def raw(self) -> str:
        return "".join(self._raw)

    @property
    def arguments(self) -> str:
        return "".join(self._arguments)

    def add(self, text: str, *, raw: bool) -> None:
        self._size += len(text) if raw else 0
        if self.too_long:
            self._raw, self._arguments = [], []
        else:
            (self._raw if raw else self._arguments).append(text)

    def to_data(self) -> tuple[int, int, str, str]:
        return self.token, self._size, self.raw, self.arguments


class TrialValue:
    """A raw value that starts like a container, where the schema also allows a string."""

    def __init__(self, size: int = 0, text: str = "") -> None:
        self._size, self._parts = size, [text]

    def add(self, text: str) -> str:
        """Returns the JSON that can be sent. Past the cap, the value is taken for a string."""
        if self._size > MAX_TRIAL:
            return escaped(text)
        self._size += len(text)
        self._parts.append(text)
        if self._size <= MAX_TRIAL:
            return ""
        whole, self._parts = "".join(self._parts), []
        return '"' + escaped(whole)

    def end(self, types: int) -> str:
        if self._size > MAX_TRIAL:
            return '"'
        whole = "".join(self._parts)
        try:
            fits = value_type(orjson.loads(whole)) & types
        except orjson.JSONDecodeError:
            fits = 0
        return whole.strip() if fits else f'"{escaped(whole)}"'

    def to_data(self) -> tuple[int, str]:
        return self._size, "".join(self._parts)
