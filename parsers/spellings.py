"""The marker templates that a simple regular expression stands for."""

import importlib
import re
from collections.abc import Iterable
from typing import Any

# The standard library's regex parser has had this shape for decades, but has no public name.
_regex_parser: Any = importlib.import_module("re._parser")

MAX_SPELLINGS = 32
LOOKAHEAD = "\0"  # Stands where a pattern only looks at what follows.

_GROUPS = {"name": "{name}", "key": "{key}", "value": "{value}", "id": "{id}"}


def spellings(regex: str) -> list[str]:
    """Raises ValueError unless the regex is literals, choices, options and named groups."""
    try:
        parsed = _regex_parser.parse(regex)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression that Python reads: {error}") from None
    return _expand(parsed, {number: name for name, number in parsed.state.groupdict.items()})


def _expand(nodes: Iterable[tuple[Any, Any]], names: dict[int, str]) -> list[str]:
    found = [""]
    for code, value in nodes:
        options = _options(code.name, value, names)
        found = list(dict.fromkeys(start + option for start in found for option in options))
        if len(found) > MAX_SPELLINGS:
            raise ValueError(f"it has more than {MAX_SPELLINGS} spellings")
    return found


def _options(code: str, value: Any, names: dict[int, str]) -> list[str]:
    if code == "LITERAL":
        return [chr(value)]
    if code == "AT":
        return [""]
    if code == "ASSERT" and value[0] > 0:
        return [LOOKAHEAD]
    if code == "BRANCH":
        return [option for branch in value[1] for option in _expand(branch, names)]
    if code == "SUBPATTERN" and value[0] not in names:
        return _expand(value[3], names)
    if code == "SUBPATTERN":
        return [_GROUPS.get(names[value[0]]) or ("{n}" if _is(value[3], "DIGIT") else "{word}")]
    if code == "IN" and all(member.name == "LITERAL" for member, _ in value):
        return [chr(point) for _, point in value]
    if code == "IN" and "CATEGORY_SPACE" in str(value) and "NEGATE" not in str(value):
        return [" "]
    if code.endswith("_REPEAT"):
        least, most, body = value
        return _repeated(least, most, body, names)
    raise ValueError("only literals, choices, options, white space and named groups can be read")


def _is(nodes: Iterable[object], category: str) -> bool:
    """Whether the nodes are one class such as `\\d`, repeated or not."""
    return re.findall(r"CATEGORY_\w+|LITERAL|RANGE|NEGATE|ANY", str(nodes)) == [
        f"CATEGORY_{category}"
    ]


def _repeated(least: int, most: int, body: Any, names: dict[int, str]) -> list[str]:
    if _is(body, "DIGIT"):
        return ["{n}"]
    if _is(body, "WORD"):
        return ["{word}"]
    options = _expand(body, names)
    if all(option.isspace() for option in options):  # A newline marks where white space may be.
        return [options[0] * least or "\n"]
    if most > 1:
        raise ValueError("only white space, digits and words may repeat outside a named group")
    return options if least else [*options, ""]
