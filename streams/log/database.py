"""The embedded log's file: one SQLite table of entries, in partition and offset order."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tokentape.schemas.base import OperatorError
from tokentape.streams.log.base import Entry, LogUnavailable, Topic

SCHEMA_VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE partitions (
    id INTEGER PRIMARY KEY,
    topic TEXT NOT NULL,
    number INTEGER NOT NULL,
    kept TEXT NOT NULL,
    swept INTEGER NOT NULL DEFAULT 0,  -- Entries before this offset have expired or been compacted.
    UNIQUE (topic, number)
);
CREATE TABLE entries (
    position INTEGER PRIMARY KEY,  -- partitions.id << 40 | offset, so an append touches one tree.
    at INTEGER NOT NULL,
    key BLOB,
    padding BLOB,
    value BLOB
);
CREATE INDEX entries_by_key ON entries (key) WHERE key IS NOT NULL;
CREATE INDEX deletions ON entries (position) WHERE value IS NULL;
CREATE TABLE snapshots (
    fold TEXT NOT NULL,
    partition INTEGER NOT NULL,
    padding BLOB,
    value BLOB NOT NULL,
    PRIMARY KEY (fold, partition)
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""

_PAGE_BYTES = 2048
_PADDING = bytes(_PAGE_BYTES)
"""When SQLite moves a row to another page, even `secure_delete` may leave a copy behind. It moves
only the row's first page, so a value that must be erasable stands behind a page of zeros."""

_OFFSET_BITS = 40
_BATCH_ENTRIES = 500
_BATCH_BYTES = 1 << 20
_SWEEP_ENTRIES = 32


@dataclass(eq=False, slots=True)
class Partition:
    id: int
    number: int
    kept: str
    swept: int = 0
    end: int = 0

    @property
    def first(self) -> int:
        return self.swept if self.kept == "retention" else 0

    @property
    def base(self) -> int:
        return self.id << _OFFSET_BITS


Write = tuple[Partition, bytes | None, bytes | None]
"""Where to, the key and the value."""


