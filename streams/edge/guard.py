"""What every request passes through: the checks of who sends it, and the rendering of errors."""

import re
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect

from tokentape.schemas.requests import Api
from tokentape.streams.edge.access import Caller, forbidden, is_loopback
from tokentape.streams.edge.bodies import JsonResponse
from tokentape.streams.edge.context import Edge
from tokentape.streams.edge.errors import error_body, error_headers, failure_of
from tokentape.streams.edge.link import link_of
from tokentape.streams.metrics import REFUSED

_ONE_RESPONSE = re.compile(r"/v1/(responses|chat/completions|messages)/resp_\w+")


def application(edge: Edge) -> ASGIApp:
    listed = (edge.settings.allowed_origins or "").split(",")
    origins = [origin.strip().rstrip("/") for origin in listed if origin.strip()]
    guard = Guard(edge, origins)
    if not origins:
        return guard
    return CORSMiddleware(guard, origins, ["*"], ["*"], expose_headers=["x-request-id"])


class Guard:
    def __init__(self, edge: Edge, origins: list[str]) -> None:
        self._edge, self._origins = edge, origins
        self._router = Router(edge.routes, redirect_slashes=False)
        self._public = tuple(f"{path.rstrip('/')}/" for path in edge.public)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self._edge
        connection, has_begun = HTTPConnection(scope), False

        async def sending(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            if not self._edge.keys:
                self._check_is_local(connection)
            if not f"{scope['path']}/".startswith(self._public):
                scope["caller"] = caller = self._edge.keys.identify(connection)
                if caller.read_only:
                    _check_ticket_allows(caller, scope)
            await self._router(scope, receive, sending)
        except WebSocketDisconnect:
            pass
        except Exception as error:
            if isinstance(error, HTTPException) and error.status_code in (404, 405):
                error.detail = f"There is no route {scope['method']} {scope['path'][:200]!r}."
            failure = failure_of(error)
            REFUSED.labels(failure.status).inc()
            if has_begun:  # To end the body now would look like success.
                link_of(connection).abort()
                await _until_disconnected(receive)
                return
            body = error_body(failure, _api_of(connection))
            await JsonResponse(body, failure.status, error_headers(failure))(scope, receive, send)

    def _check_is_local(self, connection: HTTPConnection) -> None:
        """With no key to ask for, this is what keeps web pages away from a local edge."""
        host = _address("//" + connection.headers.get("host", "localhost"))
        if not is_loopback(host[0]):
            raise forbidden("Without API keys, this edge answers only to a loopback Host.")
        origin = connection.headers.get("origin")
        if origin is None or origin in self._origins:
            return
        name, port = _address(origin)
        if not is_loopback(name) or port != host[1]:
            raise forbidden("This Origin is foreign. The option --allowed-origins admits it.")


def _address(url: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(url)
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


def _check_ticket_allows(caller: Caller, scope: Scope) -> None:
    if scope["type"] == "websocket":
        allowed = scope["path"] == "/v1/responses"
    else:
        reads = scope["method"] in ("GET", "HEAD")
        allowed = reads and (caller.only is None or bool(_ONE_RESPONSE.fullmatch(scope["path"])))
    if not allowed:
        raise forbidden("A ticket only reads what it was made for.")


def _api_of(connection: HTTPConnection) -> Api:
    is_anthropic = "anthropic-version" in connection.headers
    return "messages" if is_anthropic or "/v1/messages" in connection.scope["path"] else "responses"


async def _until_disconnected(receive: Receive) -> None:
    while not (await receive())["type"].endswith(".disconnect"):
        pass
