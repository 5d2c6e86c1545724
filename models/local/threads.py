"""How many threads a CPU step may use.

torch's threads spin while they wait for each other, so one that loses its core stalls them all:
two threads on one and a half free cores are several times slower than one.
"""

import math
import os
import threading
import time

import psutil
import torch

from tokentape.models.local.container import cpu_limit

_SAMPLE_SECONDS = 0.5
_TOLERATED_LOAD = 0.35
"""How much of a core other processes may use before it is left to them."""


class ThreadGovernor:
    """Follows the number of cores that other processes leave idle."""

    def __init__(self, fixed: int | None, *, shares_process: bool) -> None:
        self._fixed = fixed
        allowed = getattr(os, "sched_getaffinity", None)
        self._cpus = sorted(allowed(0)) if allowed else range(psutil.cpu_count() or 1)
        cores = min(len(self._cpus), psutil.cpu_count(logical=False) or math.inf, cpu_limit())
        # On a small machine the event loop does its work between steps, and needs no core.
        self._most = max(1, int(cores) - (shares_process and cores > 4))
        self._last = self._sample()
        self.threads = fixed or 1

    def apply(self) -> None:
        """Call before each step, on the thread that runs it."""
        if not self._fixed and time.monotonic() - self._last[0] >= _SAMPLE_SECONDS:
            before, self._last = self._last, self._sample()
            others = (self._last[1] - before[1]) / (self._last[0] - before[0])
            self.threads = max(1, min(self._most, int(len(self._cpus) - others + _TOLERATED_LOAD)))
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)

    def _sample(self) -> tuple[float, float]:
        """The time, and the seconds spent on our CPUs by other processes and the event loop."""
        times = psutil.cpu_times(percpu=True)
        busy = sum(t.user + t.nice + t.system for cpu, t in enumerate(times) if cpu in self._cpus)
        return time.monotonic(), busy - time.process_time() + _main_thread_time()


def _main_thread_time() -> float:
    if not hasattr(time, "pthread_getcpuclockid"):
        return 0
    return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
