"""The index of responses: by time for the audit, and by tape offset for the edge's subscribers."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from tokentape.schemas.audit import PageQuery, ResponseRow
from tokentape.schemas.base import Json
from tokentape.schemas.ids import Place, place_of
from tokentape.schemas.records import Record
from tokentape.streams.audit.database import TIME_SHIFT, Database, key_range
from tokentape.streams.audit.pieces import request_of

_PREVIEW_CHARACTERS = 160
_PAGE = 256


class Stored(NamedTuple):
    id: str
    at: int
    start: int
    """The tape offset that its first delta reflects."""


class ResponseIndex:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, record: Record) -> None:
        """Call once the record is in `records`. A tool loop's records may come in any order."""
        response_id, sql = record["id"], self._database.sql
        request = request_of(record)
        if request and (record["first"] == 0 or not self.owner(response_id)):
            place = place_of(response_id)
            sql.execute(
                "REPLACE INTO responses VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL, 0, 0)",
                (
                    self._database.free_key(
                        "responses", request["at"], zlib.crc32(response_id.encode())
                    ),
                    response_id,
                    *(request[name] for name in ("tenant", "salt", "model", "api")),
                    _preview(request),
                    _place_name(place) if place and request["store"] else None,
                    request.get("conversation") or response_id,
                    request.get("batch"),
                    record["offsets"][0],
                ),
            )
        sql.execute(
            "UPDATE responses SET (last, status, calls, tokens) = (SELECT max(last), max(status), "
            "sum(calls), sum(tokens) FROM records WHERE id = :id) WHERE id = :id",
            {"id": response_id},
        )

    def owner(self, response_id: str) -> tuple[str, str] | None:
        """The response's tenant and salt."""
        query = "SELECT tenant, salt FROM responses WHERE id = ?"
        rows = self._database.sql.execute(query, (response_id,)).fetchall()
        return rows[0] if rows else None

    def is_final(self, response_id: str) -> bool:
        query = "SELECT 1 FROM responses WHERE id = ? AND status IS NOT NULL"
        return bool(self._database.sql.execute(query, (response_id,)).fetchall())

    def page(self, tenant: str, query: PageQuery) -> tuple[list[ResponseRow], int | None]:
        """A page of responses, newest first, and where the next one starts."""
        rows = self._database.sql.execute(
            "SELECT key, id, model, api, status, calls, tokens, preview FROM responses "
            "INDEXED BY responses_by_tenant WHERE tenant = ? AND key BETWEEN ? AND ? "
            "ORDER BY key DESC LIMIT ?",
            (tenant, *key_range(query.since, query.until, query.after), query.limit + 1),
        ).fetchall()
        page = rows[: query.limit]
        responses = [
            ResponseRow(
                id=id,
                at=key >> TIME_SHIFT,
                model=model,
                api=api,
                status=status or "in_progress",
                calls=calls,
                tokens=tokens,
                preview=preview,
            )
            for key, id, model, api, status, calls, tokens, preview in page
        ]
        return responses, page[-1][0] if len(rows) > len(page) else None

    def stored(
        self,
        tenant: str,
        place: Place,
        *,
        conversation: str | None = None,
        batch: str | None = None,
        with_calls: bool = False,
        since: int = 0,
    ) -> Iterator[Stored]:
        """Retrievable responses with a delta at or after a tape offset, in order of their start.

        It reads a page at a time, so it may be held while the index changes.
        """
        values: Json = {
            "tenant": tenant,
            "place": _place_name(place),
            "conversation": conversation,
            "batch": batch,
            "since": since,
            "calls": with_calls,
            "start": 0,
            "key": -1,
        }
        scopes = [name for name in ("conversation", "batch") if values[name] is not None]
        wanted = "tenant = :tenant AND place = :place AND last >= :since"
        if since and not scopes:  # Skip the tenant's older history without reading it.
            query = f"SELECT min(start) FROM responses INDEXED BY responses_by_last WHERE {wanted}"
            [(values["start"],)] = self._database.sql.execute(query, values)
        query = (
            f"SELECT id, key, start FROM responses INDEXED BY responses_by_{[*scopes, 'start'][0]} "
            f"WHERE {' AND '.join([wanted, *(f'{name} = :{name}' for name in scopes)])} "
            "AND calls >= :calls AND start >= :start AND (start > :start OR key > :key) "
            f"ORDER BY start, key LIMIT {_PAGE}"
        )
        while rows := self._database.sql.execute(query, values).fetchall():
            for response_id, key, start in rows:
                yield Stored(response_id, key >> TIME_SHIFT, start)
            _, values["key"], values["start"] = rows[-1]


def _place_name(place: Place) -> str:
    return f"{place.model_key}/{place.partition}"


def _preview(request: Json) -> str:
    for message in reversed(request["chat"]["messages"]):
        if message["role"] == "user":
            return str(message.get("content") or "")[:_PREVIEW_CHARACTERS]
    return ""
