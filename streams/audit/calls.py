"""The index of tool calls, with what became of each.

A result can be indexed before its call, since a later turn may be on another partition. So results
and notes are kept on their own, and a call's outcome is worked out again when either side arrives.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import orjson

from tokentape.parsers import schema_faults
from tokentape.schemas.audit import (
    Anomaly,
    Approval,
    CallOutcome,
    CallQuery,
    CallRow,
    Result,
    ToldCall,
)
from tokentape.schemas.base import Json
from tokentape.schemas.records import Record
from tokentape.streams.audit.answers import Handles
from tokentape.streams.audit.database import Database, key_range
from tokentape.streams.audit.pieces import request_of
from tokentape.streams.audit.terms import match, term, terms_of
from tokentape.streams.audit.told import told

_CUT = ("truncated", "malformed")
_MERGE_PAGES = 64


class _Call(NamedTuple):
    response_id: str
    call_id: str
    handle: bytes


class _Step(NamedTuple):
    response_id: str
    state: CallOutcome
    text: str | None
    by: str | None


class CallIndex:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._changes: dict[int, tuple[str | None, str | None]] = {}
        """Old and new terms by key. FTS5 is several times faster when given keys in order."""

    def add(self, record: Record) -> int:
        """Index a record that has not been seen before, and return how many calls it holds."""
        sql, calls = self._database.sql, []
        if request := request_of(record):
            calls, handles = _calls_of(record, request), Handles(request, record["prompting"])
            for number, call in enumerate(calls):
                handle = handles.of(call["call_id"], call["arguments"])
                self._insert(request["tenant"], call, handle, number)
            if request["turn"] == 0:  # In later turns the service fed back the notes' results.
                for handle, text in handles.results.items():
                    self._add_result(handle, request, text)
        for kind, _, _, note in record["deltas"]:
            if kind == "note":
                about = record["id"], note["call_id"]
                step = note["number"], note["state"], note.get("text"), note.get("by")
                sql.execute("INSERT INTO notes VALUES (?, ?, ?, ?, ?, ?)", (*about, *step))
                self._refresh("response_id = ? AND call_id = ?", *about)
        return len(calls)

    def remove(self, response_id: str) -> None:
        sql = self._database.sql
        for key, tenant, outcome, terms in sql.execute(
            "DELETE FROM calls WHERE response_id = ? RETURNING key, tenant, outcome, terms",
            (response_id,),
        ).fetchall():
            self._change(key, _searchable(tenant, terms, outcome), None)
        sql.execute("DELETE FROM notes WHERE response_id = ?", (response_id,))
        for (handle,) in sql.execute(
            "DELETE FROM results WHERE response_id = ? RETURNING handle", (response_id,)
        ).fetchall():
            self._refresh("handle = ?", handle)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Wraps the body of each transaction."""
        sql, self._changes = self._database.sql, {}
        yield
        for key, (old, new) in sorted(self._changes.items()):
            if old:
                # The column that bears the table's name takes commands.
                sql.execute(
                    "INSERT INTO terms (terms, rowid, hashes) VALUES ('delete', ?, ?)", (key, old)
                )
            if new:
                sql.execute("INSERT INTO terms (rowid, hashes) VALUES (?, ?)", (key, new))

    def scrub(self, begin: bool) -> bool:
        """FTS5 drops deleted terms only as it merges. Merge a little; False when done."""
        sql = self._database.sql
        before = sql.total_changes
        with sql:
            pages = -_MERGE_PAGES if begin else _MERGE_PAGES
            sql.execute("INSERT INTO terms (terms, rank) VALUES ('merge', ?)", (pages,))
        return sql.total_changes - before > 1

    def search(self, tenant: str, query: CallQuery) -> tuple[list[CallRow], int | None]:
        """A page of calls, newest first, and where the next one starts."""
        rows = self._database.sql.execute(
            "SELECT key, handle, outcome, row FROM terms CROSS JOIN calls ON key = terms.rowid "
            "WHERE terms.terms MATCH ? AND terms.rowid BETWEEN ? AND ? AND tenant = ? "
            "ORDER BY terms.rowid DESC LIMIT ?",
            (
                match(tenant, query),
                *key_range(query.since, query.until, query.after),
                tenant,
                query.limit + 1,
            ),
        ).fetchall()
        page = rows[: query.limit]
        calls = [self._completed(*row[1:]) for row in page]
        return calls, page[-1][0] if len(rows) > len(page) else None

    def of_response(self, tenant: str, response_id: str) -> list[CallRow]:
        rows = self._database.sql.execute(
            "SELECT handle, outcome, row FROM calls WHERE response_id = ? AND tenant = ? "
            "ORDER BY key",
            (response_id, tenant),
        ).fetchall()
        return [self._completed(*row) for row in rows]

    def _insert(self, tenant: str, call: CallRow, handle: bytes, number: int) -> None:
        which, outcome = _Call(call["response_id"], call["call_id"], handle), call["outcome"]
        if outcome not in _CUT:
            outcome = self._outcome(which)
        key = self._database.free_key(
            "calls", call["at"], (zlib.crc32(which.response_id.encode()) << 6) + number
        )
        terms = terms_of(tenant, call)
        self._database.sql.execute(
            "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (key, tenant, *which, outcome, terms, orjson.dumps(call)),
        )
        self._change(key, None, _searchable(tenant, terms, outcome))

    def _add_result(self, handle: bytes, request: Json, text: str | None) -> None:
        """Every later turn repeats a result, so only the earliest is kept."""
        sql, at = self._database.sql, request["at"]
        earlier = sql.execute("SELECT 1 FROM results WHERE handle = ? AND at <= ?", (handle, at))
        if not earlier.fetchall():
            sql.execute(
                "REPLACE INTO results VALUES (?, ?, ?, ?)", (handle, request["id"], at, text)
            )
            self._refresh("handle = ?", handle)

    def _refresh(self, condition: str, *values: object) -> None:
        sql = self._database.sql
        for key, tenant, old, terms, *which in sql.execute(
            "SELECT key, tenant, outcome, terms, response_id, call_id, handle FROM calls "
            f"WHERE {condition}",
            values,
        ).fetchall():
            if old not in (new := self._outcome(_Call(*which)), *_CUT):
                sql.execute("UPDATE calls SET outcome = ? WHERE key = ?", (new, key))
                self._change(key, _searchable(tenant, terms, old), _searchable(tenant, terms, new))

    def _outcome(self, call: _Call) -> CallOutcome:
        steps = self._steps(call)
        return steps[-1].state if steps else "unanswered"

    def _steps(self, call: _Call) -> list[_Step]:
        """The call's notes or, if it has none, its client's result."""
        sql = self._database.sql
        notes = sql.execute(
            "SELECT response_id, state, text, by FROM notes WHERE response_id = ? AND call_id = ? "
            "ORDER BY number",
            call[:2],
        ).fetchall()
        result = "SELECT response_id, 'returned', text, NULL FROM results WHERE handle = ?"
        return [_Step(*row) for row in notes or sql.execute(result, (call.handle,))]

    def _completed(self, handle: bytes, outcome: CallOutcome, row: bytes) -> CallRow:
        call: CallRow = orjson.loads(row)
        call["outcome"] = outcome
        which = _Call(call["response_id"], call["call_id"], handle)
        for source, state, text, by in self._steps(which):
            if state == "returned" or state == "failed":
                call["result"] = Result(state=state, text=text, by=by, response_id=source)
            elif state == "approval_requested" or state == "approved" or state == "denied":
                call["approval"] = Approval(state=state, by=by, reason=text)
        return call

    def _change(self, key: int, old: str | None, new: str | None) -> None:
        self._changes[key] = self._changes.get(key, (old,))[0], new


