"""Which tokens of which sequences go into the next step."""

from bisect import insort
from dataclasses import dataclass
from operator import attrgetter

from tokentape.models.local.pages import PagePool
from tokentape.models.local.sequence import Sequence

_rank = attrgetter("rank")


@dataclass(frozen=True, slots=True)
class Limits:
    sequences: int
    prefill_tokens: int
    """Prompt tokens in a step that live streams wait on. Other steps take four times as many."""
    free_rows: int
    """How many tokens cost as much to compute as a step costs to start. 0 turns drafts off."""


class Scheduler:
    """Live before batch, then first come first served. The last in that order is preempted."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self._pool = pool
        self._limits = limits
        self._running: list[Sequence] = []
        self._waiting: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        insort(self._waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        self._pool.release(sequence.table)
        for queue in (self._running, self._waiting):
            if sequence in queue:
                queue.remove(sequence)
                return

    def restart(self) -> None:
        """Trust nothing in the cache, as after a step that failed half way."""
        while self._running:
            self._preempt()
        self._pool.forget()

    def schedule(self) -> dict[Sequence, int]:
        """How many of its pending tokens each sequence computes. Their pages are reserved."""
        self._make_room_for_streams()
        self._admit()
        # Every row slows a step, so batch work yields most of its share while anyone live waits.
        live = sum(sequence.live for sequence in self._running)
        chosen = self._running[: live + max(1, self._limits.sequences // 4) if live else None]
        budget = self._limits.prefill_tokens
        plan = {s: min(s.pending, budget) for s in chosen if s.is_streaming}
        if not any(sequence.live for sequence in plan):
            budget *= 4

        prefilling = [sequence for sequence in chosen if not sequence.is_streaming]
        for place, sequence in enumerate(prefilling, 1):
            if not budget:
                break
            self._reuse(sequence)
            count = min(sequence.pending, budget)
            # A long prompt leaves half of each step to its equals behind it.
            if place == 1 < len(prefilling) and sequence.live == prefilling[1].live:
                count = min(count, -(-budget // 2))
            plan[sequence], budget = count, budget - count
            if sequence.cached_tokens is None:
                sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            # Shared before they are filled, so that equal prompts in one step are computed once.
            self._pool.share(sequence.table, sequence.tokens, sequence.computed + count)
        return plan

    def _make_room_for_streams(self) -> None:
        place = 0
        while place < len(self._running):
            sequence = self._running[place]
            if self._pool.grow(sequence.table, len(sequence.tokens)):
                place += 1
            else:
                self._preempt()

    def _admit(self) -> None:
        while self._waiting:
            sequence = self._waiting[0]
            if len(self._running) < self._limits.sequences:
                self._reuse(sequence)
                # A page in hand for each running sequence, or it would soon be preempted again.
                if self._pool.grow(sequence.table, len(sequence.tokens), spare=len(self._running)):
                    insort(self._running, self._waiting.pop(0), key=_rank)
                    continue
                self._evict(sequence)
            if not sequence.live or self._running[-1].live:
                return
            self._preempt()

    def _reuse(self, sequence: Sequence) -> None:
        sequence.computed = self._pool.reuse(sequence.table, sequence.tokens, sequence.computed)

    def _preempt(self) -> None:
        sequence = self._running.pop()
        self._evict(sequence)
        self.add(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self._pool.release(sequence.table)
        sequence.computed, sequence.is_streaming = 0, False
