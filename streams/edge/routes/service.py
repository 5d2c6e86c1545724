"""The routes about the service itself: health, models, metrics and tickets."""

import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokentape.schemas.api.subscriptions import TicketRequest
from tokentape.schemas.base import Json, Refusal
from tokentape.streams.catalog import is_reachable
from tokentape.streams.edge.access import caller
from tokentape.streams.edge.bodies import JsonResponse, read_json
from tokentape.streams.edge.context import edge_of
from tokentape.streams.log.base import LogUnavailable

PUBLIC = ["/health", "/ready"]


async def health(request: Request) -> Response:
    return JsonResponse({"status": "ok"})


async def ready(request: Request) -> Response:
    """Whether the edge has caught up with live responses. It may still be indexing old ones."""
    edge = edge_of(request)
    if not await is_reachable(edge.log):
        raise LogUnavailable
    await edge.hub.live_models()
    return JsonResponse({"status": "ready"})


async def metrics(request: Request) -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


async def list_models(request: Request) -> Response:
    models = [_model(name) for name in await edge_of(request).hub.live_models()]
    return JsonResponse({"object": "list", "data": models, "has_more": False})


async def get_model(request: Request) -> Response:
    name = request.path_params["name"]
    if name not in await edge_of(request).hub.live_models():
        message = f"No worker is running the model {name[:256]!r}."
        raise Refusal(message, status=404, code="model_not_found")
    return JsonResponse(_model(name))


def _model(name: str) -> Json:
    openai = {"object": "model", "created": 0, "owned_by": "tokentape"}
    anthropic = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"id": name, "display_name": name, **openai, **anthropic}


async def create_ticket(request: Request) -> Response:
    asked = TicketRequest.model_validate(await read_json(request))
    subjects = asked.model_dump(exclude={"expires_in"}, exclude_none=True)
    expires_at = int(time.time()) + asked.expires_in
    only = next(iter(subjects.items()), None)
    ticket = edge_of(request).keys.ticket(caller(request), expires_at, only)
    return JsonResponse({"object": "ticket", "ticket": ticket, "expires_at": expires_at})


ROUTES = [
    Route("/health", health),
    Route("/ready", ready),
    Route("/metrics", metrics),
    Route("/v1/models", list_models),
    Route("/v1/models/{name:path}", get_model),
    Route("/v1/tickets", create_ticket, methods=["POST"]),
]
