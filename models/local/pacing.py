"""How many prompt tokens fit in a step that live streams wait on.

What a prompt token costs depends on the model, the machine and how far into its prompt it lies, so
it is measured. Medians keep a step that was paused from counting.
"""

import math
from collections import deque
from statistics import median

_STRETCH = 3
"""How many times as long as a quiet step, which reads no prompt, a step may take."""
_REMEMBERED_STEPS = 5
_REMEASURE_STEPS = 16
_FEWEST_TOKENS = 4
"""So that a prompt ends, however much its tokens cost."""


class Pacer:
    def __init__(self, free_rows: int) -> None:
        self._free_rows = free_rows
        self._row_seconds: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._readings: deque[tuple[int, int, float]] = deque(maxlen=_REMEMBERED_STEPS)
        self._since_quiet = 0

    def record(self, stream_rows: int, prompt_tokens: int, seconds: float) -> None:
        rows = self._free_rows + stream_rows
        if prompt_tokens:
            self._readings.append((rows, prompt_tokens, seconds))
            self._since_quiet += 1
        else:
            self._row_seconds.append(seconds / rows)
            self._since_quiet = 0

    def prompt_tokens(self, stream_rows: int, most: int) -> int:
        """0 asks for a quiet step, to compare the others with."""
        if not self._row_seconds or self._since_quiet >= _REMEASURE_STEPS:
            return 0
        per_row = median(self._row_seconds)
        costs = [(seconds - rows * per_row) / tokens for rows, tokens, seconds in self._readings]
        per_token = median(costs or [per_row])
        spare = (_STRETCH - 1) * (self._free_rows + stream_rows) * per_row
        fitting = spare / per_token if per_token > 0 else math.inf
        return round(min(most, max(_FEWEST_TOKENS, fitting)))
