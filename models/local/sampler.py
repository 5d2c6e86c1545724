"""From a step's logits to its tokens, with one copy back to the host.

A token is the argmax of its logits plus Gumbel noise, and the noise depends on the seed and the
position alone. So a sequence draws the same whatever it is batched with, on whichever worker, and
a rounding difference changes a token only where two were nearly tied.
"""

import math
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokentape.models.local.sequence import Sequence

_NOISE_OFFSETS = 1 << 22
_LOWEST_TEMPERATURE = 1e-5
_USUAL_NUCLEUS = 512
_ROWS_AT_ONCE = 64
"""Sorting a row takes about 40 bytes for each token of the vocabulary."""


class Row(NamedTuple):
    sequence: Sequence
    position: int
    mask: bytes | None


class Pick(NamedTuple):
    token: int | None
    """None if the logits were not finite."""
    logprob: float
    alternatives: list[tuple[int, float]]


class Sampler:
    def __init__(self, vocabulary_size: int, device: torch.device) -> None:
        self._size = vocabulary_size
        self._device = device
        # A CPU sorts a vocabulary slowly, so for top-p it first tries the few best. A GPU sorts
        # quickly, and would have to stop for the host to learn whether a few were enough.
        self._nucleus = _USUAL_NUCLEUS if device.type == "cpu" else vocabulary_size
        # A row's noise is a window into one table: a read, where a generator per row is a launch.
        uniform = np.random.Generator(np.random.PCG64(0)).random(_NOISE_OFFSETS + vocabulary_size)
        table = self._upload((-np.log(-np.log(uniform))).astype(np.float32))
        self._noise = table.unfold(0, vocabulary_size, 1)
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._byte_bans = self._upload(np.where(bits, 0, -np.inf).astype(np.float32))

    def sample(self, logits: Tensor, rows: list[Row]) -> list[Pick]:
        wanted = [row.sequence.sampling.logprobs for row in rows]
        most = max((count for count in wanted if count is not None), default=None)
        parts = [slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(rows), _ROWS_AT_ONCE)]
        table = torch.cat([self._draw(logits[part], rows[part], most) for part in parts])
        picks = []
        for count, (token, score, *rest) in zip(wanted, table.tolist(), strict=True):
            logprob, *ranked = rest or [0.0]
            others = zip(map(int, ranked[: count or 0]), ranked[most:], strict=False)
            picks.append(Pick(int(token) if math.isfinite(score) else None, logprob, list(others)))
        return picks

    def _draw(self, logits: Tensor, rows: list[Row], alternatives: int | None) -> Tensor:
        """Each row's token and score; then its log probability, the likeliest ids and theirs."""
        # Checkpoints pad their output layer past the last real token.
        logits = logits[:, : self._size].float()
        logprobs = None if alternatives is None else logits.log_softmax(1)
        self._penalise_repeats(logits, rows)
        self._shift(logits, rows)
        self._mask(logits, rows)
        self._perturb(logits, rows)
        scores, tokens = logits.max(1, keepdim=True)
        # Token ids are exact in float32, so one tensor carries everything.
        columns = [tokens.float(), scores]
        if logprobs is not None:
            likeliest = logprobs.topk(alternatives or 0)
            columns += [logprobs.gather(1, tokens), likeliest.indices.float(), likeliest.values]
        return torch.cat(columns, 1)

    def _penalise_repeats(self, logits: Tensor, rows: list[Row]) -> None:
        places: list[int] = []
        tokens: list[int] = []
        penalties = [row.sequence.sampling.repetition_penalty or 1 for row in rows]
        for place, row in enumerate(rows):
            if penalties[place] != 1:
                seen, _ = row.sequence.tally()
                tokens += seen
                places += [place] * len(seen)
        if tokens:
            lines, columns = self._upload(np.array([places, tokens]))
            before, by = (
                logits[lines, columns],
                self._upload(np.array(penalties, np.float32))[lines],
            )
            logits[lines, columns] = torch.where(before > 0, before / by, before * by)

    def _shift(self, logits: Tensor, rows: list[Row]) -> None:
        """Add the biases, and the presence and frequency penalties."""
        places: list[int] = []
        tokens: list[int] = []
        amounts: list[float] = []
        for place, (sequence, _, _) in enumerate(rows):
            sampling = sequence.sampling
            shifts = dict(sampling.logit_bias)
            presence, frequency = sampling.presence_penalty or 0, sampling.frequency_penalty or 0
            if presence or frequency:
                for token, count in sequence.tally()[1].items():
                    shifts[token] = shifts.get(token, 0) - presence - frequency * count
            places += [place] * len(shifts)
            tokens += shifts
            amounts += shifts.values()
        if tokens:
            lines, columns = self._upload(np.array([places, tokens]))
            logits[lines, columns] += self._upload(np.array(amounts, np.float32))

    def _mask(self, logits: Tensor, rows: list[Row]) -> None:
        masks = [row.mask for row in rows]
        width = max(len(mask or b"") for mask in masks)
        if not width:
            return
        joined = bytearray().join(mask or b"\xff" * width for mask in masks)
        packed = self._upload(np.frombuffer(joined, np.uint8)).int()
        logits += self._byte_bans.index_select(0, packed).view(len(rows), -1)[:, : self._size]

    def _perturb(self, logits: Tensor, rows: list[Row]) -> None:
        places, settings, offsets = [], [], []
        for place, (sequence, position, _) in enumerate(rows):
            sampling = sequence.sampling
            if (temperature := sampling.temperature or 0) < _LOWEST_TEMPERATURE:
                continue
            top_k = sampling.top_k if sampling.top_k and 0 < sampling.top_k < self._size else 0
            top_p = 1 if sampling.top_p is None else sampling.top_p
            places.append(place)
            settings.append((temperature, top_k, top_p, sampling.min_p or 0))
            digest = blake2b(f"{sequence.seed}:{position}".encode(), digest_size=4).digest()
            offsets.append(int.from_bytes(digest) % _NOISE_OFFSETS)
        if not places:
            return
        chosen = self._upload(np.array(places))
        columns = self._upload(np.array(settings, np.float32))
        temperatures, top_ks, top_ps, min_ps = columns.chunk(4, dim=1)
        scores = logits[chosen].div_(temperatures)
        floor = scores.amax(1, keepdim=True) + min_ps.log()
        widths = [k or self._nucleus for _, k, p, _ in settings if k or p < 1]
        if widths:
            floor = floor.maximum(self._nucleus_floor(scores, top_ks, top_ps, max(widths)))
        if widths or any(least for *_, least in settings):
            scores.masked_fill_(scores < floor, -torch.inf)
        logits[chosen] = scores.add_(self._noise[self._upload(np.array(offsets))])

    def _nucleus_floor(self, scores: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> Tensor:
        """The lowest score of each row that survives top-k and then top-p."""
        width = min(width, self._size)
        best = scores.topk(width).values
        beyond = (top_k > 0) & (torch.arange(width, device=self._device) >= top_k)
        best.masked_fill_(beyond, -torch.inf)
        total = torch.where(top_k > 0, best.logsumexp(1, True), scores.logsumexp(1, True))
        mass = (best - total).exp().cumsum(1)
        is_short = (top_k == 0) & (top_p < 1) & (mass[:, -1:] < top_p)
        if max(width, self._nucleus) < self._size and is_short.any():
            return self._nucleus_floor(scores, top_k, top_p, width * 16)
        last = ((mass < top_p) | (top_p >= 1)).sum(1, keepdim=True)
        last = last.minimum((~beyond).sum(1, keepdim=True) - 1)
        return best.gather(1, last).masked_fill_((top_k == 0) & (top_p >= 1), -torch.inf)

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)
