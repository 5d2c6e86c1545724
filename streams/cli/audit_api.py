"""The audit's HTTP API, as its commands call it."""

from collections.abc import Iterator
from typing import Any

import orjson

from tokentape.schemas.audit import CallRow
from tokentape.schemas.base import Json, OperatorError
from tokentape.schemas.ids import place_of
from tokentape.schemas.records import Record
from tokentape.schemas.settings import ClientSettings
from tokentape.streams.cli import client as edge

PAGE = 1000


def calls(settings: ClientSettings, filters: Json, limit: int) -> Iterator[CallRow]:
    with edge.connect(settings) as client:
        while limit > 0:
            params = {**filters, "limit": min(limit, PAGE)}
            page = client.get("/v1/audit/calls", params=params).json()
            yield from page["data"]
            limit -= len(page["data"])
            if page["next"] is None:
                return
            filters = {**filters, "after": page["next"]}


def response(settings: ClientSettings, method: str, response_id: str) -> Any:
    with edge.connect(settings) as client:
        return client.request(method, _path(response_id)).json()


def records(settings: ClientSettings, response_id: str | None, period: Json) -> Iterator[Record]:
    path = "/v1/audit/records" if response_id is None else f"{_path(response_id)}/records"
    return map(orjson.loads, lines(settings, path, period))


def lines(settings: ClientSettings, path: str, params: Json | None = None) -> Iterator[bytes]:
    with edge.connect(settings) as client, client.stream("GET", path, params=params) as reply:
        yield from edge.lines(reply)


def _path(response_id: str) -> str:
    if not place_of(response_id):
        raise OperatorError(f"{response_id!r} is not a response id")
    return f"/v1/audit/responses/{response_id}"
