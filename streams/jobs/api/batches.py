"""OpenAI's Batch API, and the results so far."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from typing import Annotated

from pydantic import Field, StringConstraints
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from tokentape.schemas.base import Json, Refusal, Value
from tokentape.schemas.files import KEPT_MS
from tokentape.schemas.ids import digest
from tokentape.schemas.jobs import Batch, Endpoint, Halt, Tally
from tokentape.schemas.settings import EdgeSettings
from tokentape.streams.clock import now_ms
from tokentape.streams.edge.access import caller
from tokentape.streams.edge.bodies import JsonResponse, read_json
from tokentape.streams.jobs.api.files import find_file
from tokentape.streams.jobs.api.pages import missing, page
from tokentape.streams.jobs.api.parked import parked_calls
from tokentape.streams.jobs.board import RESULTS, Board
from tokentape.streams.jobs.files import FileGone, read_chunks
from tokentape.streams.jobs.plan import plan
from tokentape.streams.jobs.results import Collation

MAX_OPEN_BATCHES = 200
"""For each tenant."""
MAX_WINDOW_DAYS = 6
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}

Key = Annotated[str, StringConstraints(max_length=64)]
Text = Annotated[str, StringConstraints(max_length=512)]


class Expiry(Value):
    seconds: int = Field(ge=1, le=KEPT_MS // 1000)


class Creation(Value):
    input_file_id: str
    endpoint: Endpoint
    completion_window: str = "24h"
    metadata: dict[Key, Text] | None = Field(None, max_length=16)
    output_expires_after: Expiry | None = None

    @property
    def window_ms(self) -> int:
        number, unit = self.completion_window[:-1], self.completion_window[-1:]
        with suppress(ValueError, KeyError):
            if 0 < (seconds := int(number) * _UNIT_SECONDS[unit]) <= MAX_WINDOW_DAYS * 86_400:
                return seconds * 1000
        message = f"completion_window must be like 90s, 30m, 24h or 2d, up to {MAX_WINDOW_DAYS}d."
        raise Refusal(message, param="completion_window")


class BatchRoutes:
    def __init__(self, board: Board, settings: EdgeSettings) -> None:
        self._board, self._settings = board, settings
        self._planning = asyncio.Semaphore(2)

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/batches", self.create, methods=["POST"]),
            Route("/v1/batches", self.index),
            Route("/v1/batches/{id}", self.retrieve),
            Route("/v1/batches/{id}/cancel", self.cancel, methods=["POST"]),
            Route("/v1/batches/{id}/results", self.results),
        ]

    async def create(self, request: Request) -> Response:
        board, tenant = self._board, caller(request).tenant
        creation = Creation.model_validate(await read_json(request))
        key = request.headers.get("idempotency-key")
        batch_id = f"batch_{digest(tenant, key)[:24] if key else secrets.token_hex(12)}"
        async with self._planning:
            await board.catch_up()
            if batch_id not in board.batches:
                await board.write([await self._plan(batch_id, tenant, creation)])
        batch = board.batches[batch_id]
        if (batch.input_file, batch.endpoint) != (creation.input_file_id, creation.endpoint):
            message = "This Idempotency-Key was used for another batch."
            raise Refusal(message, status=409, code="idempotency_conflict")
        return self._reply(batch)

    async def index(self, request: Request) -> Response:
        await self._board.catch_up()
        tenant = caller(request).tenant
        batches = [batch for batch in self._board.batches.values() if batch.tenant == tenant]
        parked = self._parked(tenant)
        return page(request, batches, lambda each: self._show(each, parked), limit=20, order="desc")

    async def retrieve(self, request: Request) -> Response:
        return self._reply(await self._find(request))

    async def cancel(self, request: Request) -> Response:
        batch = await self._find(request)
        status = self._status(batch)
        if status == "in_progress":
            await self._board.write([Halt(batch=batch.id, reason="cancelled", at=now_ms())])
        elif status not in ("cancelling", "cancelled"):
            message = f"The batch is {status}, so it cannot be cancelled."
            raise Refusal(message, status=409, code="batch_not_cancellable")
        return self._reply(batch)

    async def results(self, request: Request) -> Response:
        batch = await self._find(request)
        if finish := self._board.finishes.get(batch.id):
            ids = [file_id for file_id in (finish.output_file, finish.error_file) if file_id]
            for file_id in ids:
                find_file(self._board, batch.tenant, file_id)
            chunks = self._files(ids)
        else:
            chunks = self._so_far(batch)
        return StreamingResponse(chunks, media_type="application/jsonl")

    async def _files(self, ids: list[str]) -> AsyncIterator[bytes]:
        for file_id in ids:
            async for chunk in read_chunks(self._board, file_id):
                yield chunk

    async def _so_far(self, batch: Batch) -> AsyncIterator[bytes]:
        with closing(Collation()) as rows:
            await rows.gather(self._board, batch)
            async for text in rows.texts():
                yield text

    async def _plan(self, batch_id: str, tenant: str, creation: Creation) -> Batch:
        board, now = self._board, now_ms()
        find_file(board, tenant, creation.input_file_id, "input_file_id")
        unfinished = (board.batches[each] for each in board.batches.keys() - board.finishes.keys())
        if sum(batch.tenant == tenant for batch in unfinished) >= MAX_OPEN_BATCHES:
            message = f"{MAX_OPEN_BATCHES} batches are running already. Wait for one, or cancel it."
            raise Refusal(message, status=429, code="too_many_batches")
        expiry = creation.output_expires_after
        batch = Batch(
            id=batch_id,
            tenant=tenant,
            endpoint=creation.endpoint,
            input_file=creation.input_file_id,
            completion_window=creation.completion_window,
            metadata=creation.metadata,
            output_kept_ms=expiry.seconds * 1000 if expiry else KEPT_MS,
            reasoning_field=self._settings.reasoning_field,
            audit_unstored=self._settings.audit_unstored,
            created_at=now,
            expires_at=now + creation.window_ms,
            results_from=(await board.log.bounds(RESULTS, 0))[1],
        )
        try:
            return await plan(board, batch)
        except FileGone:
            raise missing("file", creation.input_file_id, "input_file_id") from None

    async def _find(self, request: Request) -> Batch:
        await self._board.catch_up()
        batch = self._board.batches.get(batch_id := request.path_params["id"])
        if batch is None or batch.tenant != caller(request).tenant:
            raise missing("batch", batch_id)
        return batch

    def _parked(self, tenant: str) -> Counter[str | None]:
        return Counter(call.batch for call in parked_calls(self._board, tenant))

    def _reply(self, batch: Batch) -> Response:
        return JsonResponse(self._show(batch, self._parked(batch.tenant)))

    def _status(self, batch: Batch) -> str:
        board = self._board
        if batch.fault:
            return "failed"
        if finish := board.finishes.get(batch.id):
            return finish.status
        if halt := board.halts.get(batch.id):
            return "cancelling" if halt.reason == "cancelled" else "finalizing"
        shown = [board.progress.get(share.plan) for share in batch.shares]
        return "finalizing" if all(each and each.is_final for each in shown) else "in_progress"

    def _tally(self, batch: Batch) -> Tally:
        if finish := self._board.finishes.get(batch.id):
            return finish.tally
        shown = (self._board.progress.get(share.plan) for share in batch.shares)
        return sum((each.tally for each in shown if each), Tally(failed=batch.rejected))

    def _show(self, batch: Batch, parked: Counter[str | None]) -> Json:
        finish, halt = self._board.finishes.get(batch.id), self._board.halts.get(batch.id)
        status, tally = self._status(batch), self._tally(batch)
        times: dict[str, int | None] = {
            **dict.fromkeys(("completed", "failed", "expired", "cancelled")),
            "created": batch.created_at,
            "expires": batch.expires_at,
            "in_progress": None if batch.fault else batch.created_at,
            "cancelling": halt.at if halt and halt.reason == "cancelled" else None,
            "finalizing": finish.finalizing_at if finish and not batch.fault else None,
        }
        if batch.fault or finish:
            times[status] = finish.at if finish and not batch.fault else batch.created_at
        used = Counter(tally.usage)
        return {
            "id": batch.id,
            "object": "batch",
            "endpoint": batch.endpoint,
            "model": batch.model,
            "input_file_id": batch.input_file,
            "completion_window": batch.completion_window,
            "status": status,
            "output_file_id": finish and finish.output_file,
            "error_file_id": finish and finish.error_file,
            "errors": batch.fault and {"object": "list", "data": [batch.fault]},
            **{f"{name}_at": at and at // 1000 for name, at in times.items()},
            "request_counts": {
                "total": batch.lines,
                "completed": tally.completed,
                "failed": tally.failed,
            },
            "parked_calls": parked[batch.id],
            "usage": {
                "input_tokens": used["input"],
                "input_tokens_details": {"cached_tokens": used["cached"]},
                "output_tokens": used["output"],
                "output_tokens_details": {"reasoning_tokens": used["reasoning"]},
                "total_tokens": used["input"] + used["output"],
            },
            "metadata": batch.metadata,
        }
