"""The kinds of arguments that cannot stream until more of them is known."""

import orjson

from tokentape.parsers.json_types import value_type
from tokentape.parsers.rules.literals import MAX_DEPTH, escaped

MAX_UNNAMED = 1 << 20
MAX_ENCODED = 1 << 20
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


class EncodedArguments:
    """Arguments written as a JSON string, which only its end shows to hold an object."""

    def __init__(self, size: int = 0, text: str = "") -> None:
        self._size, self._parts = size, [text]

    def add(self, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_ENCODED:
            self._parts.clear()
        else:
            self._parts.append(text)

    def decode(self) -> str | None:
        """The JSON object that the string holds, if it holds one."""
        if self._size > MAX_ENCODED:
            return None
        try:
            json: str = orjson.loads(f'"{"".join(self._parts)}"').strip() or "{}"
            value = orjson.loads(json)
        except orjson.JSONDecodeError:
            return None
        return json if isinstance(value, dict) and _is_shallow(value) else None

    def to_data(self) -> tuple[int, str]:
        return self._size, "".join(self._parts)


def _is_shallow(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = [
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        ]
        level = [member for group in groups for member in group]
    return not any(isinstance(member, dict | list) for member in level)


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
            value = orjson.loads(whole)
            fits = value_type(value) & types and _is_shallow(value)
        except orjson.JSONDecodeError:
            fits = 0
        return whole.strip() if fits else f'"{escaped(whole)}"'

    def to_data(self) -> tuple[int, str]:
        return self._size, "".join(self._parts)
