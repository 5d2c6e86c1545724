"""The routes that start a response, in each of the three APIs."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokentape.schemas.api.common import Delivery
from tokentape.schemas.base import Json
from tokentape.schemas.requests import Api
from tokentape.streams.edge.access import caller
from tokentape.streams.edge.approvals import take_request
from tokentape.streams.edge.bodies import JsonResponse, read_json
from tokentape.streams.edge.context import edge_of
from tokentape.streams.edge.errors import refusal
from tokentape.streams.edge.event_stream import EventStream
from tokentape.streams.edge.intake import accept
from tokentape.streams.edge.link import http_chunk, link_of
from tokentape.streams.edge.listeners import Follower, wait_for


async def create(api: Api, request: Request) -> Response:
    edge, link, body = edge_of(request), link_of(request), await read_json(request)
    streams = Delivery.model_validate(body).stream
    key = request.headers.get("idempotency-key")
    transcript = await take_request(edge, caller(request).tenant, api, body, link, key=key)
    if not transcript.request["background"]:
        # Only the worker can tell whether the prompt fits, and a refusal belongs in the status.
        await wait_for(transcript, link, until_ended=not streams)
        if transcript.refusal:
            raise refusal(transcript.refusal)
    if streams:
        follower = Follower(transcript, link, api, http_chunk)
        return EventStream(follower, link, edge.settings.heartbeat_seconds)
    renderer = transcript.rendered(api)
    if renderer.failure and renderer.failure.status >= 500 and not transcript.request["background"]:
        raise refusal(renderer.failure)
    return JsonResponse(renderer.reply(), headers={"x-request-id": transcript.id})


async def count(api: Api, shape: Json, request: Request) -> Response:
    edge, body = edge_of(request), await read_json(request)
    transcript = await accept(edge, caller(request).tenant, api, body, count_only=True)
    await wait_for(transcript, link_of(request), until_ended=True)
    if transcript.refusal:
        raise refusal(transcript.refusal)
    return JsonResponse({**shape, "input_tokens": transcript.deltas[0][3]["prompt_tokens"]})


ROUTES = [
    Route("/v1/chat/completions", partial(create, "chat"), methods=["POST"]),
    Route("/v1/responses", partial(create, "responses"), methods=["POST"]),
    Route("/v1/messages", partial(create, "messages"), methods=["POST"]),
    Route("/v1/messages/count_tokens", partial(count, "messages", {}), methods=["POST"]),
    Route(
        "/v1/responses/input_tokens",
        partial(count, "responses", {"object": "response.input_tokens"}),
        methods=["POST"],
    ),
]
