"""The tokens of one choice of one turn: what may come next, when it ends, and what to report."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Literal

from llguidance import LLMatcher

from tokentape.models.engine import Finish, Progress
from tokentape.models.turn import Turn
from tokentape.models.vocabulary import Speller, Vocabulary
from tokentape.schemas.base import Failure, Json

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Order:
    key: Hashable
    turn: Turn
    choice: int
    logged: list[int]
    tenant: str
    live: bool


class GrammarFault(Exception):
    def __init__(self, matcher: LLMatcher) -> None:
        super().__init__(matcher.get_error().partition("\n")[0])


def failure_from(error: Exception) -> Failure:
    if isinstance(error, GrammarFault):
        message = f"The output's grammar could not be followed: {error}"
        return Failure(status=400, code="grammar_failed", message=message)
    log.error("Generation failed", exc_info=error)
    return Failure(status=500, code="generation_failed", message=f"Generation failed: {error}")


class Transcript:
    def __init__(self, order: Order, vocabulary: Vocabulary) -> None:
        self.key, self.tenant, self.live = order.key, order.tenant, order.live
        self.turn = turn = order.turn
        self.sampling = turn.sampling
        self.seed = turn.seed(order.choice)
        self.tokens = turn.prompt_ids + order.logged
        self.prompt_length = len(turn.prompt_ids)
        self.limit = self.prompt_length + turn.max_tokens
        self.end: Finish | Failure | None = None
        self.cached_tokens: int | None = None
        """How much of the prompt was in the cache when generation began."""
        self.matcher = turn.matcher and turn.matcher.deep_copy()
        self._vocabulary_size = vocabulary.size
        self._reported = len(self.tokens)
        self._logprobs: list[Json] = []
        try:
            if not all(0 <= token < vocabulary.size for token in order.logged):
                raise ValueError("a logged token is not in this model's vocabulary")
            self._speller = Speller(vocabulary, order.logged)
            if self.matcher:
                self.matcher.consume_tokens(order.logged)
            self._extend([])
        except (GrammarFault, ValueError) as error:
            self._speller = Speller(vocabulary, [])
            self.end = failure_from(error)

    @property
    def produced(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unreported(self) -> int:
        return len(self.tokens) - self._reported

    def allows(self, token: int) -> bool:
        if not 0 <= token < self._vocabulary_size:
            return False
        if self.matcher is None or (token in self.turn.stop_tokens and self.matcher.is_accepting()):
            return True
        return self.matcher.validate_tokens([token]) == 1

    def accept(self, token: int, logprob: Json | None) -> None:
        """Take a sampled token, which the grammar allows."""
        if token not in self.turn.stop_tokens:
            if self.matcher and not self.matcher.consume_token(token):
                raise GrammarFault(self.matcher)
            if logprob is not None:
                self._logprobs.append(logprob)
        self._extend([token])

    def skip_forced(self) -> None:
        """Take the tokens that the grammar leaves no choice about, without asking the model."""
        if self.end is None and (tokens := self.forced(self.matcher)):
            self._extend(tokens)

    def forced(self, matcher: LLMatcher | None) -> list[int]:
        """Move the matcher over the tokens it forces. Not if each needs its log probability."""
        if matcher is None or self.sampling.logprobs is not None:
            return []
        tokens = matcher.compute_ff_tokens()
        if tokens:
            matcher.consume_tokens(tokens)
        return tokens

    def finish(self, reason: Literal["stop", "length"], stop_token: int | None = None) -> None:
        self.end = Finish(reason, stop_token)

    def progress(self) -> Progress | None:
        """What has happened since the last call."""
        ids, self._reported = self.tokens[self._reported :], len(self.tokens)
        if not ids and self.end is None:
            return None
        if isinstance(self.end, Finish):
            self.end = replace(self.end, cached_tokens=self.cached_tokens or 0)
        logprobs, self._logprobs = self._logprobs, []
        wanted = None if self.sampling.logprobs is None else logprobs
        return Progress(self.key, ids, self._speller.spell(ids), wanted, self.end)

    def _extend(self, tokens: list[int]) -> None:
        for token in tokens:
            if token in self.turn.stop_tokens:
                self.finish("stop", token)
                return
            if len(self.tokens) >= self.limit:
                self.finish("length")
                return
            self.tokens.append(token)
        if self.matcher and self.matcher.is_error():
            raise GrammarFault(self.matcher)
        if self.matcher and self.matcher.is_stopped():
            self.finish("stop")
        elif len(self.tokens) >= self.limit:
            self.finish("length")