class Database:
    """Every call is short and none waits for the disk, except `flush_to_disk`."""

    def __init__(self, folder: Path, name: str) -> None:
        self._path = folder / f"{name}.log.sqlite"
        try:
            with ExitStack() as stack:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.callback(os.close, _lock(folder / f"{name}.log.lock"))
                self._path.touch(mode=0o600)  # SQLite gives its side files the same mode.
                self._db = stack.enter_context(closing(self._connect()))
                self._prepare()
                self._flusher = stack.enter_context(closing(self._connect()))
                self.topics = self._load_topics()
                self.close = stack.pop_all().close
        except (OSError, sqlite3.Error) as error:
            raise OperatorError(f"cannot open the log at {self._path}: {error}") from None

    def create(self, topic: Topic, partitions: int) -> None:
        insert = "INSERT INTO partitions (topic, number, kept) VALUES (?, ?, ?) RETURNING id"
        with self._transaction():
            ids = [
                self._db.execute(insert, (topic.name, number, topic.kept)).fetchall()[0][0]
                for number in range(partitions)
            ]
        self.topics[topic.name] = [Partition(id, n, topic.kept) for n, id in enumerate(ids)]

    def append(self, writes: list[Write], at: int) -> list[int]:
        """Write all or none, and return their offsets."""
        ends: dict[Partition, int] = {}
        offsets, rows = [], []
        for partition, key, value in writes:
            offset = ends.get(partition, partition.end)
            ends[partition] = offset + 1
            offsets.append(offset)
            padding = _PADDING if value and partition.kept == "compacted" else None
            rows.append((partition.base + offset, at, key, padding, value))
        with self._transaction():
            self._db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", rows)
        for partition, end in ends.items():
            partition.end = end
        return offsets

    def read(self, partition: Partition, start: int, end: int) -> list[Entry]:
        """The first batch of the range, or nothing if none of it is held."""
        base, batch, size = partition.base, [], 0
        query = "SELECT position, key, value FROM entries WHERE position >= ? AND position < ?"
        with _unavailable_on_error():
            cursor = self._db.execute(f"{query} ORDER BY position", (base + start, base + end))
            with closing(cursor):
                for position, key, value in cursor:
                    batch.append(Entry(partition.number, position - base, key, value))
                    size += len(value or b"")
                    if size >= _BATCH_BYTES or len(batch) == _BATCH_ENTRIES:
                        break
        return batch

    def load_snapshot(self, fold: str, partition: int) -> bytes | None:
        query = "SELECT value FROM snapshots WHERE fold = ? AND partition = ?"
        with _unavailable_on_error():
            rows = self._db.execute(query, (fold, partition)).fetchall()
        return rows[0][0] if rows else None

    def save_snapshot(self, fold: str, partition: int, value: bytes) -> None:
        with self._transaction():
            row = (fold, partition, _PADDING, value)
            self._db.execute("REPLACE INTO snapshots VALUES (?, ?, ?, ?)", row)

    def sweep(self, partition: Partition, before: int) -> bool:
        """Expire, or compact behind, the next few entries older than `before`. False when done."""
        base = partition.base
        with self._transaction():
            rows = self._db.execute(
                "SELECT position, at, key FROM entries WHERE position >= ? AND position < ? "
                "ORDER BY position LIMIT ?",
                (base + partition.swept, base + partition.end, _SWEEP_ENTRIES),
            ).fetchall()
            swept = partition.swept
            for position, at, key in rows:
                if at >= before:
                    break
                if partition.kept == "retention":
                    self._db.execute("DELETE FROM entries WHERE position = ?", (position,))
                else:
                    self._db.execute(
                        "DELETE FROM entries INDEXED BY entries_by_key "
                        "WHERE key = ? AND position >= ? AND position < ?",
                        (key, base, position),
                    )
                swept = position - base + 1
            if swept == partition.swept:
                return False
            self._db.execute("UPDATE partitions SET swept = ? WHERE id = ?", (swept, partition.id))
        partition.swept = swept
        return True

    def forget_deletions(self, partition: Partition, before: int) -> bool:
        """Drop a few of the markers of keys deleted before `before`. False when done."""
        # As on Kafka the last entry stays, so that a follower can tell that it has seen it all.
        end = min(partition.swept, partition.end - 1)
        with self._transaction():
            cursor = self._db.execute(
                "DELETE FROM entries WHERE position IN (SELECT position FROM entries "
                "INDEXED BY deletions WHERE value IS NULL AND position >= ? AND position < ? "
                "AND at < ? LIMIT ?)",
                (partition.base, partition.base + end, before, _SWEEP_ENTRIES),
            )
        return cursor.rowcount > 0

    def flush_to_disk(self) -> None:
        """Sync the write-ahead log and fold it into the file. Blocks, so run it in a thread."""
        with _unavailable_on_error():
            self._flusher.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def empty_journal(self) -> None:
        """The write-ahead log keeps copies of deleted values. Quick after `flush_to_disk`."""
        with _unavailable_on_error():
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)

    def _prepare(self) -> None:
        [(version,)] = self._db.execute("PRAGMA user_version")
        if version > SCHEMA_VERSION:
            raise OperatorError(
                f"{self._path} has format {version} and this release reads up to "
                f"{SCHEMA_VERSION}: upgrade it"
            )
        # A commit reaches the operating system and is synced later, as on a Kafka broker.
        self._db.executescript(
            f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA secure_delete = ON;"
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "PRAGMA wal_autocheckpoint = 16384; PRAGMA journal_size_limit = 67108864;"
        )
        if version == 0:
            self._db.executescript(_SCHEMA)

    def _load_topics(self) -> dict[str, list[Partition]]:
        topics: dict[str, list[Partition]] = {}
        query = "SELECT topic, id, number, kept, swept FROM partitions ORDER BY topic, number"
        for topic, *fields in self._db.execute(query).fetchall():
            partition = Partition(*fields)
            [(last,)] = self._db.execute(
                "SELECT max(position) FROM entries WHERE position >= ? AND position < ?",
                (partition.base, partition.base + (1 << _OFFSET_BITS)),
            )
            held = 0 if last is None else last - partition.base + 1
            partition.end = max(partition.swept, held)
            topics.setdefault(topic, []).append(partition)
        return topics

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with _unavailable_on_error(), self._db:
            self._db.execute("BEGIN")
            yield


@contextmanager
def _unavailable_on_error() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise LogUnavailable(f"the embedded log failed: {error}") from None


def _lock(path: Path) -> int:
    """The kernel releases this lock when its process dies, so it is never stale."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise OperatorError(
            f"another tokentape server is using {path.parent}: stop it, or give this one "
            "its own --data"
        ) from None
    return descriptor
