"""Publishing without a wait for each write, for folds that confirm before they snapshot."""

import asyncio

from tokentape.streams.log.base import Log, Topic


class Outbox:
    def __init__(self, log: Log, topic: Topic, partition: int) -> None:
        self._log, self._topic, self._partition = log, topic, partition
        self._in_flight: set[asyncio.Future[int]] = set()
        self._error: BaseException | None = None
        self.end = 0
        """The offset after the last value known to be on the log."""

    async def send(self, value: bytes | None, key: bytes | None = None) -> asyncio.Future[int]:
        self._raise_any_error()
        sent = asyncio.ensure_future(await self._log.send(self._topic, self._partition, value, key))
        self._in_flight.add(sent)
        sent.add_done_callback(self._settle)
        return sent

    async def confirm(self) -> None:
        """Return only if each value sent so far is on the log."""
        if self._in_flight:
            await asyncio.wait(self._in_flight)
        self._raise_any_error()

    def _settle(self, sent: asyncio.Future[int]) -> None:
        self._in_flight.discard(sent)
        try:
            self.end = max(self.end, sent.result() + 1)
        except (Exception, asyncio.CancelledError) as error:
            self._error = error

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error
