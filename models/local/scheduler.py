"""Which tokens of which sequences go into the next step."""

from bisect import insort
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from tokentape.models.local.pacing import Pacer
from tokentape.models.local.pages import PagePool
from tokentape.models.local.sequence import Sequence

_rank = attrgetter("rank")


@dataclass(frozen=True, slots=True)
class Limits:
    sequences: int
    prefill_tokens: int
    """The most prompt tokens in a step that live streams wait on; four times this otherwise."""
    draft_tokens: int
    """The most guessed tokens in a step, each of which takes a row of logits."""
    free_rows: int
    """How many tokens cost as much to compute as a step costs to start."""


class Step(NamedTuple):
    counts: dict[Sequence, int]
    """How many of its pending tokens each sequence computes. Their pages are reserved."""
    prompt_tokens: int


class Scheduler:
    """Live before batch, then first come first served. The last in that order is preempted."""

    def __init__(self, pool: PagePool, pacer: Pacer, limits: Limits) -> None:
        self._pool = pool
        self._pacer = pacer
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

    def schedule(self) -> Step:
        self._make_room_for_streams()
        self._admit()
        # Every row slows a step, so batch work yields most of its share while anyone live waits.
        live = sum(sequence.live for sequence in self._running)
        chosen = self._running[: live + max(1, self._limits.sequences // 4) if live else None]
        streams = {s: min(s.pending, self._limits.prefill_tokens) for s in chosen if s.is_streaming}
        prompts = [sequence for sequence in chosen if not sequence.is_streaming]
        # A batch job's prompt would only delay a live one's first token.
        prompts = [sequence for sequence in prompts if sequence.live == prompts[0].live]
        chunks = self._chunks(prompts, self._prompt_budget(streams, prompts)) if prompts else {}
        return Step(streams | chunks, sum(chunks.values()))

    def _prompt_budget(self, streams: dict[Sequence, int], prompts: list[Sequence]) -> int:
        most = self._limits.prefill_tokens
        listeners = sum(sequence.live for sequence in streams)
        if not listeners:
            return 4 * most
        # In a burst, more people wait for a first token than for a next one. That cannot last,
        # since each such step turns short prompts into streams.
        if sum(s.live and s.pending <= most for s in prompts) > listeners:
            return most
        return self._pacer.prompt_tokens(sum(streams.values()), most)

    def _chunks(self, prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
        """The oldest prompt is sure of half the budget, and the rest goes to the shortest."""
        oldest, *others = prompts
        held_back = min(budget // 2, sum(sequence.pending for sequence in others))
        chunks = {}
        for sequence in (oldest, *sorted(others, key=attrgetter("pending"))):
            if not budget:
                break
            self._reuse(sequence)
            count = chunks[sequence] = min(sequence.pending, budget - held_back)
            budget, held_back = budget - count, 0
            if sequence.cached_tokens is None:
                sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            # Shared before they are filled, so that equal prompts in one step are computed once.
            self._pool.share(sequence.table, sequence.tokens, sequence.computed + count)
        return chunks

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
