"""What a step asks of a device."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


class Span(NamedTuple):
    """Consecutive tokens of one sequence, whose earlier ones are in the cache."""

    tokens: list[int]
    start: int
    pages: list[int]
    wanted: list[int]
    """The offsets in `tokens` after which logits are needed."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Runner(Protocol):
    """A decoder and its paged cache of keys and values, on one kind of device."""

    page_size: int
    page_count: int

    def logits(self, spans: Sequence[Span]) -> Tensor:
        """Cache the spans and return a row for each wanted offset, in the order given.

        A span may read pages that another span of the same call fills.
        """


class Rows(NamedTuple):
    """Spans laid end to end, one entry per token."""

    tokens: list[int]
    positions: list[int]
    slots: list[int]
    wanted: list[list[int]]
    """For each span, its wanted rows."""


def flatten(spans: Sequence[Span], page_size: int) -> Rows:
    rows = Rows([], [], [], [])
    for span in spans:
        positions = range(span.start, span.end)
        rows.wanted.append([len(rows.tokens) + offset for offset in span.wanted])
        rows.tokens.extend(span.tokens)
        rows.positions.extend(positions)
        rows.slots.extend(
            span.pages[position // page_size] * page_size + position % page_size
            for position in positions
        )
    return rows
