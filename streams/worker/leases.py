"""Which foreground responses nobody is listening to."""

import asyncio
from collections.abc import Iterable

from tokentape.schemas.requests import WATCH_SECONDS, Submit


class Leases:
    def __init__(self, abandon_seconds: float) -> None:
        # A subscriber may have stayed for almost a whole renewal period after the last renewal.
        self._term = abandon_seconds + WATCH_SECONDS
        self._time = asyncio.get_running_loop().time
        self._ends: dict[str, float] = {}
        self._tool_loops: set[str] = set()

    def grant(self, request: Submit) -> None:
        if not request.background:
            self._ends.setdefault(request.id, self._time() + self._term)
            if request.hosted:
                self._tool_loops.add(request.id)

    def renew(self, response_ids: Iterable[str]) -> None:
        held = self._ends.keys() & response_ids
        self._ends.update(dict.fromkeys(held, self._time() + self._term))

    def end(self, response_id: str) -> None:
        self._ends.pop(response_id, None)
        self._tool_loops.discard(response_id)

    def lapsed(self, generating: Iterable[str]) -> list[str]:
        """The abandoned responses. A tool loop keeps its lease between turns."""
        for finished in self._ends.keys() - generating - self._tool_loops:
            del self._ends[finished]
        now = self._time()
        return [response_id for response_id, end in self._ends.items() if end < now]
