"""JSON in and out, within limits."""

import codecs
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tokentape.schemas.base import Json, Refusal

MAX_BODY_BYTES = 4 << 20
"""About a million tokens. The tape holds a request beside its prompt and ids, in one value."""
MAX_DEPTH = 64


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


def too_large(what: str) -> Refusal:
    message = f"{what} is over the limit of {MAX_BODY_BYTES >> 20} MiB."
    return Refusal(message, status=413, code="request_too_large")


async def read_json(request: Request) -> Json:
    """The body as an object. An empty body is an empty object."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large("The request body")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large("The request body")
    except ClientDisconnect:
        raise Refusal("The request body was cut short.") from None
    return parse_json(bytes(body) or b"{}")


def parse_json(data: bytes) -> Json:
    if len(data) > MAX_BODY_BYTES:
        raise too_large("The request")
    try:
        value = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise Refusal(f"The request is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise Refusal("The request must be a JSON object.", code="invalid_json")
    check_depth(value)
    return value


def check_depth(value: Json) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return
    raise Refusal(f"The request is nested more than {MAX_DEPTH} levels deep.")
