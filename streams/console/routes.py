"""Serves the console's files. They hold no data, so they need no key."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from tokentape.schemas.base import Refusal
from tokentape.streams.edge.context import Edge

_STATIC = Path(__file__).with_name("static")
_FILES = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*.*")}
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Trusted types make the browser refuse any attempt to turn a string into markup.
    "Content-Security-Policy": "default-src 'self'; object-src 'none'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def extend(edge: Edge) -> None:
    edge.public.append("/console")
    edge.routes += [Route("/console", _file), Route("/console/{name:path}", _file)]


async def _file(request: Request) -> Response:
    if (path := _FILES.get(request.path_params.get("name") or "index.html")) is None:
        raise Refusal("The console has no such file.", status=404, code="not_found")
    return FileResponse(path, media_type=_MEDIA_TYPES.get(path.suffix), headers=_HEADERS)
