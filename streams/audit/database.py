"""The index's SQLite file. It is derived from the log, so one that will not do is replaced."""

import asyncio
import fcntl
import itertools
import logging
import os
import sqlite3
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tokentape.schemas.base import OperatorError

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 2
_FLUSH_SECONDS = 2.0

_SCHEMA = f"""
BEGIN;
CREATE TABLE origin (entry BLOB NOT NULL);  -- The ledger's first entry, which tells logs apart.
CREATE TABLE cursors (
    topic TEXT, partition INTEGER, offset INTEGER NOT NULL, PRIMARY KEY (topic, partition)
) WITHOUT ROWID;

CREATE TABLE signers (key TEXT PRIMARY KEY);
CREATE TABLE links (
    tenant TEXT, n INTEGER, id TEXT NOT NULL, at INTEGER NOT NULL,
    first INTEGER NOT NULL,  -- -1 for an erasure.
    digest TEXT,
    PRIMARY KEY (tenant, n)
) WITHOUT ROWID;
CREATE UNIQUE INDEX links_by_record ON links (id, first);
CREATE INDEX erasures ON links (id) WHERE first = -1;

CREATE TABLE pieces (  -- What stands on the `records` topic, and where.
    id TEXT, first INTEGER, piece INTEGER, pieces INTEGER NOT NULL, offset INTEGER NOT NULL,
    size INTEGER NOT NULL, erased INTEGER NOT NULL,
    PRIMARY KEY (id, first, piece)
) WITHOUT ROWID;
CREATE INDEX erased_pieces ON pieces (id) WHERE erased;
CREATE TABLE records (
    id TEXT, first INTEGER, status TEXT, calls INTEGER NOT NULL, tokens INTEGER NOT NULL,
    last INTEGER NOT NULL, sealed INTEGER NOT NULL,
    PRIMARY KEY (id, first)
) WITHOUT ROWID;
CREATE INDEX unsealed_records ON records (id) WHERE NOT sealed;
CREATE TABLE responses (
    key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, salt TEXT NOT NULL,
    model TEXT NOT NULL, api TEXT NOT NULL, preview TEXT NOT NULL,
    place TEXT,  -- Model and partition. Null if clients may not retrieve the response.
    conversation TEXT NOT NULL, batch TEXT,
    start INTEGER NOT NULL, last INTEGER,  -- The tape offsets of its first and latest deltas.
    status TEXT, calls INTEGER, tokens INTEGER  -- These and `last` sum up its `records`.
);
CREATE INDEX responses_by_tenant ON responses (tenant);
CREATE INDEX responses_by_start ON responses (tenant, place, start);
CREATE INDEX responses_by_last ON responses (tenant, place, last, start);
CREATE INDEX responses_by_conversation ON responses (conversation, place, start);
CREATE INDEX responses_by_batch ON responses (batch, place, start) WHERE batch IS NOT NULL;

CREATE TABLE calls (
    key INTEGER PRIMARY KEY, tenant TEXT NOT NULL, response_id TEXT NOT NULL,
    call_id TEXT NOT NULL, handle BLOB NOT NULL, outcome TEXT NOT NULL, terms TEXT NOT NULL,
    row BLOB NOT NULL
);
CREATE INDEX calls_by_response ON calls (response_id, call_id);
CREATE INDEX calls_by_handle ON calls (handle);
CREATE VIRTUAL TABLE terms USING fts5(
    hashes, content='', detail=none, columnsize=0, tokenize=ascii
);
CREATE TABLE notes (  -- The steps of calls in tool loops.
    response_id TEXT NOT NULL, call_id TEXT NOT NULL, number INTEGER NOT NULL,
    state TEXT NOT NULL, text TEXT, by TEXT
);
CREATE INDEX notes_by_call ON notes (response_id, call_id, number);
CREATE TABLE results (  -- Those that clients sent, each with the earliest response that holds it.
    handle BLOB NOT NULL UNIQUE, response_id TEXT NOT NULL, at INTEGER NOT NULL, text TEXT
);
CREATE INDEX results_by_response ON results (response_id);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""

TIME_SHIFT = 20
"""The key of a response or call is its time and then a tie-breaker, so keys sort by time."""


class Database:
    """Edges on one machine may share a data folder, so each takes the first free slot in it."""

    def __init__(self, folder: Path) -> None:
        self.journal_holds_erased = True
        """Whether the write-ahead log may have copies of erased rows. At start nobody knows."""
        self._connections = ExitStack()
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            self._lock, self._path = _free_slot(folder)
            try:
                self._open()
            except sqlite3.DatabaseError as error:
                self.reset(str(error))
        except (OSError, sqlite3.Error) as error:
            raise OperatorError(f"cannot open the index in {folder}: {error}") from None

    def reset(self, why: str) -> None:
        logger.warning("rebuilding %s from the log: %s", self._path, why)
        self._connections.close()
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        self._open()

    async def keep_flushing(self) -> None:
        """Syncing in a thread keeps the disk's delays off the event loop."""
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            with suppress(sqlite3.OperationalError):  # The next write reports a full disk.
                await asyncio.to_thread(self._flush)
                if self.journal_holds_erased:
                    self.empty_journal()

    def empty_journal(self) -> None:
        [(is_busy, _, _)] = self.sql.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if is_busy:
            raise sqlite3.OperationalError("its journal is in use")
        self.journal_holds_erased = False

    def free_key(self, table: str, at: int, tie_breaker: int) -> int:
        key = at << TIME_SHIFT | tie_breaker % (1 << TIME_SHIFT - 1)
        while self.sql.execute(f"SELECT 1 FROM {table} WHERE key = ?", (key,)).fetchall():
            key += 1
        return key

    def close(self) -> None:
        self._connections.close()
        os.close(self._lock)

    def _flush(self) -> None:
        with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True)) as flusher:
            flusher.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _open(self) -> None:
        self._path.touch(mode=0o600)  # SQLite gives its side files the same mode.
        self.sql = self._connections.enter_context(closing(sqlite3.connect(self._path)))
        self.sql.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
            "PRAGMA wal_autocheckpoint = 16384; PRAGMA cache_size = -4096;"
        )
        [(version,)] = self.sql.execute("PRAGMA user_version")
        if version == 0:
            self.sql.executescript(_SCHEMA)
        elif version != SCHEMA_VERSION:
            raise sqlite3.DatabaseError(f"it has format {version}, not {SCHEMA_VERSION}")


def key_range(since: int | None, until: int | None, after: int | None) -> tuple[int, int]:
    """The lowest and highest key of a period, below `after` if that is given."""
    highest = (1 << 63 if until is None else until << TIME_SHIFT) - 1
    return (since or 0) << TIME_SHIFT, highest if after is None else min(highest, after - 1)


def _free_slot(folder: Path) -> tuple[int, Path]:
    slots = itertools.count()
    while True:
        path = folder.resolve() / f"audit-{next(slots)}.sqlite"
        lock = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            return lock, path
