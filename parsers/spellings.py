"""The marker templates that a simple regular expression stands for."""

import re
from collections import deque
from typing import NamedTuple

MAX_SPELLINGS = 32
LOOKAHEAD = "\0"  # Stands where a pattern only looks at what follows.

_GROUPS = {"name": "{name}", "key": "{key}", "value": "{value}", "id": "{id}"}
_RUNS = {r"\d": "{n}", "[0-9]": "{n}", r"\w": "{word}"}
_ANCHORS = ("^", "$", r"\A", r"\Z", r"\b")
_UNREADABLE = "only literals, choices, options, white space and named groups can be read"

_CHARACTER = r"\\x\w\w|\\u\w{4}|\\.|."
_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*\]"
_GROUP_START = r"\((?:\?(?:P<\w+>|[a-z]+(?=\))|[a-z]*:|.))?"
_TIMES = re.compile(r"(?:([?*+])|\{(?!\})(\d*)(,?)(\d*)\})[?+]?")
_TOKEN = re.compile("|".join([_CLASS, _GROUP_START, _TIMES.pattern, _CHARACTER]), re.DOTALL)


class _Item(NamedTuple):
    """A character, a class or a group, and how often it may come."""

    token: str
    choices: "list[list[_Item]]"  # A group's.
    least: int = 1
    repeats: bool = False


def spellings(regex: str) -> list[str]:
    """Raises ValueError unless the regex is literals, choices, options and named groups."""
    try:
        re.compile(regex)
        return _expand(_read_choices(deque(token[0] for token in _TOKEN.finditer(regex))))
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression that Python reads: {error}") from None


def _read_choices(tokens: deque[str]) -> list[list[_Item]]:
    """Read to the end of the group."""
    choices: list[list[_Item]] = [[]]
    while tokens and (token := tokens.popleft()) != ")":
        if token == "|":
            choices.append([])
        elif times := _TIMES.fullmatch(token):
            sign, low, comma, high = times.groups()
            least = int(sign == "+" or low or 0)
            repeats = sign != "?" and (high if comma else low) != "1"
            choices[-1][-1] = choices[-1][-1]._replace(least=least, repeats=repeats)
        else:
            choices[-1].append(_Item(token, _read_choices(tokens) if token[0] == "(" else []))
    return choices


def _expand(choices: list[list[_Item]]) -> list[str]:
    spelled: list[str] = []
    for items in choices:
        found = [""]
        for options in map(_repeated, items):
            found = _few([start + option for start in found for option in options])
        spelled = _few(spelled + found)
    return spelled


def _few(found: list[str]) -> list[str]:
    if len(distinct := list(dict.fromkeys(found))) > MAX_SPELLINGS:
        raise ValueError(f"it has more than {MAX_SPELLINGS} spellings")
    return distinct


def _repeated(item: _Item) -> list[str]:
    if item.token in _RUNS:
        return [_RUNS[item.token]]
    options = _group(item) if item.choices else _characters(item.token)
    if item.least == 1 and not item.repeats:
        return options
    if all(option.isspace() for option in options):  # A newline marks where white space may be.
        return [options[0] * min(item.least, 64) or "\n"]
    if item.repeats:
        raise ValueError("only white space, digits and words may repeat outside a named group")
    return [*options, ""]


def _group(item: _Item) -> list[str]:
    if item.token == "(?=":
        return [LOOKAHEAD]
    if item.token.startswith("(?P<"):
        digits = [_RUNS.get(part.token) for items in item.choices for part in items] == ["{n}"]
        return [_GROUPS.get(item.token[4:-1], "{n}" if digits else "{word}")]
    if not re.fullmatch(r"\((\?[a-z]*:?)?", item.token):
        raise ValueError(_UNREADABLE)
    return _expand(item.choices)


def _characters(token: str) -> list[str]:
    if token in _ANCHORS:
        return [""]
    members = re.findall(_CHARACTER, token[1:-1], re.DOTALL) if token[0] == "[" else [token]
    if token == "." or token.startswith("[^") or "-" in members[1:-1]:
        raise ValueError(_UNREADABLE)
    return list(map(_unescaped, members))


def _unescaped(member: str) -> str:
    if member == r"\s":
        return " "
    if not re.match(r"\\[A-Za-z0-9]", member):
        return member[-1]
    if member[1] not in "nrtxu":
        raise ValueError(_UNREADABLE)
    return member.encode().decode("unicode_escape")
