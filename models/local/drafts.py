"""Guesses at the next tokens, looked up in the sequence itself and in its tenant's recent output.

A step checks several guesses at once. A guess is kept only if it is the very token that sampling
picks there, so drafts change the speed and never the output.

Tokens are held as the characters of a string, which makes `str.rfind` the whole index.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from tokentape.models.local.sequence import Sequence
from tokentape.models.transcript import GrammarFault

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 16)
_LONGEST_DRAFT = 24
_SEARCHED_TOKENS = 16384
_TENANTS = 256
_BOUNDARY = chr(0x10FFFF)


class Guess(NamedTuple):
    token: int
    evidence: Hashable
    """Guesses with equal evidence are taken to be equally good."""


class Decision(NamedTuple):
    """A place where a token is sampled."""

    offset: int
    """How many tokens of the draft come before it."""
    mask: bytes | None
    guess: Guess | None


class Draft(NamedTuple):
    tokens: list[int]
    decisions: list[Decision]


class Drafter:
    def __init__(self) -> None:
        self._recent: OrderedDict[str, str] = OrderedDict()
        self._texts: dict[Sequence, str] = {}
        self._hit_rates: defaultdict[Hashable, float] = defaultdict(lambda: 0.4)

    def draft(self, sequence: Sequence, least_chance: float, room: int) -> Draft:
        """Guess on while the whole draft is likely enough to be right. It may well be empty."""
        tokens: list[int] = []
        decisions: list[Decision] = []
        matcher, chance = sequence.matcher, 1.0
        room = min(room, _LONGEST_DRAFT, sequence.limit - len(sequence.tokens) - 1)
        # A penalty depends on the tokens before it, which a draft has not settled.
        text = self._text(sequence) if room and not sequence.is_penalised else ""
        while True:
            mask = matcher.compute_bitmask() if matcher else None
            if matcher and matcher.is_error():
                raise GrammarFault(matcher)
            guess = self._guess(text, sequence, mask) if text else None
            decisions.append(Decision(len(tokens), mask, guess))
            if guess is None or (chance := chance * self._hit_rates[guess.evidence]) < least_chance:
                break
            if matcher:
                # A copy, since a grammar with a token budget cannot be rolled back.
                matcher = matcher if tokens else matcher.deep_copy()
                matcher.consume_token(guess.token)
            run = [guess.token, *sequence.forced(matcher)]
            if len(tokens) + len(run) > room or not sequence.turn.stop_tokens.isdisjoint(run):
                break
            if matcher and matcher.is_stopped():
                break
            tokens += run
            text += _as_text(run)
        return Draft(tokens, decisions)

    def learn(self, guess: Guess, sampled: int) -> None:
        rate = self._hit_rates[guess.evidence]
        self._hit_rates[guess.evidence] = rate + ((guess.token == sampled) - rate) / 16

    def retire(self, sequence: Sequence) -> None:
        if self._texts.pop(sequence, None) is None:
            return
        # With the prompt's last tokens, so that the opening of a reply can be guessed too.
        output = _as_text(sequence.tokens[max(0, sequence.prompt_length - _MATCH_LENGTHS[-1]) :])
        recent = self._recent.pop(sequence.tenant, "") + output + _BOUNDARY
        self._recent[sequence.tenant] = recent[-_SEARCHED_TOKENS:]
        if len(self._recent) > _TENANTS:
            self._recent.popitem(last=False)

    def _text(self, sequence: Sequence) -> str:
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + _as_text(sequence.tokens[len(text) :])
        return text[-_SEARCHED_TOKENS:]

    def _guess(self, text: str, sequence: Sequence, mask: bytes | None) -> Guess | None:
        guesses = []
        for is_own, source in ((True, text), (False, self._recent.get(sequence.tenant, ""))):
            found = _follow(text, source)
            if found is None:
                continue
            token, length, is_usual = found
            if mask is None or mask[token >> 3] >> (token & 7) & 1:
                is_greedy = not sequence.sampling.temperature
                guesses.append(Guess(token, (is_own, length, is_usual, is_greedy, mask is None)))
        return max(guesses, key=lambda guess: self._hit_rates[guess.evidence], default=None)


def _follow(text: str, source: str) -> tuple[int, int, bool | None] | None:
    """What last followed the longest ending of `text` in `source`, the length of that ending, and
    whether the same followed it the time before."""
    matched, end = 0, len(source) - 1
    for length in _MATCH_LENGTHS:
        start = source.rfind(text[-length:], 0, end) if length <= len(text) else -1
        if start < 0:
            break
        matched, end = length, start + length
    if not matched or source[end] == _BOUNDARY:
        return None
    before = source.rfind(text[-matched:], 0, end - 1)
    return (
        ord(source[end]),
        matched,
        source[before + matched] == source[end] if before >= 0 else None,
    )


def _as_text(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))
