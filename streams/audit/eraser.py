"""Carries out erasures: on the `records` topic, and among the index's search terms.

An erasure is one marker on the ledger. Every edge that reads it drops the response from its index
and deletes whatever pieces of it stand on `records`, then or later, so a crash between the two
steps or a record that is published again changes nothing.
"""

import asyncio

from tokentape.schemas.ids import place_of
from tokentape.streams.audit.index import Index
from tokentape.streams.audit.indexer import Indexer, insisting
from tokentape.streams.log.base import Log
from tokentape.streams.tasks import task_group

SCRUB_SECONDS = 600.0
"""A scrub rewrites all search terms, so erasures that come close together share one."""
_PIECES_AT_ONCE = 1000


class Eraser:
    def __init__(self, log: Log, index: Index, indexer: Indexer) -> None:
        self._log, self._index, self._indexer = log, index, indexer
        self._needs_scrub = asyncio.Event()
        self._needs_scrub.set()  # The last run may have stopped before its scrub.
        indexer.on_erased.append(lambda _: self._needs_scrub.set())

    async def run(self) -> None:
        await insisting(self._indexer.reach_ledger)
        async with task_group() as tasks:
            tasks.create_task(self._keep_deleting())
            tasks.create_task(self._keep_scrubbing())

    async def _keep_deleting(self) -> None:
        while await self._indexer.may_have_leftovers.wait():
            self._indexer.may_have_leftovers.clear()
            if self._index.erased_pieces(1):
                await insisting(self._delete_pieces)

    async def _delete_pieces(self) -> None:
        # Another edge's deletions may be just ahead, and ours show up the same way.
        await self._indexer.reach_all()
        sends = [
            await self._log.send(topic, place.partition, None, key.encode())
            for key in self._index.erased_pieces(_PIECES_AT_ONCE)
            if (place := place_of(key.id)) and (topic := self._indexer.records_topic(place))
        ]
        if await asyncio.gather(*sends):
            self._indexer.may_have_leftovers.set()

    async def _keep_scrubbing(self) -> None:
        while await self._needs_scrub.wait():
            self._needs_scrub.clear()
            if self._index.has_erasures():
                await insisting(self._scrub)
                await asyncio.sleep(SCRUB_SECONDS)

    async def _scrub(self) -> None:
        begin = True
        while self._index.calls.scrub(begin):
            begin = False
            await asyncio.sleep(0.005)
        self._index.database.empty_journal()
