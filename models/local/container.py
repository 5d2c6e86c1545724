"""A container's limits, which neither psutil nor torch's defaults reflect."""

import math
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def cpu_limit() -> float:
    try:
        allowed, period = (_CGROUP / "cpu.max").read_text().split()
        return int(allowed) / int(period)
    except (OSError, ValueError):  # There is no container, or its limit is "max".
        return math.inf


def free_memory() -> int:
    available = psutil.virtual_memory().available
    try:
        limit = int((_CGROUP / "memory.max").read_text())
    except (OSError, ValueError):
        return available
    # Not `memory.current`, which counts the cached pages of the checkpoint's files too.
    return max(0, min(available, limit - psutil.Process().memory_info().rss))
