"""Time as the log writes it."""

import time


def now_ms() -> int:
    return time.time_ns() // 1_000_000
