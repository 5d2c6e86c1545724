"""The step loop: schedule, run, sample, record. It blocks, and belongs to one thread."""

from collections.abc import Hashable
from itertools import count, islice
from time import perf_counter

import torch

from tokentape.models.engine import Progress
from tokentape.models.local.batch import Runner, Span
from tokentape.models.local.drafts import Draft, Drafter
from tokentape.models.local.pacing import Pacer
from tokentape.models.local.pages import PagePool
from tokentape.models.local.sampler import Pick, Row, Sampler
from tokentape.models.local.scheduler import Limits, Scheduler, Step
from tokentape.models.local.sequence import Sequence
from tokentape.models.transcript import GrammarFault, Order, failure_from
from tokentape.models.vocabulary import Vocabulary


class Generator:
    def __init__(
        self, runner: Runner, vocabulary: Vocabulary, limits: Limits, device: torch.device
    ) -> None:
        self._runner = runner
        self._vocabulary = vocabulary
        self._limits = limits
        self._pool = PagePool(runner.page_count, runner.page_size)
        self._pacer = Pacer(limits.free_rows)
        self._scheduler = Scheduler(self._pool, self._pacer, limits)
        self._sampler = Sampler(vocabulary.size, device)
        self._drafter = Drafter()
        self._sequences: dict[Hashable, Sequence] = {}
        self._arrivals = count()
        self._ended: list[Progress] = []

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self._ended)

    def add(self, order: Order) -> None:
        self.drop(order.key)
        sequence = Sequence(order, self._vocabulary, next(self._arrivals))
        try:
            sequence.skip_forced()
        except GrammarFault as error:
            sequence.end = failure_from(error)
        if sequence.end is None:
            self._sequences[order.key] = sequence
            self._scheduler.add(sequence)
        elif progress := sequence.progress():
            self._ended.append(progress)

    def cache_use(self) -> float:
        return self._pool.use

    def cached_tokens(self, key: Hashable) -> int:
        """Safe to call from another thread."""
        sequence = self._sequences.get(key)
        return (sequence and sequence.cached_tokens) or 0

    def drop(self, key: Hashable) -> None:
        if sequence := self._sequences.pop(key, None):
            self._scheduler.remove(sequence)
            self._drafter.retire(sequence)

    @torch.inference_mode()
    def step(self) -> list[Progress]:
        step = self._scheduler.schedule()
        try:
            if step.counts:
                self._run(step)
        except torch.AcceleratorError:
            raise  # The device stays broken in this process. Another worker will go on.
        except Exception as error:
            failure = failure_from(error)
            for sequence in step.counts:
                sequence.end = failure
            self._scheduler.restart()
        reports, self._ended = self._ended, []
        for sequence in step.counts:
            if progress := sequence.progress():
                reports.append(progress)
            if sequence.end is not None:
                self.drop(sequence.key)
        return reports

    def _run(self, step: Step) -> None:
        began = perf_counter()
        # A drafted token costs one row, and saves its share of a step if it is right.
        busy = sum(step.counts.values())
        least_chance = busy / (busy + self._limits.free_rows)
        spans, rows, drafts, room = [], [], {}, self._limits.draft_tokens
        for sequence, length in step.counts.items():
            draft = Draft([], [])
            if length == sequence.pending:
                draft = self._draft(sequence, least_chance, room)
                room -= len(draft.tokens)
            start, drafts[sequence] = sequence.computed, draft
            tokens = sequence.tokens[start : start + length] + draft.tokens
            wanted = [length - 1 + decision.offset for decision in draft.decisions]
            spans.append(Span(tokens, start, sequence.table.pages, wanted))
            rows += [
                Row(sequence, sequence.produced + at.offset, at.mask) for at in draft.decisions
            ]

        logits = self._runner.logits(spans)
        sampled = self._sampler.sample(logits, rows) if rows else []
        picks = iter(sampled)
        for sequence, draft in drafts.items():
            sequence.computed += step.counts[sequence]
            try:
                self._record(sequence, draft, list(islice(picks, len(draft.decisions))))
            except Exception as error:
                sequence.end = failure_from(error)
            self._pool.share(sequence.table, sequence.tokens, sequence.computed)
        if any(pick.token is None for pick in sampled):
            self._scheduler.restart()  # The pages that caused it must not be shared.
        if rows:  # Without a token to fetch, nothing has waited for a GPU to finish.
            stream_rows = sum(len(span.tokens) for span in spans) - step.prompt_tokens
            self._pacer.record(stream_rows, step.prompt_tokens, perf_counter() - began)

    def _draft(self, sequence: Sequence, least_chance: float, room: int) -> Draft:
        try:
            draft = self._drafter.draft(sequence, least_chance, room)
        except Exception as error:
            # Its tokens are computed all the same: another sequence may be counting on its pages.
            sequence.end = failure_from(error)
            return Draft([], [])
        if self._pool.grow(sequence.table, len(sequence.tokens) + len(draft.tokens)):
            return draft
        return Draft([], draft.decisions[:1])

    def _record(self, sequence: Sequence, draft: Draft, picks: list[Pick]) -> None:
        settled = len(sequence.tokens)
        for decision, (token, logprob, alternatives) in zip(draft.decisions, picks, strict=True):
            if sequence.end or sequence.tokens[settled:] != draft.tokens[: decision.offset]:
                return
            sequence.computed = settled + decision.offset
            sequence.is_streaming = True
            if token is None:
                raise ArithmeticError("the model's logits are not finite")
            if decision.guess:
                self._drafter.learn(decision.guess, token)
            entry = None
            if sequence.sampling.logprobs is not None:
                others = [(self._vocabulary.bytes_of(id_), value) for id_, value in alternatives]
                entry = self._vocabulary.logprob(token, logprob, others)
            sequence.accept(token, entry)
            sequence.skip_forced()
