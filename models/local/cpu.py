"""Paged attention on a CPU.

torch has no CPU kernel that reads pages, and copying each sequence's keys out of the cache costs
more than attending to them. So the keys are split in two. A *stem* is a prefix that several
sequences share, or a long unbroken run of pages: it is read once for all their queries, in place
if it can be. A *tail* is the rest of one sequence: tails are copied out and attended to in padded
batches. The two results are then merged by their softmax denominators.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokentape.models.local.batch import Indices, Span, flatten
from tokentape.models.local.decoder import Decoder

PAGE_SIZE = 8
_SHORTEST_SHARED_STEM = 64
_SHORTEST_OWN_STEM = 256
# Costs are in query-key pairs. Copying a key costs about four, and one more call about 2,000.
_COPY_COST = 4
_CALL_COST = 2000

# The kernel behind `scaled_dot_product_attention`, which also returns the log of each denominator.
_attention = torch._scaled_dot_product_flash_attention_for_cpu


class _Tails(NamedTuple):
    rows: slice | Tensor
    """Each sequence's queries, padded to the same number."""
    keys: slice | Tensor
    mask: Tensor
    """[1, sequences, queries * heads per key head, keys]"""
    unpadded: Tensor | None


class _Group(NamedTuple):
    rows: slice
    stem: slice | Tensor | None
    tails: list[_Tails]


