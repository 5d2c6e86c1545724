"""Writing llguidance's Lark.

Two facts about llguidance shape everything here. A quoted literal never matches a special token,
so those are written by id. And its lexer takes the longest match and never backs up, so markup is
written in small lexemes, except where it competes with free text.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import orjson

from tokentape.parsers import templates
from tokentape.parsers.patterns import Pattern, escape

ANYTHING = "/(?s:.*)/"
_BLANKS = r"/[ \n]{1,5}/"
_FIELDS = {"{n}": "/[0-9]{1,4}/", "{id}": "/[a-zA-Z0-9]{9}/", "{word}": "/[a-z]{1,16}/"}


class GrammarError(ValueError):
    """A request asks for a constraint that cannot be enforced."""


def readable(name: str, pattern: Pattern) -> bool:
    """Whether the parser would read this name or key back as it is."""
    whole = len(name) <= templates.MAX_NAME and re.fullmatch(pattern.plain, name)
    return bool(whole) and name == name.strip() and not templates.PLACEHOLDER.search(name)


def quoted(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", "\\u007f")


class Lark:
    def __init__(self, special_tokens: Mapping[str, int], *, loose_space: bool) -> None:
        self._loose_space = loose_space
        self._special_tokens = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def finish(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start or quoted('')}", *self._lines, ""])

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Take back whatever was written if the block fails."""
        lines, names = len(self._lines), len(self._names)
        try:
            yield
        except Exception:
            del self._lines[lines:]
            self._names = dict(list(self._names.items())[:names])
            raise

    def name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or quoted('')}")

    def rule(self, body: str, options: str = "", prefix: str = "r") -> str:
        key = prefix + options, body
        if key not in self._names:
            self._names[key] = self.name(prefix)
            self.define(self._names[key] + (f"[{options}]" if options else ""), body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, prefix="T")

    def choice(self, options: Iterable[str]) -> str:
        distinct = [option.strip() or quoted("") for option in dict.fromkeys(options)]
        return distinct[0] if len(distinct) == 1 else self.rule(" | ".join(distinct))

    def literal(self, template: str, key: str = "") -> str:
        """Markup. `key` is the terminal for a `{key}` that has been left in it."""
        fields, symbols = _FIELDS | {"{key}": key}, []
        for part in self._special.split(template):
            if part in self._special_tokens:
                symbols.append(f"<[{self._special_tokens[part]}]>")
                continue
            for piece in templates.pieces(part):
                if self._loose_space and piece.isspace() and "\n" in piece:
                    symbols.append(f"({self.terminal(_BLANKS)})?")
                    continue
                parts = list(piece) if piece.isspace() else re.split(r"(\{\w+\})", piece)
                written = " ".join(fields.get(p) or quoted(p) for p in parts if p)
                whole = piece.isspace() or len(parts) == 1
                symbols.append(written if whole else self.terminal(written))
        return " ".join(symbols)

    def text(self, markers: Iterable[str] = (), regexes: Iterable[str] = ()) -> str:
        """Any text that spells none of these markers, and holds no match of these regexes."""
        banned = "|".join(dict.fromkeys([*map(escape, markers), *regexes]))
        return self.terminal(f"{ANYTHING} & ~/(?s:.*)(?:{banned})(?s:.*)/" if banned else ANYTHING)

    def split(self, template: str) -> tuple[str, str]:
        """The text that announces a template, if no special token does, and then the rest."""
        size = len(templates.leading(template)) + len(templates.lead(template))
        special = self._special.search(template)
        size = min(size, special.start()) if special else size
        return template[:size], template[size:]

    def after(self, text: str, announcement: str, budget: int | None = None) -> str:
        """Free text, up to and including the first part of what `split` gave."""
        lexeme = f"{text} {quoted(announcement)}" if announcement else text
        if not announcement.strip():  # A special token follows, which ends any lexeme.
            return self.rule(lexeme, f"max_tokens={budget}") if budget else self.terminal(lexeme)
        if budget is None:
            return self.rule(lexeme, "lazy")
        # llguidance ends a lexeme that runs out of tokens as if it had matched. So the lexeme that
        # includes the closer gives out one token before the one that the closer must follow.
        spent = f"{self.rule(text, f'max_tokens={budget}')} {self.literal(announcement)}"
        if budget == 1:
            return self.choice([spent, self.literal(announcement)])
        return self.choice([spent, self.rule(lexeme, f"lazy, max_tokens={budget - 1}")])

    def until(self, text: str, closer: str, budget: int | None = None) -> str:
        """Free text and its closer."""
        announcement, rest = self.split(closer)
        return f"{self.after(text, announcement, budget)} {self.literal(rest)}"
