"""A transcript together with its place in the torch engine's cache and queue."""

from collections import Counter

from tokentape.models.local.pages import PageTable
from tokentape.models.transcript import Order, Transcript
from tokentape.models.vocabulary import Vocabulary


class Sequence(Transcript):
    def __init__(self, order: Order, vocabulary: Vocabulary, arrival: int) -> None:
        super().__init__(order, vocabulary)
        self.rank = (not order.live, arrival)
        self.table = PageTable(order.tenant)
        self.computed = 0
        """How many of the tokens are in the cache."""
        self.is_streaming = False
        """Whether it is past its prefill."""
        self.is_penalised = bool(
            self.sampling.presence_penalty
            or self.sampling.frequency_penalty
            or self.sampling.repetition_penalty not in (None, 1)
        )
        self._counts: Counter[int] = Counter()
        self._seen: set[int] = set()
        self._tallied = 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def tally(self) -> tuple[set[int], Counter[int]]:
        """The distinct tokens so far, prompt included, and how often each has been produced."""
        self._seen.update(self.tokens[self._tallied :])
        self._counts.update(self.tokens[max(self._tallied, self.prompt_length) :])
        self._tallied = len(self.tokens)
        return self._seen, self._counts
