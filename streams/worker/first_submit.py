"""Of several submits of one turn, the first on the log wins."""

from itertools import islice

from tokentape.streams.log.base import Entry, Log, Topic

REMEMBERED_KEYS = 4096


class SubmitKeys:
    """The keys of a stretch of `requests` that ends where the worker is reading."""

    def __init__(self, log: Log, topic: Topic, partition: int, start: int) -> None:
        self._log, self._topic, self._partition = log, topic, partition
        self._start = start
        self._offsets: dict[bytes, int] = {}

    async def is_repeat(self, entry: Entry, absent_before: int) -> bool:
        """Whether the entry's key stands before it, given that it is absent before that offset."""
        if absent_before < self._start:
            await self._read_back_to(absent_before)
        if entry.key in self._offsets:
            return True
        if entry.key:
            self._offsets[entry.key] = entry.offset
        if len(self._offsets) > 2 * REMEMBERED_KEYS:
            forgotten = len(self._offsets) - REMEMBERED_KEYS
            self._offsets = dict(islice(self._offsets.items(), forgotten, None))
            self._start = next(iter(self._offsets.values()))
        return False

    async def _read_back_to(self, start: int) -> None:
        earlier: dict[bytes, int] = {}
        async for batch in self._log.read(self._topic, self._partition, start, self._start):
            for entry in batch:
                if entry.key:
                    earlier.setdefault(entry.key, entry.offset)
        later = {key: offset for key, offset in self._offsets.items() if key not in earlier}
        self._start, self._offsets = start, earlier | later
