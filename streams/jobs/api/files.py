"""OpenAI's Files API, for batches."""

from collections.abc import AsyncGenerator
from typing import Literal

from pydantic import Field
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from tokentape.schemas.base import Json, Refusal, Value
from tokentape.schemas.files import KEPT_MS, MAX_FILE_BYTES, File
from tokentape.streams.edge.access import caller
from tokentape.streams.edge.bodies import JsonResponse
from tokentape.streams.jobs.api.pages import missing, page
from tokentape.streams.jobs.board import Board
from tokentape.streams.jobs.files import is_readable, read_chunks, store, withdraw

_MAX_FORM_BYTES = MAX_FILE_BYTES + (64 << 10)


class Upload(Value):
    purpose: Literal["batch"]
    seconds: int = Field(KEPT_MS // 1000, ge=1, le=KEPT_MS // 1000, alias="expires_after[seconds]")


def is_visible(board: Board, file: File, tenant: str) -> bool:
    if file.tenant != tenant or not is_readable(file):
        return False
    if file.batch is None:
        return True
    finish = board.finishes.get(file.batch)
    return finish is not None and file.id in (finish.output_file, finish.error_file)


def find_file(board: Board, tenant: str, file_id: str, param: str | None = None) -> File:
    file = board.files.get(file_id)
    if file is None or not is_visible(board, file, tenant):
        raise missing("file", file_id, param)
    return file


def show_file(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": file.created_at // 1000,
        "expires_at": file.expires_at // 1000,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


class FileRoutes:
    def __init__(self, board: Board) -> None:
        self._board = board

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/files", self.upload, methods=["POST"]),
            Route("/v1/files", self.index),
            Route("/v1/files/{id}", self.retrieve),
            Route("/v1/files/{id}", self.delete, methods=["DELETE"]),
            Route("/v1/files/{id}/content", self.content),
        ]

    async def upload(self, request: Request) -> Response:
        form = await _read_form(request)
        try:
            fields = Upload.model_validate(dict(form))
            if not isinstance(sent := form.get("file"), UploadFile):
                raise Refusal("The form has no file in its `file` field.", param="file")
            if (sent.size or 0) > MAX_FILE_BYTES:
                raise _too_large()
            await self._board.catch_up()
            file = await store(
                self._board,
                sent.file,
                tenant=caller(request).tenant,
                filename=(sent.filename or "upload")[:255],
                purpose="batch",
                kept_ms=fields.seconds * 1000,
            )
        finally:
            await form.close()
        return JsonResponse(show_file(file))

    async def index(self, request: Request) -> Response:
        await self._board.catch_up()
        tenant, purpose = caller(request).tenant, request.query_params.get("purpose")
        files = [
            file
            for file in self._board.files.values()
            if is_visible(self._board, file, tenant) and purpose in (None, file.purpose)
        ]
        files.sort(key=lambda file: (file.created_at, file.id))
        return page(request, files, show_file, limit=10_000, order="desc")

    async def retrieve(self, request: Request) -> Response:
        return JsonResponse(show_file(await self._find(request)))

    async def delete(self, request: Request) -> Response:
        file = await self._find(request)
        await withdraw(self._board, file)
        return JsonResponse({"id": file.id, "object": "file", "deleted": True})

    async def content(self, request: Request) -> Response:
        file = await self._find(request)
        return StreamingResponse(
            read_chunks(self._board, file.id),
            media_type="application/octet-stream",
            headers={"content-length": str(file.size), "x-content-type-options": "nosniff"},
        )

    async def _find(self, request: Request) -> File:
        await self._board.catch_up()
        return find_file(self._board, caller(request).tenant, request.path_params["id"])


def _too_large() -> Refusal:
    message = f"The file is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it."
    return Refusal(message, status=413, code="file_too_large", param="file")


async def _read_form(request: Request) -> FormData:
    async def body() -> AsyncGenerator[bytes, None]:
        size = 0
        async for chunk in request.stream():
            if (size := size + len(chunk)) > _MAX_FORM_BYTES:
                raise _too_large()
            yield chunk

    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        raise Refusal("Send a multipart form with the fields `file` and `purpose`.")
    if int(request.headers.get("content-length", 0)) > _MAX_FORM_BYTES:
        raise _too_large()
    try:
        return await MultiPartParser(request.headers, body(), max_files=1, max_fields=8).parse()
    except (MultiPartException, ClientDisconnect, ValueError) as error:
        raise Refusal(f"The form cannot be read: {str(error) or 'it was cut short'}") from None
