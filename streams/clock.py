"""Time as the log writes it, and the beat on which partitions do their chores."""

import asyncio
import time

CHORE_GRACE_SECONDS = 0.05
"""A chore that is due waits this long for a step, since just after one it holds up no token."""


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def seconds_since(ms: int) -> float:
    """Never negative, though the time may come from another machine's clock."""
    return max(0.0, time.time() - ms / 1000)


def next_beat(period: float) -> float:
    """The event loop's next time that is a multiple of `period`, and at least a quarter off.

    Partitions that do a chore on the beat share one wake-up and one request to the broker.
    """
    earliest = asyncio.get_running_loop().time() + period / 4
    return earliest + -earliest % period
