"""Requests that some edge accepted and no worker has opened yet."""

import asyncio
from collections import OrderedDict

from tokentape.schemas.base import Json
from tokentape.schemas.codec import decode
from tokentape.schemas.requests import Submit
from tokentape.streams.log.base import Log, Topic
from tokentape.streams.unreadable import set_aside


class Unopened:
    """Reads `requests` only when asked, and each part of it once."""

    def __init__(self, log: Log, topic: Topic, partition: int) -> None:
        self._log, self._topic, self._partition = log, topic, partition
        self._offsets: OrderedDict[bytes, int] = OrderedDict()
        self._end = 0
        self._scanning = asyncio.Lock()

    async def find(self, response_id: str, start: int) -> tuple[int, Json] | None:
        """The offset and the `Submit` of the response, if it stands at or after `start`."""
        _, end = await self._log.bounds(self._topic, self._partition)
        async with self._scanning:
            await self._scan(start, end)
        if (offset := self._offsets.get(f"{response_id}/0".encode())) is not None:
            async for batch in self._log.read(self._topic, self._partition, offset, offset + 1):
                with set_aside(self._topic, batch[0]):
                    return offset, Submit.model_validate(decode(batch[0].value)).to_json()
        return None

    async def _scan(self, start: int, end: int) -> None:
        while self._offsets and next(iter(self._offsets.values())) < start:
            self._offsets.popitem(last=False)
        if (start := max(start, self._end)) < end:
            async for batch in self._log.read(self._topic, self._partition, start, end):
                for entry in batch:
                    if entry.key:
                        self._offsets.setdefault(entry.key, entry.offset)
            self._end = end
