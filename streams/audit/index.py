"""What an edge knows of `ledger` and `records`: chains, where records stand, and their calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tokentape.schemas.ledger import Erasure, LedgerEntry, Link, Seal, Signer
from tokentape.schemas.records import PieceKey, Record
from tokentape.streams.audit.calls import CallIndex
from tokentape.streams.audit.database import Database
from tokentape.streams.audit.responses import ResponseIndex

_ERASURE = -1

RecordName = tuple[str, int | None]
"""A response's id and the record's `first`. With None, as an erasure has, it names no record."""


class Location(NamedTuple):
    """The pieces of a record that stand on the topic."""

    offsets: list[int]
    size: int
    is_whole: bool


class Index:
    """Every call is short, so it runs on the event loop."""

    def __init__(self, folder: Path) -> None:
        self.database = Database(folder)
        self.calls = CallIndex(self.database)
        self.responses = ResponseIndex(self.database)

    @contextmanager
    def advancing(self, topic: str, partition: int, offset: int) -> Iterator[None]:
        """A transaction that also moves a cursor."""
        with self.database.sql as sql:
            sql.execute("REPLACE INTO cursors VALUES (?, ?, ?)", (topic, partition, offset))
            with self.calls.changing():
                yield

    def cursors(self) -> dict[tuple[str, int], int]:
        rows = self.database.sql.execute("SELECT topic, partition, offset FROM cursors")
        return {(topic, partition): offset for topic, partition, offset in rows}

    def adopt(self, origin: bytes) -> None:
        """Start afresh if the index was built from another log."""
        if self._exists("SELECT 1 FROM origin WHERE entry != ?", origin):
            self.database.reset("it was built from another log")
        with self.database.sql as sql:
            sql.execute("REPLACE INTO origin (rowid, entry) VALUES (1, ?)", (origin,))

    def add_ledger_entry(self, entry: LedgerEntry) -> None:
        sql = self.database.sql
        match entry:
            case Signer():
                sql.execute("INSERT OR IGNORE INTO signers VALUES (?)", (entry.key,))
            case Seal():
                self._link(entry, entry.first, entry.digest)
                sql.execute(
                    "UPDATE records SET sealed = 1 WHERE id = ? AND first = ?",
                    (entry.id, entry.first),
                )
            case Erasure():
                self._link(entry, _ERASURE, None)
                sql.execute("UPDATE pieces SET erased = 1 WHERE id = ?", (entry.id,))
                sql.execute("DELETE FROM records WHERE id = ?", (entry.id,))
                sql.execute("DELETE FROM responses WHERE id = ?", (entry.id,))
                self.calls.remove(entry.id)
                self.database.journal_holds_erased = True

    def place_piece(self, key: PieceKey, offset: int, size: int) -> None:
        """A repeat moves the piece, since compaction keeps only the last."""
        self.database.sql.execute(
            "REPLACE INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?)",
            (*key, offset, size, self.is_erased(key.id)),
        )

    def drop_piece(self, key: PieceKey) -> None:
        self.database.sql.execute(
            "DELETE FROM pieces WHERE id = ? AND first = ? AND piece = ?", key[:3]
        )

    def wants(self, response_id: str, first: int) -> bool:
        is_known = self._exists(
            "SELECT 1 FROM records WHERE id = ? AND first = ?", response_id, first
        )
        return not is_known and not self.is_erased(response_id)

    def add_record(self, record: Record) -> None:
        name, sql = (record["id"], record["first"]), self.database.sql
        status = record["deltas"][-1][3]["status"] if record["final"] else None
        tokens = sum(len(generation["ids"]) for generation in record["generations"])
        last = record["offsets"][-1]
        calls = self.calls.add(record)
        sealed = self._exists("SELECT 1 FROM links WHERE id = ? AND first = ?", *name)
        sql.execute(
            "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)",
            (*name, status, calls, tokens, last, sealed),
        )
        self.responses.add(record)

    def is_erased(self, response_id: str) -> bool:
        return self._exists("SELECT 1 FROM links WHERE id = ? AND first = ?", response_id, _ERASURE)

    def erasure_of(self, tenant: str, response_id: str) -> int:
        """The number of the tenant's link that erased the response, or 0."""
        query = "SELECT n FROM links WHERE id = ? AND first = ? AND +tenant = ?"
        rows = self.database.sql.execute(query, (response_id, _ERASURE, tenant)).fetchall()
        return rows[0][0] if rows else 0

    def record_names(self, response_id: str) -> list[RecordName]:
        query = "SELECT id, first FROM records WHERE id = ? ORDER BY first"
        return self.database.sql.execute(query, (response_id,)).fetchall()

    def locate(self, name: RecordName) -> Location:
        rows = self.database.sql.execute(
            "SELECT offset, size, pieces FROM pieces WHERE id = ? AND first = ? AND NOT erased "
            "ORDER BY piece",
            name,
        ).fetchall()
        is_whole = bool(rows) and len(rows) == rows[0][2]
        return Location([row[0] for row in rows], sum(row[1] for row in rows), is_whole)

    def has_erasures(self) -> bool:
        return self._exists("SELECT 1 FROM links WHERE first = -1 LIMIT 1")

    def erased_pieces(self, limit: int) -> list[PieceKey]:
        """Pieces that still stand on the topic although their response is erased."""
        query = "SELECT id, first, piece, pieces FROM pieces WHERE erased LIMIT ?"
        return [PieceKey(*row) for row in self.database.sql.execute(query, (limit,))]

    def signers(self) -> list[str]:
        query = "SELECT key FROM signers ORDER BY rowid"
        return [key for (key,) in self.database.sql.execute(query)]

    def chain_length(self, tenant: str) -> int:
        query = "SELECT max(n) FROM links WHERE tenant = ?"
        [(length,)] = self.database.sql.execute(query, (tenant,))
        return length or 0

    def links(self, tenant: str, after: int, up_to: int) -> list[Link]:
        rows = self.database.sql.execute(
            "SELECT n, id, at, first, digest FROM links WHERE tenant = ? AND n > ? AND n <= ? "
            "ORDER BY n",
            (tenant, after, up_to),
        )
        return [
            Link(n, "erasure", id, at, None, None)
            if first == _ERASURE
            else Link(n, "record", id, at, first, digest)
            for n, id, at, first, digest in rows
        ]

    def unsealed(self, tenant: str) -> int:
        [(count,)] = self.database.sql.execute(
            "SELECT count(*) FROM records INDEXED BY unsealed_records CROSS JOIN responses "
            "USING (id) WHERE NOT sealed AND tenant = ?",
            (tenant,),
        )
        return int(count)

    def _link(self, entry: Seal | Erasure, first: int, digest: str | None) -> None:
        """The first seal of a record counts, so one that is rewritten later fails to verify."""
        self.database.sql.execute(
            "INSERT OR IGNORE INTO links VALUES (?, ?, ?, ?, ?, ?)",
            (entry.tenant, self.chain_length(entry.tenant) + 1, entry.id, entry.at, first, digest),
        )

    def _exists(self, query: str, *parameters: object) -> bool:
        return bool(self.database.sql.execute(query, parameters).fetchall())
