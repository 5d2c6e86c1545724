"""Which of a partition's responses an edge keeps in memory, and for how long."""

import time
from collections import OrderedDict
from weakref import WeakValueDictionary

from tokentape.schemas.base import Failure, Json
from tokentape.streams.audit.archive import Archive
from tokentape.streams.edge.transcript import Transcript

RETRY_WINDOW_SECONDS = 600.0
"""How long a response with an Idempotency-Key and no record stays for a retry to find."""
PARKED_SECONDS = 30.0
"""A tool loop that is paused for this long may well stay so for days."""
_MOST_KEPT_FOR_RETRY = 4096


class Memory:
    def __init__(self) -> None:
        self.held: dict[str, Transcript] = {}
        """Those that the index may not have in full."""
        self.known: WeakValueDictionary[str, Transcript] = WeakValueDictionary()
        """Those, and any other that someone still reads."""
        self.queued: dict[str, Transcript] = {}
        self.in_flight: set[str] = set()
        self._settled: dict[Transcript, float] = {}
        """Those that are paused or ended, and since when."""
        self._kept_for_retry: OrderedDict[Transcript, float] = OrderedDict()

    def queue(self, request: Json) -> Transcript:
        transcript = self.queued[request["id"]] = Transcript(request)
        self.hold(transcript)
        return transcript

    def hold(self, transcript: Transcript) -> None:
        self.held[transcript.id] = self.known[transcript.id] = transcript
        if "batch" not in transcript.request:
            self.in_flight.add(transcript.id)

    def settle(self, transcript: Transcript) -> None:
        self.in_flight.discard(transcript.id)
        self._settled[transcript] = time.monotonic()

    def lose(self, transcript: Transcript, failure: Failure) -> None:
        transcript.lost = failure
        for by_id in (self.held, self.known, self.queued):
            by_id.pop(transcript.id, None)
        self.in_flight.discard(transcript.id)
        self._settled.pop(transcript, None)
        self._kept_for_retry.pop(transcript, None)
        transcript.interrupt(failure)

    def release(self, archive: Archive | None, position: int, indexed: int) -> None:
        """Let go of what need not be in memory. There is no `archive` while it is behind.

        `position` and `indexed` are the tape offsets that the edge and the index have reached.
        """
        now, kept = time.monotonic(), self._kept_for_retry
        for transcript, since in list(self._settled.items()):
            if not transcript.is_at_rest:
                del self._settled[transcript]
            elif transcript.offsets[-1] <= position and _may_go(
                transcript, archive, now - since, indexed
            ):
                del self._settled[transcript]
                if self.held.get(transcript.id) is transcript:
                    del self.held[transcript.id]
                if not transcript.request["archive"] and "absent_before" in transcript.request:
                    kept[transcript] = now + RETRY_WINDOW_SECONDS
                    transcript.drop_renderings()
        while kept and (len(kept) > _MOST_KEPT_FOR_RETRY or next(iter(kept.values())) < now):
            kept.popitem(last=False)


def _may_go(
    transcript: Transcript, archive: Archive | None, seconds_at_rest: float, indexed: int
) -> bool:
    if not transcript.request["archive"]:
        return bool(transcript.ending)
    if archive is None:
        return False
    if not transcript.ending and seconds_at_rest < PARKED_SECONDS:
        return False
    if transcript.offsets[-1] <= indexed:  # Even with no record: none will come now.
        return True
    # One long response holds that offset back, so the index is also asked about each.
    if transcript.ending:
        return archive.is_final(transcript.id)
    records = sum(kind in ("opened", "note") for kind, *_ in transcript.deltas)
    return len(archive.index.record_names(transcript.id)) >= records
