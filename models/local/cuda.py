"""Paged attention on a GPU, from torch's own flash kernel, with CUDA graphs for small steps."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from tokentape.models.local.batch import Span, flatten
from tokentape.models.local.decoder import Decoder

PAGE_SIZE = 256
"""The kernel takes no smaller page."""
GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_LOGITS_BYTES = 2 * (sum(GRAPH_SIZES) + 512) + 40 * 64
"""For each token of the vocabulary: every graph's output, a full step's, and the sampler's sort."""
_MOST_REREAD_BYTES = 16 << 30
"""A GPU reads about this much in the time that a graph saves."""


def affordable_tokens(decoder: Decoder) -> int:
    """How many tokens fit in the free memory, less room for activations, graphs and sampling."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(decoder.device)
    reserve = max(2 << 30, total // 10) + _LOGITS_BYTES * decoder.vocabulary_size
    return max(0, free - reserve) // decoder.bytes_per_token // PAGE_SIZE * PAGE_SIZE


def capture(runs: Sequence[Callable[[], None]]) -> list[Callable[[], None]]:
    """Record each function as a graph. They never overlap, so they share the largest's memory."""
    pool = torch.cuda.graph_pool_handle()
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    replays: list[Callable[[], None]] = []
    for run in reversed(runs):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            run()  # Libraries set themselves up on first use, which a graph cannot hold.
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=side):
            run()
        replays.insert(0, graph.replay)
    return replays


class CudaRunner:
    def __init__(self, decoder: Decoder, cache_tokens: int) -> None:
        self.page_size = PAGE_SIZE
        self.page_count = -(-cache_tokens // PAGE_SIZE)
        self._decoder = decoder
        self._table_width = -(-decoder.context_length // PAGE_SIZE)
        # The extra page takes what a graph's unused rows write.
        shape = (2, (self.page_count + 1) * PAGE_SIZE, decoder.kv_heads, decoder.width)
        self._cache = [
            torch.zeros(shape, dtype=decoder.dtype, device=decoder.device)
            for _ in range(decoder.depth)
        ]
        self._idle_row = np.array(
            [0, 0, self.page_count * PAGE_SIZE] + [self.page_count] * self._table_width, np.int32
        )
        self._inputs = self._upload(np.tile(self._idle_row, (GRAPH_SIZES[-1], 1)))
        self._outputs: dict[int, Tensor] = {}
        # Routing to experts may read counts back to the host, which a graph cannot do.
        sizes = () if decoder.has_experts else GRAPH_SIZES
        self._graphs = capture([self._fixed_step(size) for size in sizes])

    def logits(self, spans: Sequence[Span]) -> Tensor:
        rows = flatten(spans, PAGE_SIZE)
        counts = [len(span.tokens) for span in spans]
        wanted = self._upload(np.array([row for own in rows.wanted for row in own], np.int64))
        columns = np.array([rows.tokens, rows.positions, rows.slots], np.int32)
        table = np.full((len(spans), self._table_width), self.page_count, np.int32)
        for pages, span in zip(table, spans, strict=True):
            pages[: len(span.pages)] = span.pages

        graph = bisect_left(GRAPH_SIZES, len(rows.tokens))
        # In a graph each token is a sequence of its own, so forced tokens and drafts fit too. But
        # each then reads all its keys again, which is too slow for a chunk of a long prompt.
        reread = sum((len(span.tokens) - 1) * span.end for span in spans)
        is_cheap = reread * self._decoder.bytes_per_token <= _MOST_REREAD_BYTES
        if graph < len(self._graphs) and is_cheap:
            size = GRAPH_SIZES[graph]
            inputs = np.tile(self._idle_row, (size, 1))
            inputs[: len(rows.tokens)] = np.hstack([columns.T, table.repeat(counts, axis=0)])
            self._inputs[:size].copy_(torch.from_numpy(inputs), non_blocking=True)
            self._graphs[graph]()
            return self._outputs[size][wanted]
        return self._forward(
            self._upload(columns),
            self._upload(table),
            query_starts=self._upload(np.array([0, *accumulate(counts)], np.int32)),
            lengths=self._upload(np.array([span.end for span in spans], np.int32)),
            most_queries=max(counts),
            wanted=wanted,
        )

    def _fixed_step(self, size: int) -> Callable[[], None]:
        def run() -> None:
            inputs = self._inputs[:size]
            self._outputs[size] = self._forward(
                inputs[:, :3].T,
                inputs[:, 3:].contiguous(),
                query_starts=torch.arange(size + 1, dtype=torch.int32, device=inputs.device),
                lengths=inputs[:, 1] + 1,
                most_queries=1,
                wanted=None,
            )

        return run

    def _forward(
        self,
        columns: Tensor,
        table: Tensor,
        *,
        query_starts: Tensor,
        lengths: Tensor,
        most_queries: int,
        wanted: Tensor | None,
    ) -> Tensor:
        decoder = self._decoder
        tokens, positions, slots = columns.long().contiguous()
        key_starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))

        def attend(layer: int, window: int | None, queries: Tensor, new: Tensor) -> Tensor:
            cache = self._cache[layer]
            cache.index_copy_(1, slots, torch.unflatten(new, 1, (2, -1)).transpose(0, 1))
            keys, values = torch.unflatten(cache, 1, (-1, PAGE_SIZE))
            attended = varlen_attn(
                queries.contiguous(),
                keys,
                values,
                query_starts,
                key_starts,
                most_queries,
                decoder.context_length,
                scale=decoder.scale,
                window_size=_visible(window, most_queries),
                enable_gqa=True,
                seqused_k=lengths,
                block_table=table,
                num_splits=1,  # Split keys with pages are reported wrong: pytorch#194167.
            )
            assert isinstance(attended, Tensor)
            return attended.flatten(1)

        return decoder(tokens, positions, attend, wanted)

    def _upload(self, array: NDArray[np.int32] | NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(array).to(self._decoder.device, non_blocking=True)


def _visible(window: int | None, most_queries: int) -> tuple[int, int]:
    """How many keys before and after its own a query sees, -1 being all."""
    if window is not None:
        return window - 1, 0
    # A lone query has no keys after it. Only with no limit at all does the kernel read a key once
    # for all the heads that share it.
    return -1, -1 if most_queries == 1 else 0
