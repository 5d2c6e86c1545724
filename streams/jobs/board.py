"""The `jobs` topic as tables in memory. Every edge and job runner keeps its own copy."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Any

from tokentape.schemas.codec import decode, encode
from tokentape.schemas.facts import Fact
from tokentape.schemas.files import File
from tokentape.schemas.jobs import (
    Batch,
    Decision,
    Finish,
    Halt,
    Offer,
    OpenCall,
    Progress,
    Result,
    Runner,
)
from tokentape.streams.log.base import FILLER_KEY, Entry, Log, LogUnavailable, Topic
from tokentape.streams.unreadable import set_aside

JOBS = Topic("jobs", "compacted")
FILES = Topic("files", "compacted")
RESULTS = Topic("results", "compacted")
PARKED = Topic("parked", "retention")

CATCH_UP_SECONDS = 30.0
RETRY_SECONDS = 0.5


class Board:
    """Shows only what is on the log, so all copies pass through the same states."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self._kinds: dict[str, tuple[type[Fact], dict[str, Any]]] = {}
        self.files: dict[str, File] = self._table(File)
        self.batches: dict[str, Batch] = self._table(Batch)
        self.progress: dict[str, Progress] = self._table(Progress)
        self.halts: dict[str, Halt] = self._table(Halt)
        self.finishes: dict[str, Finish] = self._table(Finish)
        self.offers: dict[str, Offer] = self._table(Offer)
        self.runners: dict[str, Runner] = self._table(Runner)
        self.calls: dict[str, OpenCall] = self._table(OpenCall)
        self.results: dict[str, Result] = self._table(Result)
        self.decisions: dict[str, Decision] = self._table(Decision)
        self.listeners: set[Callable[[Fact], None]] = set()
        """Each is told of every fact that is written or deleted."""
        self.loaded = asyncio.Event()
        self._rival_keys: dict[str, list[bytes]] = {}
        self._offset = 0
        self._moved = asyncio.Event()

    async def run(self) -> None:
        """Keep up with the log until cancelled."""
        while not self.loaded.is_set():
            try:
                await self._load()
            except LogUnavailable:
                await asyncio.sleep(RETRY_SECONDS)
        async with aclosing(self.log.follow(JOBS, {0: self._offset})) as batches:
            async for batch in batches:
                for entry in batch:
                    self._apply(entry)
                self._advance(batch[-1].offset + 1)

    async def catch_up(self) -> None:
        """Return once the tables reflect all that was written before this call."""
        if not self.loaded.is_set():
            await self._reach(0)
        _, end = await self.log.bounds(JOBS, 0)
        await self._reach(end)

    async def write(self, put: Iterable[Fact] = (), drop: Iterable[Fact] = ()) -> None:
        """Write in the order given, and return once the tables show it."""
        values: list[tuple[bytes, bytes | None]] = [
            (_new_key(fact), encode(fact.to_json())) for fact in put
        ]
        values += [(key, None) for fact in drop for key in self._keys_of(fact)]
        if offsets := await send_all(self.log, JOBS, values):
            await self._reach(offsets[-1] + 1)

    def _table(self, kind: type[Fact]) -> dict[str, Any]:
        return self._kinds.setdefault(kind.kind, (kind, {}))[1]

    def _keys_of(self, fact: Fact) -> list[bytes]:
        path = f"{fact.kind}/{fact.name}"
        # The winner goes last, so that a crash half way promotes no rival.
        return self._rival_keys.get(path, [])[::-1] if fact.first_wins else [path.encode()]

    async def _load(self) -> None:
        for topic in (JOBS, FILES, RESULTS, PARKED):
            await self.log.ensure(topic, 1)
        first, end = await self.log.bounds(JOBS, 0)
        # Most of what awaits compaction is dead, and need not be decoded.
        standing: dict[bytes | None, Entry] = {}
        async for batch in self.log.read(JOBS, 0, first, end):
            for entry in batch:
                if entry.value is None:
                    standing.pop(entry.key, None)
                else:
                    standing[entry.key] = entry
        for entry in standing.values():
            self._apply(entry)
        self.loaded.set()
        self._advance(end)

    def _apply(self, entry: Entry) -> None:
        if entry.key == FILLER_KEY:
            return
        changed = None
        with set_aside(JOBS, entry):
            changed = self._change(entry.key or b"", entry.value)
        if changed:
            for listener in self.listeners:
                listener(changed)

    def _change(self, key: bytes, value: bytes | None) -> Fact | None:
        path = key.decode()
        kind, table = self._kinds[path.partition("/")[0]]
        if kind.first_wins:
            path = path.rpartition("#")[0]
        name = path.partition("/")[2]
        if value is None:
            if (rivals := self._rival_keys.get(path)) and key != rivals[0]:
                return None
            self._rival_keys.pop(path, None)
            dropped: Fact | None = table.pop(name, None)
            return dropped
        fact = kind.model_validate(decode(value))
        if kind.first_wins:
            self._rival_keys.setdefault(path, []).append(key)
            if name in table:
                return None
        table[name] = fact
        return fact

    def _advance(self, offset: int) -> None:
        self._offset = offset
        self._moved.set()
        self._moved = asyncio.Event()

    async def _reach(self, offset: int) -> None:
        try:
            async with asyncio.timeout(CATCH_UP_SECONDS):
                while self._offset < offset or not self.loaded.is_set():
                    await self._moved.wait()
        except TimeoutError:
            raise LogUnavailable("the jobs topic cannot be read") from None


def _new_key(fact: Fact) -> bytes:
    suffix = f"#{secrets.token_hex(6)}" if fact.first_wins else ""
    return f"{fact.kind}/{fact.name}{suffix}".encode()


async def send_all(
    log: Log, topic: Topic, values: Iterable[tuple[bytes | None, bytes | None]], partition: int = 0
) -> list[int]:
    """Append these keys and values with one wait for all, and return their offsets."""
    sent: list[Awaitable[int]] = []
    try:
        for key, value in values:
            sent.append(await log.send(topic, partition, value, key))
    except LogUnavailable:
        await asyncio.gather(*sent, return_exceptions=True)
        raise
    return await asyncio.gather(*sent)
