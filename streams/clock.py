"""Time as the log writes it."""

import time


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def seconds_since(ms: int) -> float:
    """Never negative, though the time may come from another machine's clock."""
    return max(0.0, time.time() - ms / 1000)
