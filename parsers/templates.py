"""The marker templates of a format, such as `<function={name}>\\n`, read as patterns.

A template is the spelling that the model's chat template writes. Reading is more lenient: white
space may come or go between its tags. White space at its two ends is framing. That is removed
from the neighbouring text where it is present, and no other white space is.
"""

import re
from collections.abc import Iterable, Mapping

from tokentape.parsers.patterns import (
    NOTHING,
    SPACE,
    Pattern,
    capture,
    chars,
    either,
    literal,
    maybe,
    sequence,
)

MAX_NAME = 256

NAME = chars(r"\w$@\-") + chars(r"""^\s<>"'`(){}\[\],=|\\""", 0, MAX_NAME - 1)
KEY = chars(r'^<>"\n', 1, MAX_NAME)
_WORD = chars(r"\w.:\-", 0, 64)
PLACEHOLDERS = {
    "{name}": capture("name", NAME),
    "{key}": capture("key", KEY),
    "{string}": capture("string", either([literal("true"), literal("false")])),
    "{type}": capture("type", chars(r"^<>\n", 1, 64)),
    "{n}": chars("0-9", 1, 9),
    "{id}": _WORD,
    "{word}": _WORD,
}
PLACEHOLDER = re.compile("(" + "|".join(map(re.escape, PLACEHOLDERS)) + ")")

_TAG = r"<[^<>]+>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{_TAG}|\{{\w+\}}|\s+|[^\s<\[\]{{}},]+|.")
_SELF_DELIMITED = re.compile(rf"{_TAG}|[\[\]{{}},]")


def pieces(template: str) -> list[str]:
    """Cut a template into tags, placeholders, punctuation, words and white space."""
    return [piece[0] for piece in _PIECE.finditer(template)]


def leading(template: str) -> str:
    return template[: len(template) - len(template.lstrip())]


def trailing(template: str) -> str:
    return template[len(template.rstrip()) :]


def lead(template: str) -> str:
    """The start of a template that announces it: up to its first tag's end or placeholder."""
    fixed = PLACEHOLDER.split(template.strip())[0].partition("\n")[0]
    tag = re.search(_TAG, fixed)
    return fixed[: tag.end()] if tag else fixed.rstrip()


def framing(template: str) -> Pattern:
    return sequence(maybe(literal(blank)) for blank in leading(template))


def pattern(template: str, fields: Mapping[str, Pattern] = PLACEHOLDERS) -> Pattern:
    """What is read as this template, less its framing."""
    result, parts = NOTHING, pieces(template.strip())
    for position, piece in enumerate(parts):
        pair = parts[position - 1 : position + 1] if position else []
        # In `<tool_call> and </tool_call>`, only the space tells prose from a call to `and`.
        if piece == "{name}" and position == len(parts) - 1 and parts[position - 1] != "[":
            result += maybe(literal("\n"))
        elif any(map(_SELF_DELIMITED.fullmatch, pair)) and not any(map(str.isspace, pair)):
            result += SPACE
        for part in re.split(r"(\s+|\{\w+\})", piece):
            result += SPACE if part.isspace() else fields.get(part) or literal(part)
    return result


def shortened(closers: Iterable[str]) -> list[str]:
    """Closers, and what is left of them when their last tags are missing; the longest first."""
    spellings = []
    for closer in closers:
        spellings.append(closer)
        spellings += [closer[: tag.end()] for tag in re.finditer(_TAG, closer.rstrip()[:-1])]
    return sorted(dict.fromkeys(spellings), key=lambda spelling: -len(spelling.strip()))