def _searchable(tenant: str, terms: str, outcome: str) -> str:
    return f"{terms} {term(tenant, 'outcome', outcome)}"


def _calls_of(record: Record, request: Json) -> list[CallRow]:
    deltas = [delta for delta in record["deltas"] if delta[0].startswith("call_")]
    return [
        CallRow(
            response_id=record["id"],
            call_id=call["id"],
            at=request["at"],
            model=request["model"],
            batch=request.get("batch"),
            conversation=request.get("conversation"),
            turn=request["turn"],
            choice=choice,
            name=call["name"],
            arguments=call["arguments"],
            tokens=call.get("tokens"),
            outcome="unanswered" if call["status"] == "complete" else call["status"],
            anomalies=_anomalies(call, request["chat"]["tools"]),
            approval=None,
            result=None,
        )
        for choice, message in enumerate(told(deltas, request["chat"]["choices"]))
        for call in message["calls"]
    ]


def _anomalies(call: ToldCall, tools: list[Json]) -> list[Anomaly]:
    marks = call.get("marks", [call["status"]])
    anomalies = [Anomaly(name=mark, detail=None) for mark in marks]
    if call["status"] == "complete" and "undeclared" not in marks:
        faults = schema_faults(tools, call["name"], call["arguments"])
        anomalies += [Anomaly(name="breaks_schema", detail=fault) for fault in faults]
    return anomalies
