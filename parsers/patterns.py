"""Regular patterns that can tell a match from a match that needs more text.

Text is scanned with one sentinel after it. `MORE` says that more may come: every element of a
pattern accepts it, so a match that takes it is unfinished, and its text is held back. `STOPPED`
and `CUT` say how the output ended. The sentinels are lone surrogates, which input never holds.

Every repetition is bounded, and that is what caps the text held back.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

MORE, STOPPED, CUT = "\ud800", "\ud801", "\ud802"
ENDED = STOPPED + CUT
MAX_SPACE = 64

# Stand-ins inside a source, for the ways that the output may end there and for a group's number.
_ENDINGS, _NUMBER = "\udffe", "\udfff"
_OR_MORE = rf"|{MORE}?\Z{_ENDINGS})"


@dataclass(frozen=True, slots=True)
class Pattern:
    source: str = ""  # For `re`, with the sentinels.
    plain: str = ""  # For llguidance: whole matches only, and no captures.
    first: str | None = ""  # A character class that holds its first character, if one is known.
    optional: bool = True

    def __add__(self, other: "Pattern") -> "Pattern":
        return Pattern(
            self.source + other.source,
            self.plain + other.plain,
            _union([self.first, other.first]) if self.optional else self.first,
            self.optional and other.optional,
        )


NOTHING = Pattern()
_NEVER = Pattern("(?!)", r"[^\s\S]", "", False)


def _union(classes: Sequence[str | None]) -> str | None:
    return None if None in classes else "".join(map(str, classes))


def escape(text: str) -> str:
    """Escape text in the way that both Python and llguidance read."""
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)


def literal(text: str) -> Pattern:
    source = "".join(f"(?:{escape(c)}{_OR_MORE}" for c in text)
    return Pattern(source, escape(text), escape(text[:1]), not text)


def chars(members: str, least: int = 1, most: int = 1) -> Pattern:
    """A run from a character class, given without its brackets. `least` is 0 or 1."""
    negated = members.startswith("^")
    run = f"[{members}{MORE + ENDED if negated else ''}]{{{least},{most}}}"
    source = f"(?:{run}{_OR_MORE}" if least else run
    # Counting is dear in llguidance, where `plain` mostly says what text must not hold.
    times = f"{{{least},{'' if most > 1 else 1}}}"
    return Pattern(source, f"[{members}]{times}", None if negated else members, not least)


_BLANKS = chars(r" \t\r\n", 0, MAX_SPACE)
SPACE = replace(_BLANKS, source=_BLANKS.source + "+")  # Possessive: neighbours never backtrack.


def sequence(patterns: Iterable[Pattern]) -> Pattern:
    return sum(patterns, NOTHING)


def either(patterns: Iterable[Pattern]) -> Pattern:
    """The first of these that matches. With none to choose from, nothing matches."""
    options = list(patterns) or [_NEVER]
    return Pattern(
        f"(?:{'|'.join(option.source for option in options)})",
        f"(?:{'|'.join(option.plain for option in options)})",
        _union([option.first for option in options]),
        any(option.optional for option in options),
    )


def maybe(pattern: Pattern, most: int = 1) -> Pattern:
    times = f"{{0,{most}}}"
    return Pattern(f"(?:{pattern.source}){times}", f"(?:{pattern.plain}){times}", pattern.first)


def gap(most: int, without: Iterable[str]) -> Pattern:
    """As little text as will do, in which none of these strings starts."""
    barred = "|".join(map(escape, without))
    return Pattern(f"(?:(?!{barred})[^{MORE}{ENDED}]){{0,{most}}}?", "", None)


def capture(name: str, pattern: Pattern) -> Pattern:
    return replace(pattern, source=f"(?P<{name}_{_NUMBER}>{pattern.source})")


def ahead(pattern: Pattern) -> Pattern:
    """Require the pattern but leave its text unread. Nothing may follow this."""
    return replace(capture("ahead", NOTHING) + pattern, plain="")


def starting(text: str) -> Pattern:
    """Require the next pattern to start with all of this text, however cuttable it is."""
    return Pattern(f"(?={literal(text).source.replace(_ENDINGS, '')})", "", escape(text[:1]), False)


def ending(ways: str = ENDED) -> Pattern:
    """The end of the output."""
    return Pattern(f"(?:(?=[{ways}]){_OR_MORE}", "", ways, False)


def cuttable(pattern: Pattern, ways: str = ENDED) -> Pattern:
    """The pattern, or any beginning of it at the end of the output."""
    return replace(pattern, source=pattern.source.replace(_ENDINGS, f"|(?=[{ways}])"))


def compile_choice(patterns: Sequence[Pattern]) -> re.Pattern[str]:
    """One regex for several patterns. A match's `lastgroup` is `rule_N` for the Nth."""
    options = [f"(?P<rule_{i}>{pattern.source})" for i, pattern in enumerate(patterns)]
    source = "|".join([*options, MORE]).replace(_ENDINGS, "")
    numbers = itertools.count()
    source = re.sub(_NUMBER, lambda _: str(next(numbers)), source)
    whole = either(patterns)
    if whole.first is not None and not whole.optional:  # Lets a search skip ordinary text quickly.
        source = f"(?=[{whole.first}{MORE}])(?:{source})"
    return re.compile(source)