class CpuRunner:
    def __init__(self, decoder: Decoder, cache_tokens: int) -> None:
        self.page_size = PAGE_SIZE
        self.page_count = -(-cache_tokens // PAGE_SIZE)
        self._decoder = decoder
        self._fan = decoder.heads // decoder.kv_heads
        planes, slots = 2 * decoder.kv_heads, self.page_count * PAGE_SIZE
        # Zeroed, so that the process takes its memory now and not under load.
        self._cache = [
            torch.zeros((planes, slots, decoder.width), dtype=decoder.dtype)
            for _ in range(decoder.depth)
        ]
        self._plane_starts = np.arange(planes)[:, None] * slots

    def logits(self, spans: Sequence[Span]) -> Tensor:
        # Otherwise torch asks each packed weight for an override, at 10 µs a call.
        with torch._C.DisableTorchFunction():
            return self._logits(spans)

    def _logits(self, spans: Sequence[Span]) -> Tensor:
        stems = list(_stems(spans))
        order = [member for _, members in stems for member in members]
        ordered = [spans[member] for member in order]
        rows = flatten(ordered, PAGE_SIZE)
        slots = torch.tensor(rows.slots)

        unlimited = self._groups(ordered, [(length, len(members)) for length, members in stems])
        longest = max(span.end for span in spans)
        plans = {
            window: self._groups(ordered, [(0, len(spans))], window)
            for window in self._decoder.windows
            if window is not None and window < longest
        }

        def attend(layer: int, window: int | None, queries: Tensor, new: Tensor) -> Tensor:
            cache = self._cache[layer]
            cache.index_copy_(1, slots, new.transpose(0, 1))
            return self._attend(cache, queries, plans.get(window or 0, unlimited))

        wanted_by_span = dict(zip(order, rows.wanted, strict=True))
        wanted = [row for member in range(len(spans)) for row in wanted_by_span[member]]
        return self._decoder(
            torch.tensor(rows.tokens),
            torch.tensor(rows.positions),
            attend,
            torch.tensor(wanted, dtype=torch.int64),
        )

    def _attend(self, cache: Tensor, queries: Tensor, groups: list[_Group]) -> Tensor:
        count, _, width = queries.shape
        kv_heads, scale = self._decoder.kv_heads, self._decoder.scale
        # The heads that share a key head become extra queries: [kv_heads, 1, tokens * fan, width].
        queries = queries.view(count, kv_heads, -1).transpose(0, 1).reshape(kv_heads, 1, -1, width)
        results = []
        for group in groups:
            parts = [self._attend_tails(cache, queries, tails) for tails in group.tails]
            result = _join([part for part, _ in parts])
            if group.stem is not None:
                keys, values = _read(cache, group.stem, 1)
                stem, weight = _attention(queries[:, :, group.rows], keys, values, scale=scale)
                share = weight.sub_(_join([weight for _, weight in parts])).sigmoid_()
                result.lerp_(stem, share.unsqueeze(3).to(stem.dtype))
            results.append(result)
        return _join(results).reshape(kv_heads, count, -1).transpose(0, 1).reshape(count, -1)

    def _attend_tails(self, cache: Tensor, queries: Tensor, tails: _Tails) -> tuple[Tensor, Tensor]:
        kv_heads, _, _, width = queries.shape
        sequences = tails.mask.shape[1]
        keys, values = _read(cache, tails.keys, sequences)
        result, weight = _attention(
            queries[:, :, tails.rows].view(kv_heads, sequences, -1, width),
            keys,
            values,
            attn_mask=tails.mask,
            scale=self._decoder.scale,
        )
        result, weight = result.reshape(kv_heads, 1, -1, width), weight.reshape(kv_heads, 1, -1)
        if tails.unpadded is None:
            return result, weight
        return result.index_select(2, tails.unpadded), weight.index_select(2, tails.unpadded)

    def _groups(
        self, spans: list[Span], stems: list[tuple[int, int]], window: int | None = None
    ) -> list[_Group]:
        """Plan a layer's calls, given each stem's length and how many of the spans are on it."""
        groups, row, remaining = [], 0, iter(spans)
        for length, count in stems:
            members = [next(remaining) for _ in range(count)]
            first_row, tails = row, []
            for batch in _batches(members, length, window):
                tails.append(self._tails(batch, row, length, window))
                row += self._fan * sum(len(span.tokens) for span in batch)
            stem = self._locate(_slots(members[0], np.arange(length))) if length else None
            groups.append(_Group(slice(first_row, row), stem, tails))
        return groups

    def _tails(self, spans: list[Span], row: int, stem: int, window: int | None) -> _Tails:
        firsts = np.array([_first_key(span, stem, window) for span in spans])[:, None]
        starts = np.array([span.start for span in spans])[:, None]
        ends = np.array([span.end for span in spans])[:, None]
        keys = firsts + np.arange((ends - firsts).max())
        # Padding repeats a sequence's last key and query, so nothing foreign is ever read.
        slots = [
            _slots(span, own) for span, own in zip(spans, np.minimum(keys, ends - 1), strict=True)
        ]
        counts = (ends - starts) * self._fan
        padded = np.arange(counts.max())
        offsets = np.minimum(padded, counts - 1)
        distance = (starts + offsets // self._fan)[:, :, None] - keys[:, None, :]
        hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
        mask = torch.zeros(hidden.shape, dtype=self._decoder.dtype)
        mask = mask.masked_fill_(torch.from_numpy(hidden), -torch.inf)[None]
        located = self._locate(np.concatenate(slots))
        if counts.min() == counts.max():
            return _Tails(slice(row, row + offsets.size), located, mask, None)
        rows = row + counts.cumsum(0) - counts + offsets
        unpadded = np.flatnonzero(padded < counts)
        return _Tails(torch.from_numpy(rows.ravel()), located, mask, torch.from_numpy(unpadded))

    def _locate(self, slots: Indices) -> slice | Tensor:
        if (np.diff(slots) == 1).all():
            return slice(int(slots[0]), int(slots[-1]) + 1)
        return torch.from_numpy((self._plane_starts + slots).ravel())


def _stems(spans: Sequence[Span]) -> Iterator[tuple[int, list[int]]]:
    """Each stem's length and the spans on it, those of like size together. A length may be 0."""
    sharing, loose = defaultdict(list), []
    by_size = sorted(range(len(spans)), key=lambda i: (len(spans[i].tokens), spans[i].end))
    for member in by_size:
        span = spans[member]
        is_long = span.start >= _SHORTEST_SHARED_STEM
        sharing[span.pages[_SHORTEST_SHARED_STEM // PAGE_SIZE - 1] if is_long else ~member].append(
            member
        )
    for members in sharing.values():
        cached = min(spans[member].start for member in members) // PAGE_SIZE
        pages = np.array([spans[member].pages[:cached] for member in members])
        if len(members) > 1:
            # A page is only ever shared together with all the text before it.
            yield int(np.flatnonzero((pages == pages[0]).all(0))[-1] + 1) * PAGE_SIZE, members
            continue
        breaks = np.flatnonzero(np.diff(pages[0]) != 1)
        unbroken = int(breaks[0] + 1 if len(breaks) else cached) * PAGE_SIZE
        if unbroken >= _SHORTEST_OWN_STEM:
            yield unbroken, members
        else:
            loose += members
    if loose:
        yield 0, loose


def _batches(spans: list[Span], stem: int, window: int | None) -> Iterator[list[Span]]:
    """Cut the spans into runs, wherever padding would cost more than another call."""
    batch: list[Span] = []
    most_queries = most_keys = 0
    for span in spans:
        queries, keys = len(span.tokens) + _COPY_COST, span.end - _first_key(span, stem, window)
        apart = len(batch) * most_queries * most_keys + queries * keys + _CALL_COST
        most_queries, most_keys = max(most_queries, queries), max(most_keys, keys)
        if (len(batch) + 1) * most_queries * most_keys > apart:
            yield batch
            batch, most_queries, most_keys = [], queries, keys
        batch.append(span)
    yield batch


def _first_key(span: Span, stem: int, window: int | None) -> int:
    return stem if window is None else max(0, span.start - window + 1)


def _slots(span: Span, positions: Indices) -> Indices:
    first = int(positions[0]) // PAGE_SIZE
    pages = np.array(span.pages[first : int(positions[-1]) // PAGE_SIZE + 1], dtype=np.int64)
    return pages[positions // PAGE_SIZE - first] * PAGE_SIZE + positions % PAGE_SIZE


def _read(cache: Tensor, where: slice | Tensor, sequences: int) -> Sequence[Tensor]:
    """Keys and values, each [kv_heads, sequences, keys, width]."""
    planes, _, width = cache.shape
    if isinstance(where, slice):
        found = cache[:, where]
    else:
        found = cache.view(-1, width).index_select(0, where)
    return found.view(2, planes // 2, sequences, -1, width).unbind()


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)
