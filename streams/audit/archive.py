"""An edge's view of finished responses: it reads records by the index, and erases them."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from tokentape.schemas.base import Refusal
from tokentape.schemas.codec import encode
from tokentape.schemas.ids import Place, place_of
from tokentape.schemas.ledger import Erasure
from tokentape.schemas.records import Record
from tokentape.streams.audit.eraser import Eraser
from tokentape.streams.audit.index import Index, Location, RecordName
from tokentape.streams.audit.indexer import Indexer
from tokentape.streams.audit.ledger import LEDGER
from tokentape.streams.audit.pieces import decode_record, joined, read_values
from tokentape.streams.clock import now_ms
from tokentape.streams.log.base import Log
from tokentape.streams.tasks import task_group

PATIENCE_SECONDS = 20.0
"""How long a request waits for the index before it is refused."""
_BATCH_BYTES = 2 << 20


class Archive:
    def __init__(self, log: Log, data: Path) -> None:
        self._log = log
        self.index = Index(data.expanduser() / "index")
        self._indexer = Indexer(log, self.index)
        self._eraser = Eraser(log, self.index, self._indexer)
        self.stored = self.index.responses.stored
        self.on_erased = self._indexer.on_erased

    async def run(self) -> None:
        """Keep the index up to date until cancelled, then close it."""
        try:
            async with task_group() as tasks:
                tasks.create_task(self._eraser.run())
                await self._indexer.run()
        finally:
            self.index.database.close()

    async def catch_up(self) -> None:
        """Wait until the index reflects all that is on the log now."""
        async with _patience():
            await self._indexer.reach_all()

    async def catch_up_ledger(self) -> None:
        """Wait until `is_erased` knows of every erasure so far."""
        async with _patience():
            await self._indexer.reach_ledger()

    async def reach(self, model_key: str, partition: int, offset: int) -> None:
        """Wait until the records before this offset are indexed."""
        async with _patience():
            await self._indexer.reach_records(Place(model_key, partition), offset)

    def is_erased(self, response_id: str) -> bool:
        return self.index.is_erased(response_id)

    def is_final(self, response_id: str) -> bool:
        """Whether the record that ends the response is indexed."""
        return self.index.responses.is_final(response_id)

    def tenant_of(self, response_id: str) -> str | None:
        owner = self.index.responses.owner(response_id)
        return owner[0] if owner else None

    async def records(self, response_id: str) -> list[Record]:
        """The response's records in order, or none if it is unknown or erased."""
        batches = self.read_in_batches(self.index.record_names(response_id))
        records = [decode_record(data) async for batch in batches for data in batch if data]
        return [] if self.is_erased(response_id) else records

    async def read_in_batches(self, names: list[RecordName]) -> AsyncIterator[list[bytes | None]]:
        """Each record as stored, or None if it is gone, a few megabytes at a time."""
        batch: list[tuple[RecordName, Location]] = []
        size = 0
        for count, name in enumerate(names, 1):
            batch.append((name, location := self.index.locate(name)))
            size += location.size
            if size >= _BATCH_BYTES or count == len(names):
                found = await self._fetch(batch)
                absent = [name for (name, _), data in zip(batch, found, strict=True) if not data]
                if not all(self.is_erased(response_id) for response_id, _ in absent):
                    # The index has yet to see the record, its repeat or its erasure.
                    await self.catch_up()
                    found = await self._fetch(
                        [(each, self.index.locate(each)) for each, _ in batch]
                    )
                yield found
                batch, size = [], 0
                await asyncio.sleep(0)

    async def erase(self, tenant: str, response_id: str) -> None:
        """The caller has checked that the response is the tenant's. It need have no record yet."""
        if not self.is_erased(response_id):
            marker = Erasure(tenant=tenant, id=response_id, at=now_ms())
            await self._log.append(LEDGER, 0, encode(marker.to_json()))
            await self.catch_up_ledger()

    async def _fetch(self, batch: list[tuple[RecordName, Location]]) -> list[bytes | None]:
        places = [place_of(response_id) for (response_id, _), _ in batch]
        offsets: defaultdict[Place | None, list[int]] = defaultdict(list)
        for place, (_, location) in zip(places, batch, strict=True):
            offsets[place] += location.offsets
        values: dict[Place | None, dict[int, bytes]] = {
            place: await read_values(self._log, topic, place.partition, offsets[place])
            for place in offsets
            if place and (topic := self._indexer.records_topic(place))
        }
        return [
            joined(values.get(place, {}), location.offsets)
            if location.is_whole and not self.is_erased(response_id)
            else None
            for place, ((response_id, _), location) in zip(places, batch, strict=True)
        ]


@asynccontextmanager
async def _patience() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            yield
    except TimeoutError:
        raise Refusal(
            "This edge's index is still catching up with the log. Try again shortly.",
            status=503,
            code="index_behind",
        ) from None
