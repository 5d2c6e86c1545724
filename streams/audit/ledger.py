"""The fold that seals each record into the ledger. It runs in the processor."""

from functools import partial

from tokentape.schemas.base import Json
from tokentape.schemas.codec import encode
from tokentape.schemas.ledger import Seal, record_digest
from tokentape.schemas.records import PieceKey
from tokentape.streams.audit.pieces import decode_record, joined, read_values, request_of
from tokentape.streams.catalog import ModelTopics
from tokentape.streams.log.base import Entry, FoldSpec, Log, Topic
from tokentape.streams.outbox import Outbox
from tokentape.streams.unreadable import set_aside

LEDGER = Topic("ledger", "forever")


def sealer_spec(log: Log, topics: ModelTopics) -> FoldSpec:
    opener = partial(Sealer.open, log, topics)
    return FoldSpec(f"{topics.stem}.sealer", topics.records, opener, is_urgent=lambda: False)


class Sealer:
    def __init__(self, log: Log, records: Topic, state: Json) -> None:
        self._log = log
        self._records = records
        self._loops: dict[str, tuple[str, str, int]] = dict(state.get("loops", {}))
        """Tenant, salt and time of each unfinished tool loop, which its notes lack."""
        self._pieces: dict[str, int] = dict(state.get("pieces", {}))
        """Offsets of pieces whose record is not whole yet. Their text stays out of the state."""
        self._ledger = Outbox(log, LEDGER, 0)

    @classmethod
    async def open(
        cls, log: Log, topics: ModelTopics, partition: int, state: Json | None
    ) -> "Sealer":
        await log.ensure(LEDGER, 1)
        return cls(log, topics.records, state or {})

    async def apply(self, entry: Entry) -> None:
        seal = None
        with set_aside(self._records, entry):
            key = PieceKey.decode(entry.key or b"")
            if entry.value is None:
                self._loops.pop(key.id, None)
                self._pieces.pop(key.encode().decode(), None)
            elif data := entry.value if key.pieces == 1 else await self._whole(key, entry):
                seal = self._seal(data)
        if seal:
            await self._ledger.send(encode(seal.to_json()))

    async def snapshot(self) -> Json:
        await self._ledger.confirm()
        return {"loops": dict(self._loops), "pieces": dict(self._pieces)}

    async def close(self) -> None:
        pass

    async def _whole(self, key: PieceKey, entry: Entry) -> bytes | None:
        names = [key._replace(piece=piece).encode().decode() for piece in range(key.pieces)]
        self._pieces[names[key.piece]] = entry.offset
        if not all(name in self._pieces for name in names):
            return None
        offsets = [self._pieces[name] for name in names]
        values = await read_values(self._log, self._records, entry.partition, offsets)
        # A piece is missing only if its key was written again, which brings us back here.
        if data := joined(values, offsets):
            for name in names:
                del self._pieces[name]
        return data

    def _seal(self, data: bytes) -> Seal | None:
        record = decode_record(data)
        response_id = record["id"]
        if response_id in self._loops:
            owner = self._loops[response_id]
        elif request := request_of(record):
            owner = request["tenant"], request["salt"], request["at"]
        else:
            return None  # A repeat from a loop that has ended, or part of an erased one.
        if record["final"]:
            self._loops.pop(response_id, None)
        else:
            self._loops[response_id] = owner
        tenant, salt, at = owner
        digest = record_digest(salt, data)
        return Seal(tenant=tenant, id=response_id, first=record["first"], at=at, digest=digest)
