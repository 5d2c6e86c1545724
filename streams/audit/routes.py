"""The audit's HTTP API. Every route sees the caller's tenant only."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tokentape.schemas.audit import CallQuery, PageQuery, Period
from tokentape.schemas.base import Refusal
from tokentape.schemas.codec import encode
from tokentape.schemas.ledger import Signer
from tokentape.streams.audit import keys
from tokentape.streams.audit.export import export, wait_for_seals
from tokentape.streams.audit.index import RecordName
from tokentape.streams.audit.indexer import insisting
from tokentape.streams.audit.ledger import LEDGER
from tokentape.streams.audit.view import response_view
from tokentape.streams.edge.access import caller
from tokentape.streams.edge.bodies import JsonResponse
from tokentape.streams.edge.context import Edge

ARCHIVE_SECONDS = 2.0
"""How long a request waits for the records of responses that ended just before it."""

_JSON_LINES = "application/jsonl"

Query = TypeVar("Query", bound=Period)


def extend(edge: Edge) -> None:
    audit = AuditRoutes(edge)
    edge.tasks.append(audit.announce_key)
    edge.routes += [
        Route("/v1/audit/calls", audit.calls),
        Route("/v1/audit/responses", audit.responses),
        Route("/v1/audit/responses/{id}", audit.response),
        Route("/v1/audit/responses/{id}", audit.erase, methods=["DELETE"]),
        Route("/v1/audit/responses/{id}/records", audit.records_of_response),
        Route("/v1/audit/records", audit.records),
        Route("/v1/audit/export", audit.export),
        Route("/v1/audit/key", audit.key),
    ]


class AuditRoutes:
    def __init__(self, edge: Edge) -> None:
        self._edge = edge
        self._archive = edge.archive
        self._index = edge.archive.index
        key_file = edge.settings.audit_key_file
        self._key = keys.private_key(key_file) if key_file else keys.own_key(edge.data)
        self._key_name = keys.name_of(self._key.public_key())

    async def announce_key(self) -> None:
        await insisting(self._announce_key)

    async def calls(self, request: Request) -> Response:
        query, tenant = _query(CallQuery, request), caller(request).tenant
        await self._settle(tenant)
        return _page(*self._index.calls.search(tenant, query))

    async def responses(self, request: Request) -> Response:
        query, tenant = _query(PageQuery, request), caller(request).tenant
        await self._settle(tenant)
        return _page(*self._index.responses.page(tenant, query))

    async def response(self, request: Request) -> Response:
        response_id = await self._own_response(request)
        if not (records := await self._archive.records(response_id)):
            raise _no_record(response_id)
        calls = self._index.calls.of_response(caller(request).tenant, response_id)
        traced = request.query_params.get("trace") == "true"
        return JsonResponse(await asyncio.to_thread(response_view, records, calls, traced=traced))

    async def erase(self, request: Request) -> Response:
        response_id, tenant, hub = request.path_params["id"], caller(request).tenant, self._edge.hub
        try:
            await hub.cancel(await hub.find(tenant, response_id))
        except Refusal as refusal:
            if refusal.failure.status != 404:
                raise
            await self._own_response(request)  # The audit may keep what clients cannot retrieve.
        await self._archive.erase(tenant, response_id)
        return JsonResponse({"id": response_id, "object": "response.deleted", "deleted": True})

    async def records_of_response(self, request: Request) -> Response:
        names = self._index.record_names(await self._own_response(request))
        return StreamingResponse(self._lines(names), media_type=_JSON_LINES)

    async def records(self, request: Request) -> Response:
        period, tenant = _query(Period, request), caller(request).tenant
        await self._settle(tenant)

        async def lines() -> AsyncIterator[bytes]:
            query: PageQuery | None = PageQuery(**period.model_dump(), limit=500)
            while query:
                page, following = self._index.responses.page(tenant, query)
                names = [name for row in page for name in self._index.record_names(row["id"])]
                async for chunk in self._lines(names):
                    yield chunk
                query = query.model_copy(update={"after": following}) if following else None

        return StreamingResponse(lines(), media_type=_JSON_LINES)

    async def export(self, request: Request) -> Response:
        tenant = caller(request).tenant
        await self._settle(tenant)
        await wait_for_seals(self._archive, tenant)
        await self._announce_key()
        return StreamingResponse(export(self._archive, tenant, self._key), media_type=_JSON_LINES)

    async def key(self, request: Request) -> Response:
        await self._announce_key()
        names = [self._key_name] if self._edge.settings.audit_key_file else self._index.signers()
        return Response(keys.as_pem(names), media_type="application/x-pem-file")

    async def _announce_key(self) -> None:
        await self._archive.catch_up_ledger()
        if self._key_name not in self._index.signers():
            await self._edge.log.append(LEDGER, 0, encode(Signer(key=self._key_name).to_json()))
            await self._archive.catch_up_ledger()

    async def _settle(self, tenant: str, only: str | None = None) -> None:
        """Wait for the records of responses that have ended, which follow them by a moment."""
        archive = self._archive
        with suppress(TimeoutError):
            async with asyncio.timeout(ARCHIVE_SECONDS):
                ended = [
                    held.id
                    for partition in await self._edge.hub.ready_partitions()
                    for held in partition.memory.held.values()
                    if held.ending and held.request["archive"]
                    if held.request["tenant"] == tenant and only in (None, held.id)
                ]
                for response_id in ended:
                    while not (archive.is_final(response_id) or archive.is_erased(response_id)):
                        await asyncio.sleep(0.01)
        await archive.catch_up()

    async def _own_response(self, request: Request) -> str:
        response_id, tenant = str(request.path_params["id"]), caller(request).tenant
        await self._settle(tenant, response_id)
        if self._index.erasure_of(tenant, response_id):
            raise Refusal(f"{response_id} was erased.", status=404, code="erased")
        if self._archive.tenant_of(response_id) != tenant:
            raise _no_record(response_id)
        return response_id

    async def _lines(self, names: list[RecordName]) -> AsyncIterator[bytes]:
        async for batch in self._archive.read_in_batches(names):
            yield b"".join(data + b"\n" for data in batch if data)


def _query(kind: type[Query], request: Request) -> Query:
    given = request.query_params
    return kind.model_validate(
        {
            name: given.getlist(name) if name == "arg" else given[name]
            for name in given
            if name != "ticket"
        }
    )


def _page(rows: Sequence[object], following: int | None) -> Response:
    # As a number, JavaScript would round it.
    return JsonResponse({"data": rows, "next": following and str(following)})


def _no_record(response_id: str) -> Refusal:
    return Refusal(
        f"The audit has no record of {response_id}. A response gets one when it ends, "
        "unless it was made with store=false.",
        status=404,
        code="not_found",
    )
