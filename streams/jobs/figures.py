"""What operators see of one partition's jobs."""

from collections import Counter
from collections.abc import Iterable

from tokentape.schemas.jobs import Tally
from tokentape.streams.jobs.job import Job
from tokentape.streams.metrics import BATCH_LINES, DISPATCHED_CALLS, PARKED_CALLS


class Figures:
    """A restart counts again what it does again: about a second's worth."""

    def __init__(self, model: str) -> None:
        self.dispatched = DISPATCHED_CALLS.labels(model)
        self._completed = BATCH_LINES.labels(model, "completed")
        self._failed = BATCH_LINES.labels(model, "failed")
        self._gauges = {
            state: PARKED_CALLS.labels(model, state) for state in ("approval_requested", "unknown")
        }
        self._parked: Counter[str | None] = Counter()

    def count_line(self, tally: Tally) -> None:
        (self._failed if tally.failed else self._completed).inc()

    def show_parked(self, jobs: Iterable[Job]) -> None:
        """Partitions share the gauges, so each moves them by its own change."""
        parked = Counter(call.state for job in jobs if job.is_paused for call in job.calls)
        for state, gauge in self._gauges.items():
            gauge.inc(parked[state] - self._parked[state])
        self._parked = parked
