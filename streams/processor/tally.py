"""What operators see of the processor's output: counts, and a log line for each response."""

import logging

from tokentape.schemas.deltas import CallEnd, DeltaFrame, Ending
from tokentape.streams.clock import seconds_since
from tokentape.streams.metrics import ANOMALIES, LAG, RESPONSES, TOOL_CALLS

logger = logging.getLogger(__name__)


class Tally:
    """A restart counts again what it publishes again: about a second's worth."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._lag = LAG.labels(model, "processor")
        # Each starts at 0: Prometheus misses a counter's first value, which may be the only one.
        for status in ("completed", "incomplete", "cancelled", "failed"):
            RESPONSES.labels(model, status)
        for status in ("complete", "truncated", "malformed"):
            TOOL_CALLS.labels(model, status)
        for mark in ("truncated", "malformed", "undeclared", "in_unclosed_reasoning", "too_long"):
            ANOMALIES.labels(model, mark)

    def count(self, frame: DeltaFrame) -> None:
        self._lag.observe(seconds_since(frame["at"]))
        for response_id, _, deltas in frame["groups"]:
            for delta in deltas:
                if delta[0] == "call_end":
                    self._count_call(delta[3])
                elif delta[0] == "ended":
                    self._count_response(response_id, delta[3])

    def _count_call(self, call: CallEnd) -> None:
        TOOL_CALLS.labels(self._model, call["status"]).inc()
        for mark in call["marks"]:
            ANOMALIES.labels(self._model, mark).inc()

    def _count_response(self, response_id: str, ending: Ending) -> None:
        status, usage = ending["status"], ending["usage"]
        cause = ending["error"]["code"] if "error" in ending else ending.get("reason")
        RESPONSES.labels(self._model, status).inc()
        logger.info(
            "%s %s: %d tokens in, %d out",
            response_id,
            f"{status} ({cause})" if cause else status,
            usage["input"],
            usage["output"],
            extra={"fields": {"model": self._model, "status": status, "cause": cause, **usage}},
        )
